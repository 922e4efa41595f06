"""Loads a run's global models whole, with the frozen and tied tensors that a round's file leaves out."""

from fedwitness.chaincode import records
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.weights import UnusableModel, Weights, with_tied

from ..errors import InputError
from .folder import PathLike, RunFolder
from .timeline import Timeline


def load_model(run: PathLike, round: int | None = None) -> Weights:
    """Return a run's final global model as arrays by name, with all the names of the model's own `state_dict`.

    With `round`, it is the model that this round made, and round 0 gives the one that the run started with. The
    ledger is verified, and each file is checked against its digest there. Raises `InputError` if a file is missing,
    and `DamagedLedger` if a file or a block was changed.
    """
    timeline = Timeline.read(RunFolder.existing(run))
    return global_model(timeline, global_record(timeline, round))


def global_record(timeline: Timeline, round_id: int | None = None) -> records.GlobalModel:
    """Return the record of the global model that a round made. By default, that is the last closed round."""
    if not timeline.rounds:
        raise InputError(f"the ledger in {timeline.folder.path} holds no global model")
    round_id = timeline.closed if round_id is None else round_id
    if round_id == 0:
        return timeline.rounds[0].global_record.record
    closing = timeline.round(round_id).closing_record
    assert closing
    return closing.record


def global_model(timeline: Timeline, record: records.GlobalModel) -> Weights:
    """Load and verify the whole model of a global record."""
    return whole_model(timeline, timeline.load(record.sha256, record.node_id))


def whole_model(timeline: Timeline, weights: Weights) -> Weights:
    """Add the task's frozen tensors, verified, and the further names of its tied ones to a round's `weights`."""
    task, frozen = timeline.task, {}
    if file := task.model.frozen:
        try:
            frozen = load_weights(timeline.file(file.sha256, task.node_id), file.tensors)
        except UnusableModel as fault:
            raise InputError(f"the file of frozen tensors, {file.sha256[:12]}, is unusable: {fault}") from None
    return with_tied(frozen | weights, task.model.tied)
