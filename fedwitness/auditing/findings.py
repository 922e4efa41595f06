"""The findings of an audit, and the report that holds them."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from html import escape
from typing import Any, Literal

from .holders import Holders

Verdict = Literal["valid", "invalid", "incomplete"]

_MOST_ROWS = 200


@dataclass(frozen=True)
class Finding:
    """One result of a check. A proof with no `node_id` is against the folder, and so against whoever kept it."""

    kind: Literal["proof", "suspicion", "unchecked", "note"]
    code: str
    round_id: int | None
    node_id: str | None
    block: int | None
    message: str
    task_id: str | None = None


@dataclass(frozen=True)
class Location:
    """A round and a block of the history. Its methods make the findings that belong there."""

    round_id: int | None = None
    block: int | None = None

    def proof(self, code: str, node_id: str | None, message: str) -> Finding:
        """Signed evidence that a rule was broken. It makes the verdict `invalid`."""
        return Finding("proof", code, self.round_id, node_id, self.block, message)

    def suspicion(self, code: str, node_id: str, message: str) -> Finding:
        """A sign of a fault that could also have an honest cause. It does not change the verdict."""
        return Finding("suspicion", code, self.round_id, node_id, self.block, message)

    def unchecked(self, code: str, node_id: str | None, message: str) -> Finding:
        """A check that could not be made. Without a proof, it makes the verdict `incomplete`."""
        return Finding("unchecked", code, self.round_id, node_id, self.block, message)

    def note(self, code: str, node_id: str | None, message: str) -> Finding:
        """Something that the rules allow, but that a reader should know."""
        return Finding("note", code, self.round_id, node_id, self.block, message)


@dataclass
class AuditReport:
    """What an audit found. `findings` holds the proofs and the suspicions."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    #: The last block that a checkpoint or an anchor vouches for.
    anchored_through: int | None = None
    tasks: list[str] = field(default_factory=list)
    #: How many blocks, transactions, model files and rounds were checked.
    checked: Counter[str] = field(default_factory=Counter)
    notes: list[Finding] = field(default_factory=list)
    #: (task, round) -> client -> why, wherever localisation accused one. Each such client is suspected.
    accused: dict[tuple[str, int], dict[str, str]] = field(default_factory=dict)
    #: The clients whose disclosures reproduce all that they signed, in the rounds that were asked for.
    cleared: list[str] = field(default_factory=list)
    #: The task that `add` gives to new findings.
    current_task: str | None = None
    #: Who held each name. `add` gives a finding to the holder whose key is concerned.
    holders: Holders = field(default_factory=Holders, repr=False, compare=False)

    @property
    def verdict(self) -> Verdict:
        if any(finding.kind == "proof" for finding in self.findings):
            return "invalid"
        return "incomplete" if self.unchecked else "valid"

    def add(self, *findings: Finding) -> None:
        """Enter each finding in the list for its kind."""
        for finding in findings:
            entries = {"unchecked": self.unchecked, "note": self.notes}.get(finding.kind, self.findings)
            if finding.kind != "note" and finding.node_id and self.current_task:
                holder, why = self.holders.attribute(
                    self.current_task, finding.node_id, finding.round_id, finding.block
                )
                finding = replace(finding, node_id=holder, message=finding.message + why)
            entries.append(replace(finding, task_id=self.current_task))

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness audit --json` prints."""

        def shown(findings: list[Finding]) -> list[dict[str, Any]]:
            has_tasks = len(self.tasks) > 1
            return [{k: v for k, v in asdict(finding).items() if has_tasks or k != "task_id"} for finding in findings]

        return {
            "verdict": self.verdict,
            "anchored_through": self.anchored_through,
            "findings": shown(self.findings),
            "unchecked": shown(self.unchecked),
            "cleared": self.cleared,
        } | ({"notes": shown(self.notes)} if self.notes else {})

    def _repr_html_(self) -> str:
        """Show the verdict and a table of the findings, proofs first, in a notebook."""

        def row(tag: str, values: list[Any]) -> str:
            texts = ("" if value is None else escape(str(value)) for value in values)
            return "<tr>" + "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in texts) + "</tr>"

        found = sorted([*self.findings, *self.unchecked, *self.notes], key=lambda finding: finding.kind != "proof")
        assurance = "self-consistent" if self.anchored_through is None else f"anchored to block {self.anchored_through}"
        heading = f"<p>Verdict: <strong>{self.verdict}</strong>{'' if self.verdict == 'invalid' else f', {assurance}'}."
        if not found:
            return f"{heading} No findings.</p>"
        columns = ["kind", "code", *["task_id"] * (len(self.tasks) > 1), "round_id", "node_id", "block", "message"]
        rows = "".join(row("td", [getattr(finding, name) for name in columns]) for finding in found[:_MOST_ROWS])
        more = f"<p>{len(found) - _MOST_ROWS} more are in as_json().</p>" if len(found) > _MOST_ROWS else ""
        # A message may quote a ledger, and a notebook would typeset what stands between dollar signs.
        table = '<table class="tex2jax_ignore mathjax_ignore">'
        return f"{heading}</p>{table}<thead>{row('th', columns)}</thead><tbody>{rows}</tbody></table>{more}"
