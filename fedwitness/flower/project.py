"""Reads a Flower app's pyproject.toml. It runs none of the app's code."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadSetting, suggestion
from ..plugins.digests import content_digest, files_under, joint_digest
from ..plugins.helpers import with_imported

FILE = "pyproject.toml"
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Project:
    """A Flower app. `server_app` and `client_app` are each `module:object`."""

    folder: Path
    name: str
    server_app: str
    client_app: str
    run_config: dict[str, bool | int | float | str]
    #: The SuperNodes of its default federation, if the file has them.
    nodes: int | None

    @classmethod
    def read(cls, folder: str, config: Mapping[str, Any] | None = None) -> "Project":
        """Read the app in `folder`. `config` replaces values of its run config."""
        values = _read_toml(Path(folder, FILE))
        server, client = (_component(values, name) for name in ("serverapp", "clientapp"))
        run_config = dict(_flattened(_at(values, "tool", "flwr", "app", "config") or {}))
        for key, value in _flattened(config or {}):
            if key not in run_config:
                raise BadSetting(f"flower.config.{key}", f"the app has no such value. {suggestion(key, run_config)}")
            run_config[key] = value
        for key, value in run_config.items():
            if not isinstance(value, bool | int | float | str):
                raise BadSetting(f"flower.config.{key}", f"give a number, a text, true or false, not {value!r:.60}")
        federations = _at(values, "tool", "flwr", "federations")
        nodes = _at(federations, str(_at(federations, "default")), "options", "num-supernodes")
        name = str(_at(values, "project", "name") or Path(folder).name)
        return cls(Path(folder), name[:200], server, client, run_config, nodes)

    def source_files(self) -> list[Path]:
        """Return pyproject.toml, the Python files in or beside the components, and those here that they import."""
        files: set[Path] = set()
        for component in self.server_app, self.client_app:
            name = component.partition(":")[0].partition(".")[0]
            root = self._root_of(name) or self.folder
            found = files_under(root / name) if (root / name).is_dir() else root.glob("*.py")
            files.update(file for file in found if file.suffix == ".py" and file.is_file())
        own = (file for file in with_imported(files, self._root_of) if file.is_relative_to(self.folder))
        return sorted([self.folder / FILE, *own])

    def source_digest(self) -> str:
        """Return a digest of `source_files` that does not depend on where the folder is."""
        return joint_digest([[f.relative_to(self.folder).as_posix(), content_digest(f)] for f in self.source_files()])

    def _root_of(self, module: str) -> Path | None:
        roots = self.folder, self.folder / "src"
        return next((root for root in roots if (root / module).is_dir() or (root / f"{module}.py").is_file()), None)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise BadSetting("flower.app", f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadSetting("flower.app", f"cannot read {file}: {error}") from None


def _component(values: dict[str, Any], name: str) -> str:
    reference = _at(values, "tool", "flwr", "app", "components", name)
    if not isinstance(reference, str) or not all(reference.partition(":")):
        problem = f'{FILE} has no {name} = "module:object" under [tool.flwr.app.components], as a Flower app has'
        raise BadSetting("flower.app", problem)
    return reference


def _at(values: Any, *keys: str) -> Any:
    for key in keys:
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _flattened(values: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(values, Mapping):
        yield key, values
        return
    for name, value in values.items():
        yield from _flattened(value, f"{key}.{name}" if key else str(name))
