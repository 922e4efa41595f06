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
    task_id: str | None = None


@dataclass
class AuditReport:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    anchored_through: int | None = None
    tasks: list[str] = field(default_factory=list)
    checked: Counter[str] = field(default_factory=Counter)
    # Within the rules, but a reader should know of them.
    notes: list[Finding] = field(default_factory=list)
    # (task, round) -> client -> why, wherever localisation accused one. Each such client is suspected.
    accused: dict[tuple[str, int], dict[str, str]] = field(default_factory=dict)
    # The task that new findings belong to.
    current_task: str | None = None

    @property
    def verdict(self) -> Verdict:
        if any(finding.kind == "proof" for finding in self.findings):
            return "invalid"
        return "incomplete" if self.unchecked else "valid"

    def as_json(self) -> dict[str, Any]:
        def shown(findings: list[Finding]) -> list[dict[str, Any]]:
            has_tasks = len(self.tasks) > 1
            return [{k: v for k, v in asdict(finding).items() if has_tasks or k != "task_id"} for finding in findings]

        return {
            "verdict": self.verdict,
            "anchored_through": self.anchored_through,
            "findings": shown(self.findings),
            "unchecked": shown(self.unchecked),
        } | ({"notes": shown(self.notes)} if self.notes else {})


@dataclass(frozen=True)
class Place:
    """A round and a block, at which checks enter what they find."""

    report: AuditReport
    round_id: int | None = None
    block: int | None = None

    def at(self, block: int) -> "Place":
        return Place(self.report, self.round_id, block)

    def prove(self, code: str, node_id: str | None, message: str) -> None:
        self.report.findings.append(
            Finding("proof", code, self.round_id, node_id, self.block, message, self.report.current_task)
        )

    def suspect(self, code: str, node_id: str, message: str) -> None:
        self.report.findings.append(
            Finding("suspicion", code, self.round_id, node_id, self.block, message, self.report.current_task)
        )

    def cannot_check(self, code: str, node_id: str | None, message: str) -> None:
        self.report.unchecked.append(
            Finding("unchecked", code, self.round_id, node_id, self.block, message, self.report.current_task)
        )

    def note(self, code: str, node_id: str | None, message: str) -> None:
        self.report.notes.append(
            Finding("note", code, self.round_id, node_id, self.block, message, self.report.current_task)
        )
