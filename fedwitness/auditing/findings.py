"""What an audit concludes."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["valid", "invalid", "incomplete"]


@dataclass(frozen=True)
class Finding:
    """A proof with no `node_id` is against the folder, and so against whoever kept it."""

    kind: Literal["proof", "suspicion", "unchecked", "note"]
    code: str
    round_id: int | None
    node_id: str | None
    block: int | None
    message: str


@dataclass
class AuditReport:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    anchored_through: int | None = None
    tasks: list[str] = field(default_factory=list)
    checked: Counter[str] = field(default_factory=Counter)
    # Within the rules, but a reader should know of them.
    notes: list[Finding] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        if any(finding.kind == "proof" for finding in self.findings):
            return "invalid"
        return "incomplete" if self.unchecked else "valid"

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "anchored_through": self.anchored_through,
            "findings": [asdict(finding) for finding in self.findings],
            "unchecked": [asdict(finding) for finding in self.unchecked],
        } | ({"notes": [asdict(note) for note in self.notes]} if self.notes else {})


@dataclass(frozen=True)
class Place:
    """A round and a block, at which checks enter what they find."""

    report: AuditReport
    round_id: int | None = None
    block: int | None = None

    def at(self, block: int) -> "Place":
        return Place(self.report, self.round_id, block)

    def prove(self, code: str, node_id: str | None, message: str) -> None:
        self.report.findings.append(Finding("proof", code, self.round_id, node_id, self.block, message))

    def suspect(self, code: str, node_id: str, message: str) -> None:
        self.report.findings.append(Finding("suspicion", code, self.round_id, node_id, self.block, message))

    def cannot_check(self, code: str, node_id: str | None, message: str) -> None:
        self.report.unchecked.append(Finding("unchecked", code, self.round_id, node_id, self.block, message))

    def note(self, code: str, node_id: str | None, message: str) -> None:
        self.report.notes.append(Finding("note", code, self.round_id, node_id, self.block, message))
