"""Packs a ledger's records for the page, in chunks that it opens only when it needs them."""

import gzip
import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Signed

from ..runs.results import first_few, format_number
from ..runs.secure_rounds import describe_phase
from ..runs.witness_records import describe_witnessing
from .glossary import KINDS

_CHUNK_RECORDS, _CHUNK_BYTES = 500, 2**20
_DIGITS = 6  # As search.js takes them.


@dataclass
class Chunk:
    """Consecutive records. Each has a row of `index`, and a line of JSON with all its fields.

    A row is block, task, round, node, kind, group and the start of its digests.
    A line is transaction id, summary and fields.
    """

    index: list[tuple[int, str, int | None, str, str, int | None, str]] = field(default_factory=list)
    _lines: bytearray = field(default_factory=bytearray)
    _packed: bytes | None = None

    @property
    def is_full(self) -> bool:
        return self._packed is not None

    def add(self, signed: Signed[Any], metric: str) -> None:
        """Append a record. `metric` names the score of its task."""
        record = signed.record
        # A finish bears the number of the final model, which is no round.
        round_id = None if isinstance(record, records.Finish) else getattr(record, "round_id", None)
        group = getattr(record, "group", None)
        starts = signed.tx_id[:_DIGITS] + getattr(record, "sha256", "")[:_DIGITS]
        self.index.append((signed.block, record.task_id, round_id, record.node_id, kind_of(record), group, starts))
        summary = json.dumps(_summary(record, metric))
        self._lines += f'["{signed.tx_id}",{summary},{record.model_dump_json()}]\n'.encode()
        if len(self.index) >= _CHUNK_RECORDS or len(self._lines) >= _CHUNK_BYTES:
            self._packed, self._lines = self.packed(), bytearray()

    def packed(self) -> bytes:
        """Return the lines, compressed by gzip."""
        return self._packed or gzip.compress(self._lines, 4, mtime=0)


def kind_of(record: records.Record) -> str:
    """Return the word by which the page knows this type of record."""
    if isinstance(record, records.ModelRecord):
        return record.role
    if isinstance(record, records.Phase):
        return record.phase
    words = re.sub(r"\B([A-Z])", r"-\1", type(record).__name__).lower()
    return words.removeprefix("witness-").removeprefix("mask-")


def describe_kind(record: records.Record) -> tuple[str, str]:
    """Return the title of a record's kind, and what such a record says."""
    return KINDS.get(kind_of(record)) or (type(record).__name__, (inspect.getdoc(record) or "").partition("\n\n")[0])


def _summary(record: records.Record, metric: str) -> str:
    """Return a record's line in the ledger's table. It leaves out a global record's means of the clients' claims."""
    if isinstance(record, records.LocalModel):
        score = record.test_accuracy if metric == "accuracy" else record.test_score
        claim = "" if score is None else f", claims {metric} {format_number(score)}"
        return f"{record.num_samples:,} samples{claim}"
    if isinstance(record, records.GlobalModel):
        excluded = first_few([f"{client} ({why})" for client, why in record.excluded.items()])
        closes = f"closes round {record.round_id - 1}: {len(record.included):,} included"
        opens = f"opens round {record.round_id}: {len(record.cohort):,} drawn" if record.cohort else "the final model"
        opens += f"; the silos score it {_figures(record.silo_score.figures)}" if record.silo_score else ""
        return f"{closes}{excluded and f', without {excluded}'}; {opens}" if record.round_id > 1 else opens
    if isinstance(record, records.Task):
        if parent := record.parent:
            what = "repairs round" if record.repairs else "goes on after round"
            return f"{what} {parent.round_id - (not record.repairs)} of {parent.task_id}: {parent.reason}"
        return f"{len(record.members):,} clients, up to {record.rounds:,} rounds"
    if isinstance(record, records.Join | records.MaskKey | records.Commitment):
        return f"{record.num_samples:,} samples"
    if isinstance(record, records.Phase):
        return describe_phase(vars(record))
    if isinstance(record, records.WitnessCall | records.WitnessReport):
        return describe_witnessing(vars(record))
    if isinstance(record, records.Admission):
        return record.member.node_id
    if isinstance(record, records.Finish):
        return f"stop rule: {record.reason}"
    if isinstance(record, records.Survey | records.ScoreRequest):
        return f"asks {first_few(record.silos)}"
    if isinstance(record, records.SurveyDescription):
        return f"{len(record.columns):,} columns"
    if isinstance(record, records.ScoreReply):
        return (
            f"refuses: {record.refusal}" if record.refusal else "masked" if record.masked else _figures(record.figures)
        )
    if isinstance(record, records.Withdrawal):
        return f"{record.member_id} withdraws"
    if isinstance(record, records.KeyChange):
        return record.in_words()
    return ": ".join(str(value) for name in ("member_id", "reason", "column") if (value := getattr(record, name, None)))


def _figures(figures: Mapping[str, float | None]) -> str:
    return first_few([f"{name} {format_number(value)}" for name, value in figures.items()], 3) or "with no figures"
