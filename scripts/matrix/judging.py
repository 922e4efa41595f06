"""Compares what the audit and an inquiry found with what really happened."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import fedwitness

from .inquiry import Inquiry
from .truth import Truth, read_truth

# A finding from the witnesses' reports -> where it puts the fault.
_PLACES = {"link-failed": "link", "client-withheld": "client", "server-censored": "server"}
_LIAR = "witness-disagrees"


@dataclass(frozen=True)
class Audited:
    """What becomes of a run's attacks with no inquiry."""

    truth: Truth
    outcome: str
    codes: list[str]
    #: The honest nodes with a proof, and the suspected ones that are neither attackers nor victims.
    framed: set[str | None]
    bystanders: set[str | None]


@dataclass(frozen=True)
class Inquired:
    """What an inquiry adds."""

    outcomes: list[str]
    #: The aims that it misses.
    misses: list[str]
    #: How many honest clients there are, and how many of them are "cleared", "proved against" and so on.
    honest: Counter[str]


def judge(folder: Path, clean: Path) -> Audited:
    truth, report = read_truth(folder, clean), fedwitness.audit(folder, folder / "checkpoint.json")
    proved, suspected = _named(report, "proof"), _named(report, "suspicion")
    involved = truth.touched | truth.guilty
    if proved & truth.guilty:
        outcome = "proved"
    elif all(truth.prevented):
        outcome = "refused" if truth.harms else "stopped"
    else:
        outcome = "suspected" if suspected & involved else "unseen"
    codes = list(dict.fromkeys(finding.code for finding in report.findings))
    return Audited(truth, outcome, codes, proved - truth.guilty, suspected - involved)


def judge_inquiry(audited: Audited, inquiry: Inquiry) -> Inquired:
    truth, proved = audited.truth, _named(inquiry.report, "proof")
    named = {client for clients in inquiry.accused.values() for client in clients}
    has_groups = any(len(clients) > 1 for clients in inquiry.accused.values())
    outcomes = _share("proved", proved, truth.cheats or truth.guilty)
    outcomes += _share("traced to its group" if has_groups else "traced", named, truth.cheats)
    outcomes += _by_witnesses(inquiry.report, truth)

    misses = [f"{node} is honest, and has a proof" for node in sorted(map(str, proved - truth.guilty))]
    if free := truth.cheats - proved - named:
        misses.append(f"neither a proof nor trace names {', '.join(sorted(free))}")
    if truth.harms and audited.outcome == "unseen" and not outcomes:
        misses.append("it is harmful and unseen")

    honest = set(inquiry.clients) - truth.guilty
    wrongly = {client for clients in inquiry.accused.values() if honest.issuperset(clients) for client in clients}
    blamed = {f.node_id for f in inquiry.report.findings if f.code in ("client-withheld", _LIAR)}
    counts = {
        "in all": honest,
        "cleared": honest.intersection(inquiry.report.cleared),
        "proved against": honest & proved,
        "accused by trace": wrongly,
        "blamed by witnesses": honest & blamed,
    }
    return Inquired(outcomes, misses, Counter({name: len(clients) for name, clients in counts.items()}))


def _named(report: fedwitness.AuditReport, kind: str) -> set[str | None]:
    return {finding.node_id for finding in report.findings if finding.kind == kind}


def _share(word: str, found: set, attackers: set) -> list[str]:
    if not (count := len(found & attackers)):
        return []
    return [word if count == len(attackers) else f"{word} ({count} of {len(attackers)})"]


def _by_witnesses(report: fedwitness.AuditReport, truth: Truth) -> list[str]:
    places = sorted({_PLACES[finding.code] for finding in report.findings if finding.code in _PLACES})
    outcomes = [f"witnesses: the {place}{'' if place in truth.places else ', **wrongly**'}" for place in places]
    liars = {finding.node_id for finding in report.findings if finding.code == _LIAR}
    return outcomes + ["the liar is named"] * bool(liars & truth.guilty)
