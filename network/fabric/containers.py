"""A peer or an orderer in a container of Fabric's own image. Needs the extra `docker`.

It shares the host's network and has its node's folder at the same path, so the settings are those of a native node.
"""

import hashlib
import os
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import Mount

from .basics import VERSION, BadNetwork, NetworkError
from .processes import NodeProcess
from .programs import NAMES

LABEL = "fedwitness.node"
# The engine removes a container that has ended, with its output. So that goes where a native node's does.
_LOGGED = ("sh", "-c", 'exec "$@" >>log.txt 2>&1', "sh")


def pull_images() -> dict[str, str]:
    """Pull those of Fabric's images that the engine lacks, and return each program's image name."""
    images = {name: f"hyperledger/fabric-{name}:{VERSION}" for name in NAMES}
    with _engine() as engine:
        for image in images.values():
            try:
                engine.images.get(image)
            except ImageNotFound:
                engine.images.pull(image)
    return images


@dataclass(frozen=True)
class NodeContainer(NodeProcess):
    """A node that runs in a container, which is found again by a label made from its folder."""

    image: str

    @property
    def pid(self) -> int | None:
        with _engine() as engine:
            return next((container.attrs["State"]["Pid"] or None for container in self._running(engine)), None)

    def start(self, group: int | None = None) -> None:
        if self.pid:
            return
        self.log.touch()
        with _engine() as engine:
            engine.containers.run(
                self.image,
                [*_LOGGED, *self.command],
                detach=True,
                auto_remove=True,
                network_mode="host",
                user=f"{os.getuid()}:{os.getgid()}",
                cap_drop=["ALL"],
                mounts=[Mount(str(self.folder), str(self.folder), type="bind")],
                working_dir=str(self.folder),
                environment=self.settings,
                labels={LABEL: self._mark},
            )

    def send(self, number: signal.Signals) -> None:
        with _engine() as engine:
            for container in self._running(engine):
                try:
                    with suppress(NotFound):
                        container.kill(number.name)
                except APIError as error:
                    if error.status_code != HTTPStatus.CONFLICT:  # Which says that it has just ended.
                        raise

    @property
    def _mark(self) -> str:
        return hashlib.sha256(bytes(self.folder.resolve())).hexdigest()

    def _running(self, engine: Any) -> list[Any]:
        return list(engine.containers.list(filters={"label": f"{LABEL}={self._mark}"}, ignore_removed=True))


@contextmanager
def _engine() -> Iterator[Any]:
    try:
        client = docker.from_env()
    except DockerException as error:
        raise BadNetwork(f"no Docker engine answers. Start one, or set DOCKER_HOST. ({error})") from None
    try:
        with closing(client):
            yield client
    except (DockerException, OSError) as error:
        raise NetworkError(f"Docker failed: {error}") from None
