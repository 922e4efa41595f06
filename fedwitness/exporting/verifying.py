"""`fedwitness.verify`: makes an export again from a history, and compares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedwitness.fl_nodes.exchange.store import file_digest
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.weights import Weights

from ..auditing.holders import name_of
from ..errors import DamagedLedger, InputError
from ..runs.folder import PathLike
from .card import model_card
from .description import CARD, DESCRIPTION, ONNX, WEIGHTS, Description, Unreadable
from .history import AuditedLedger, History
from .runner import OwnCode
from .weights import read_weights
from .writing import onnx_file

_PREPROCESSING = {"input_mean", "input_std", "input_shape", "encoding", "reading"}


@dataclass(frozen=True)
class Verification:
    """Whether an exported model is the one that a history made. As a truth value, it is `is_verified`."""

    #: What is wrong, by part: history, ledger, weights, preprocessing, classes, model, card or onnx.
    problems: dict[str, str]
    task_id: str | None = None
    #: The audit's verdict on the model's history, from this folder.
    verdict: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_verified(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.is_verified

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness verify --json` prints."""
        return {"verified": self.is_verified} | vars(self)


def verify(
    folder: PathLike,
    run: PathLike,
    *,
    model: Any = None,
    objective: Any = None,
    checkpoint: PathLike | None = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
) -> Verification:
    """Say whether each file of an exported `folder` is what the history in `run` gives, and that history is sound.

    The other arguments are as `export` takes them. Raises `InputError` if something cannot be checked.
    """
    path = Path(folder).expanduser()
    try:
        claimed = Description.read(path)
        ledger = AuditedLedger(run, checkpoint, rules, secret)
        origins = {finish.tx_id: task_id for task_id, finish in ledger.finishes.items()}
        if (task_id := origins.get(claimed.origin.finish_tx_id)) is None:
            other = f"No task in {run} ended with the transaction that {DESCRIPTION} names. It has another history."
            return Verification({"history": other})
    except Unreadable as error:
        return Verification({"model": f"{error}."})
    except DamagedLedger as error:
        return Verification({"ledger": str(error)})
    # The ledger's digests settle the weights, so the run need not hold the file any more.
    history, notes = ledger.history(task_id), ledger.notes_on(task_id)
    weights = read_weights(path / WEIGHTS, history.model, history.origin.sha256)
    made = history.description(digest_of_weights(weights) if weights else claimed.weights_sha256, claimed.onnx)
    problems = dict(_differences(claimed, made)) | dict(_audit_problems(history, claimed, notes))
    if problem := _file_problem(path / WEIGHTS, made.weights_sha256 if weights else None):
        problems["weights"] = problem
    if not _has_text(path / CARD, model_card(history, made.model_copy(update={"audit": claimed.audit}))):
        problems["card"] = f"{CARD} is not the card that this history gives."
    try:
        if problem := _onnx_problem(path / ONNX, made, weights, OwnCode(model, objective), notes):
            problems["onnx"] = problem
    except InputError as error:
        if not problems:
            raise InputError(f"all else matches, but {ONNX} must be made again to be checked: {error}") from None
        notes.append(f"{ONNX} was not checked: {error}")
    return Verification(problems, task_id, made.audit.verdict, notes)


def _differences(claimed: Description, made: Description) -> Iterator[tuple[str, str]]:
    theirs, ours = _parts(claimed), _parts(made)
    for part in (part for part in ours if ours[part] != theirs[part]):
        yield part, f"What {DESCRIPTION} says of the {part} is not what the ledger says."


def _parts(description: Description) -> dict[str, Any]:
    """Split model.json by what a change would affect. The audit and the ONNX file are compared in other ways."""
    values = description.model_dump(exclude={"audit", "onnx"})
    scaling = {key: values["model"].pop(key, None) for key in sorted(_PREPROCESSING)}
    encoding = scaling["encoding"] or {}
    count, phrases = len(encoding.get("feature_mean", ())), encoding.get("meaning", [])
    outputs = slice(count, count + encoding.get("classes", 0))
    classes = [values.pop("outputs"), encoding.pop("classes", None), phrases[outputs]]
    del phrases[outputs]
    return {
        "history": values.pop("origin"),
        "weights": values.pop("weights_sha256"),
        "preprocessing": [values.pop("columns"), scaling],
        "classes": classes,
        "model": values,
    }


def _audit_problems(history: History, claimed: Description, notes: list[str]) -> Iterator[tuple[str, str]]:
    """Compare the card's audit with this one. Either may have had files that the other lacked."""
    then, now = claimed.audit, history.audit
    proofs = [finding for finding in history.findings if finding.kind == "proof"]
    listed = {(found.code, found.node_id) for found in then.findings if found.kind == "proof"}
    for proof in [proof for proof in proofs if name_of(proof.node_id) == history.task.node_id][:1]:
        yield "ledger", f"The audit proves that the server broke the task's rules ({proof.code}). {proof.message}"
    if hidden := [proof for proof in proofs if (proof.code, proof.node_id) not in listed]:
        yield "card", f"The card leaves out the audit's proof {hidden[0].code} against {hidden[0].node_id}."
    elif bool(listed) != (then.verdict == "invalid") or (listed and now.verdict == "valid"):
        yield "card", f"The card says that the history is {then.verdict}, and the audit finds it {now.verdict}."
    elif then != now:
        notes.append(
            f"The card's audit ({then.verdict}) and this one ({now.verdict}) differ, as they may where two folders "
            "hold other files. Only this one was checked now."
        )


def _file_problem(path: Path, sha256: str | None) -> str | None:
    if not path.is_file():
        return f"{path.name} is missing."
    return None if file_digest(path) == sha256 else f"{path.name} is not the file that this history gives."


def _has_text(path: Path, text: str) -> bool:
    """Line ends do not count, since Git may change them."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(text) + 1) == text


def _onnx_problem(path: Path, made: Description, weights: Weights | None, own: OwnCode, notes: list[str]) -> str | None:
    if made.onnx is None:
        return f"{ONNX} was not exported with this model." if path.exists() else None
    if problem := _file_problem(path, made.onnx.sha256):
        return problem
    if weights is None:
        raise InputError("that needs the right weights")
    if (again := onnx_file(made, weights, own, notes)[1]).sha256 == made.onnx.sha256:
        return None
    then, now = (", ".join(map(" ".join, file.libraries.items())) for file in (made.onnx, again))
    cause = f" It says that it was written with {then:.200}, and this is {now}. Verify with those, or export again."
    return f"{ONNX} is not the file that this history gives.{cause * (then != now)}"
