"""Makes each client's hiding commitment to what it trains from, and stores what opens it.

A commitment is the SHA-256 of an `Opening` as JSON. The salt and the noise's secret follow from the client's key and
from all the rest, so a client that starts again on the same terms makes the same commitment. One that has a new key
keeps its commitment, unless it adds noise: whoever has the old key could derive that.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.learning.engine import Engine
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.weights import Weights
from fedwitness.ledger_gateway.identity import Signer

from ..plugins.digests import joint_digest
from ..plugins.experiments import AUGMENTATION, MODEL, OBJECTIVE
from ..plugins.helpers import imported_packages
from ..plugins.kind import Kind
from ..plugins.rules import ALGORITHM, DEFENSE, declaration
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn
from .platform import calibrate, describe_platform
from .training import hyperparameters_of

_CALIBRATED = {"batch_size", "learning_rate", "optimizer", "momentum", "weight_decay"}
# They are imported only in training, so their versions come from their metadata.
_FOR_PRIVACY = ("opacus", "dp-accounting", "scipy")


class _Part(records.Strict):
    # A plug-in's parameter may be infinite.
    model_config = ConfigDict(ser_json_inf_nan="constants", allow_inf_nan=True)


class Code(_Part):
    """A plug-in, as a task would declare it. Its parameters may be whatever a scenario can hold."""

    name: str
    parameters: dict[str, Any]
    source_sha256: records.Digest | None
    files_sha256: dict[str, records.Digest]


class Setup(_Part):
    """What the clients of one process train with, beside what their task and its rounds say."""

    seed: int
    model: Code
    defenses: Annotated[list[Code], Field(max_length=32)]
    augment: Annotated[list[Code], Field(max_length=16)]
    #: The scenario's further keys under `clients`, which the calibration goes by.
    settings: dict[str, Any]
    device: Literal["cpu", "cuda"]
    vocabulary_sha256: records.Digest
    platform: dict[str, str]


class Opening(_Part):
    """All that a commitment hides. `noise` is what the client's defences draw from."""

    format: Literal[1]
    task_tx_id: records.Digest
    node_id: records.Name
    samples_sha256: records.Digest
    num_samples: records.SampleCount
    noise: str | None
    salt: records.Digest
    setup: Setup


@dataclass(frozen=True)
class Commitment:
    """The digest that a client signs, and what it must then draw its noise from."""

    sha256: str
    noise: str | None
    #: After its key was replaced: its commitment to the same terms with the old key's noise.
    earlier: "Commitment | None" = None


class Committer:
    """Makes the commitments of one process's clients. Creating it trains the engine for two steps.

    `defenses` are the scenario's, built. `noise` is a simulation's, which follows from its seed.
    """

    def __init__(
        self,
        scenario: Scenario,
        view: TaskView,
        engine: Engine,
        data: DataSet,
        defenses: Sequence[Defense],
        folder: Path,
        noise: str | None = None,
    ) -> None:
        self._task_tx_id, self._folder, self._noise = view.task_tx_id, folder, noise
        entries = [
            entry for entry, built in zip(scenario.defenses, defenses, strict=False) if has_step(built, "on_client")
        ]
        scenario = scenario.model_copy(update={"defenses": entries})
        self._setup = Setup(
            seed=scenario.seed,
            model=_code(MODEL, scenario.model),
            defenses=[_code(DEFENSE, entry) for entry in entries],
            augment=[_code(AUGMENTATION, entry) for entry in scenario.clients.augment],
            settings=scenario.clients.model_dump(include=_CALIBRATED),
            device=scenario.device,
            vocabulary_sha256=vocabulary_digest(data.vocabulary),
            platform=platform_of(scenario, view.task, engine, data),
        )
        self._setup_sha256 = digest_of_opening(self._setup.model_dump_json())
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def commit(self, signer: Signer, load_data: Callable[[], tuple[Samples, Samples]]) -> Commitment:
        """Hash the client's samples, and store the opening."""
        train, test = load_data()
        samples_sha256 = digest_of_weights(as_arrays(train, test))
        terms = f"{self._task_tx_id} {samples_sha256} {self._setup_sha256}"
        noise = (self._noise or signer.secret(f"noise {terms}")) if self._setup.defenses else None
        opening = Opening(
            format=1,
            task_tx_id=self._task_tx_id,
            node_id=signer.node_id,
            samples_sha256=samples_sha256,
            num_samples=len(train),
            noise=noise,
            salt=signer.secret(f"commitment {terms}"),
            setup=self._setup,
        )
        # Only a silo's key can be replaced.
        earlier = None if self._noise else self._under_earlier_key(opening)
        if earlier and not noise:
            return earlier
        sha256 = digest_of_opening(text := opening.model_dump_json())
        # Never emptied, since another process may write the same bytes, or be killed as it does.
        (file := self._folder / f"{signer.node_id}.{sha256}.json").touch(0o600)
        with file.open("r+b") as stream:
            stream.write(text.encode())
        return Commitment(sha256, noise, earlier)

    def _under_earlier_key(self, opening: Opening) -> Commitment | None:
        """Return the latest commitment that differs from this only in what follows from the client's key."""
        of_key, found = {"salt", "noise"}, []
        for sha256, file in stored_openings(self._folder, opening.node_id).items():
            with suppress(ValueError):  # Another process may be writing it.
                stored = Opening.model_validate_json(text := file.read_text("utf-8"))
                is_same = stored.model_dump_json(exclude=of_key) == opening.model_dump_json(exclude=of_key)
                if is_same and stored.salt != opening.salt and digest_of_opening(text) == sha256:
                    found.append((file.stat().st_mtime_ns, sha256, stored.noise))
        return Commitment(*max(found)[1:]) if found else None


def stored_openings(folder: Path, node_id: str) -> dict[str, Path]:
    """Return the files that open this client's commitments, by commitment."""
    files = sorted(folder.glob(f"*.{'?' * 64}.json"))
    return {file.stem[-64:]: file for file in files if file.stem[:-65] == node_id}


def platform_of(scenario: Scenario, task: records.Task, engine: Engine, data: DataSet) -> dict[str, str]:
    """Calibrate the engine, and describe the platform on which it trains by this scenario."""
    entries = [(MODEL, scenario.model), (OBJECTIVE, scenario.objective), (ALGORITHM, scenario.algorithm)]
    entries += [*((DEFENSE, e) for e in scenario.defenses), *((AUGMENTATION, e) for e in scenario.clients.augment)]
    own = [entry.name for kind, entry in entries if entry.name not in kind.built_in]
    calibration = calibrate(engine, task.model.tensors, data, hyperparameters_of(scenario))
    described = describe_platform(engine, calibration, set().union(*map(imported_packages, own)) if own else None)
    return {name: version(name) for name in (_FOR_PRIVACY if scenario.defenses else ())} | described


def as_arrays(train: Samples, test: Samples) -> Weights:
    """Name a client's samples as a disclosure holds them."""
    return {"train_x": train.x, "train_y": train.y, "test_x": test.x, "test_y": test.y}


def digest_of_opening(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def vocabulary_digest(vocabulary: Sequence[str]) -> str:
    return joint_digest(list(vocabulary))


def _code(kind: Kind, entry: PlugIn) -> Code:
    return Code(**declaration(kind, entry))
