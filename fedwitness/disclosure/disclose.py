"""`fedwitness.disclose`: reads a client's samples again, and writes them with what opens its commitments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.model_file import digest_of_weights

from ..deployment.own_data import READING, SETTINGS, Reading
from ..deployment.private_files import reading
from ..errors import BadSetting, InputError, suggestion
from ..experiment.client_data import data_loader
from ..experiment.commitments import Opening, as_arrays, digest_of_opening, stored_openings
from ..experiment.data import load_data
from ..experiment.experiment import UnforkedExperiment
from ..experiment.training import objective_of
from ..runs.entries import read_task
from ..runs.folder import PathLike, RunFolder
from ..scenarios.loading import load_plan
from .file import DisclosureFile, Header
from .masks import mask_secrets


@dataclass(frozen=True)
class Disclosure:
    """A file that `disclose` wrote. `notes` say what it gives away, and what it leaves unopened."""

    path: Path
    node_id: str
    training_samples: int
    test_samples: int
    commitments: list[str]
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness disclose --json` prints."""
        return vars(self) | {"path": str(self.path)}


def disclose(run: PathLike, node: str, out: PathLike, *, data: PathLike | Sequence[PathLike] = ()) -> Disclosure:
    """Write the file with which one auditor can replay a client. It holds that client's data, unencrypted.

    `run` is a run folder, or the client's own folder under `serve`. `data` takes the place of its `data.path`, for
    samples that have moved, or for those of an earlier commitment. Raises `InputError` before anything is written.
    """
    folder, path = RunFolder(Path(run).expanduser()), Path(out).expanduser()
    stored = _openings(folder, node)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}, as there is no folder {path.parent}")
    places = [os.fspath(place) for place in ([data] if isinstance(data, str | os.PathLike) else data)]
    data_set, (train, test) = _read_again(folder, node, places)
    digest = digest_of_weights(as_arrays(train, test))
    opened = {text: opening for text, opening in stored.items() if opening.samples_sha256 == digest}
    if not opened:
        raise InputError(
            f"the samples that {node} has today are not those that it committed to. "
            "Name a copy of the data as it was then, with --data."
        )
    commitments = {digest_of_opening(text): opening for text, opening in opened.items()}
    kept = {sha256: mask_secrets(folder.private, one.task_tx_id, node, sha256) for sha256, one in commitments.items()}
    masks = {sha256: secrets for sha256, secrets in kept.items() if secrets}
    header = Header(format=1, node_id=node, openings=list(opened), vocabulary=list(data_set.vocabulary), masks=masks)
    if path.exists() and not _holds_only(path, header):
        raise InputError(f"{path} exists, and holds something else. Name a new file.")
    DisclosureFile(path, header).write(train, test)

    notes = [
        f"This file holds the data of {node}, unencrypted: {len(train):,} training samples and {len(test):,} test "
        "samples, with their labels. Give it only to an auditor who may see them."
    ]
    if any(opening.noise for opening in opened.values()):
        notes.append("It also opens the client's noise, so no ε protects the client from that auditor.")
    if masks:
        notes.append(
            "It also opens the client's masks. That auditor can take its updates out of the secure sums, so each "
            "sum hides the others among one client fewer. In a sum of two, it hides nobody."
        )
    if others := {opening.samples_sha256 for opening in stored.values()} - {digest}:
        notes.append(
            f"The client has also committed to {len(others)} other version{'s' * (len(others) > 1)} of its data. "
            "To open one, disclose again with --data."
        )
    return Disclosure(path, node, len(train), len(test), list(commitments), notes)


def _openings(folder: RunFolder, node: str) -> dict[str, Opening]:
    """Return what opens each of the client's commitments, by its text."""
    if not folder.private.is_dir():
        problem = "holds no private/" if folder.path.is_dir() else "is not a folder"
        raise InputError(f"{folder.path} {problem}. Only the run's folder or the client's own opens a commitment.")
    if not (files := stored_openings(folder.openings, node)):
        if folder.ledger.exists() and (task := read_task(folder.path)) and task.app:
            raise InputError("a Flower app keeps its data to itself, so its clients cannot be disclosed or replayed")
        known = sorted({file.stem[:-65] for file in folder.openings.glob("*.json")})
        hint = suggestion(node, known) if known else "Runs and tasks from before version 0.5.0 have none."
        raise InputError(f"{folder.path} holds no commitment of {node!r:.70}. {hint}")
    openings = {}
    for sha256, file in files.items():
        with reading(file):
            if digest_of_opening(text := file.read_text("utf-8")) != sha256:
                raise ValueError
            openings[text] = Opening.model_validate_json(text)
    return openings


def _read_again(folder: RunFolder, node: str, places: list[str]) -> tuple[DataSet, tuple[Samples, Samples]]:
    own_state = folder.private / "roles" / node
    is_silo = own_state.is_dir()
    overrides = {"data.path": places if len(places) > 1 else places[0]} if places else {}
    plan = load_plan(own_state / SETTINGS if is_silo else folder.scenario, overrides)
    scenario = plan.runs[0][1]
    try:
        if is_silo:
            with reading(own_state / READING) as file:
                how = Reading.model_validate_json(file.read_bytes())
            return how.samples(scenario, load_data(scenario.data, ignore, objective_of(scenario).targets))
        if node not in scenario.client_ids or not (task := read_task(folder.path)):
            raise InputError(f"{folder.path} has no task with the client {node}")
        experiment = UnforkedExperiment(scenario, ignore, folder)
        return experiment.data, data_loader(experiment, task, folder.nodes, node)()
    except BadSetting as error:
        raise plan.origin.blame(error) from None


def _holds_only(path: Path, header: Header) -> bool:
    """Whether the file is a disclosure that opens nothing more, so that replacing it loses nothing."""
    try:
        held = DisclosureFile.read(path).header
    except InputError:
        return False
    has_no_other_mask = all(masks.items() <= header.masks.get(key, {}).items() for key, masks in held.masks.items())
    return set(held.openings) <= set(header.openings) and has_no_other_mask
