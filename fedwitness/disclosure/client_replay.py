"""Replays one client through one task's rounds, and judges each."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.nodes.trainer import Assignment, Trainer
from fedwitness.fl_nodes.parts import put_back
from fedwitness.fl_nodes.round_rules import files_of
from fedwitness.fl_nodes.weights import UnusableModel

from ..auditing.checks.base import location_of
from ..auditing.commitments import Answer
from ..auditing.context import AuditContext
from ..auditing.findings import Finding
from ..auditing.replays import CannotReplay
from .comparing import Replayed, differences
from .opened import Opened
from .rebuilding import Rebuilt, threads_of


@dataclass(frozen=True)
class _Training:
    """One round of one client, with all that it takes to train it again. It holds no model."""

    global_record: Signed[records.GlobalModel]
    provenance: records.Provenance
    confirmed_round: int | None
    opened: Opened
    rebuilt: Rebuilt
    context: AuditContext

    def trainer_after(self, earlier: Trainer | None) -> Trainer:
        """After a new commitment, the new trainer takes over the state, as a client does that starts again."""
        opened = self.opened
        if earlier and earlier.commitment == opened.sha256:
            return earlier
        trainer = self.rebuilt.trainer(self.context.task, opened.sha256, opened.opening, opened.samples)
        if earlier and earlier.remembers:
            put_back(trainer.parts, earlier.parts)
        return trainer

    def run(self, trainer: Trainer) -> Replayed:
        assignment = self._assignment()
        trainer.begin_round(assignment)
        if trainer.provenance(assignment) != self.provenance:
            raise CannotReplay("its state comes from other trainings than the ledger and the disclosure show")
        try:
            with threads_of(self.rebuilt.setup):
                return Replayed.of(trainer, assignment)
        except Exception as error:  # The samples are the client's, and the code may be a user's.
            raise CannotReplay(f"the training fails here ({type(error).__name__}: {error!s:.300})") from None

    def _assignment(self) -> Assignment:
        """Load what the server sent in this round."""
        record, contents = self.global_record.record, []
        try:
            for file, tensors in files_of(record, self.context.task):
                if not (path := self.context.file(file.sha256, record.node_id)):
                    raise CannotReplay("the folder lacks the global model or the payload that it trained from")
                contents.append(load_weights(path, tensors))
        except UnusableModel as fault:
            raise CannotReplay(f"the server's file is unusable ({fault})") from None
        files = contents[0], contents[1] if record.payload else {}
        return Assignment(record, *files, self.confirmed_round, self.global_record.tx_id, self.provenance.repeats)


@dataclass
class ClientReplay:
    """Holds the client's trainer, whose state may carry from round to round."""

    node_id: str
    #: Whether the server used its update, for each round that was replayed.
    _was_used: dict[int, bool] = field(default_factory=dict)
    _trainer: Trainer | None = None
    #: Those that the trainer has run, if it has plug-ins of a user's.
    _trainings: list[_Training] = field(default_factory=list)
    _is_repeatable: bool = False
    _lost_track_in: int | None = None

    def judge(
        self, signed: Signed[Answer], round: Round, opened: Opened, rebuilt: Rebuilt, context: AuditContext
    ) -> Iterator[Finding]:
        """Train the round again, and yield a proof for what differs. Raises `CannotReplay` if that proves nothing."""
        answer = signed.record
        assert answer.provenance
        if self._lost_track_in:
            raise CannotReplay(f"its state follows from round {self._lost_track_in}, which was not reproduced")
        last = self._trainer.unconfirmed_round if self._trainer else None
        confirmed = last if last and self._was_used[last] else None
        training = _Training(round.global_record, answer.provenance, confirmed, opened, rebuilt, context)
        trainer = self._trainer = training.trainer_after(self._trainer)
        if trainer.has_own_plug_ins or self._trainings:
            self._trainings.append(training)
        self._was_used[round.number] = self.node_id in round.included
        self._lost_track_in = round.number if trainer.remembers else None
        before = copy.deepcopy(trainer.parts)

        mask_secret = opened.header.masks.get(opened.sha256, {}).get(round.number)
        if not (found := differences(answer, replayed := training.run(trainer), round, mask_secret, context)):
            self._lost_track_in = None
            return
        if rebuilt.doubt:
            raise CannotReplay(f"it signed {'; '.join(found.values())}. That proves nothing, since {rebuilt.doubt}")
        if not self._is_repeatable:
            put_back(trainer.parts, before)
            if not (training.run(trainer).equals(replayed) and self._repeats_from_the_start(replayed)):
                raise CannotReplay("its code does not give the same result twice, so a difference proves nothing")
            self._is_repeatable = True
        for code, evidence in found.items():
            message = f"{self.node_id} signed what its committed samples do not give: {evidence}."
            yield location_of(signed).proof(code, self.node_id, message)

    def _repeats_from_the_start(self, replayed: Replayed) -> bool:
        """Whether new plug-ins arrive at the same result. One may keep an unseeded number that it drew long ago."""
        trainer, again = None, replayed
        for training in self._trainings:
            again = training.run(trainer := training.trainer_after(trainer))
        return again.equals(replayed)
