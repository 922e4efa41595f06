"""Turns an audit's findings into the head of a page: who cheated, when, and where the evidence is."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from urllib.parse import urlencode

from ..auditing.findings import AuditReport, Finding
from ..auditing.holders import name_of
from ..runs.results import first_few
from .glossary import FINDINGS, PATTERNS

_SHOWN_NODES, _SHOWN_CODES = 4, 3


@dataclass(frozen=True)
class Charge:
    """The findings of one kind about one node. Each of `what` is a sentence, with the address of its evidence."""

    kind: str
    who: str
    when: str
    what: list[tuple[str, str]]
    more: int


@dataclass(frozen=True)
class Headline:
    """A verdict in words. `tone` is `valid`, `doubtful`, `stopped`, `incomplete`, `invalid` or `pending`."""

    tone: str
    title: str
    charges: list[Charge]
    #: How many further nodes have findings, which `charges` leaves out.
    more: int


def headline(audit: AuditReport, is_final: bool, stopped: Sequence[str] = ()) -> Headline:
    """Sum up an audit. Unless it `is_final`, only a proof is a verdict.

    `stopped` are the silos that say they have stopped. One that met a fork may hold a history with no fault in it.
    """
    by_node: dict[str, dict[str | None, list[Finding]]] = {"proof": defaultdict(list), "suspicion": defaultdict(list)}
    for finding in audit.findings:
        by_node[finding.kind][finding.node_id].append(finding)
    proved, suspected, has_tasks = by_node["proof"], by_node["suspicion"], len(audit.tasks) > 1
    if cheats := [node for node in proved if node]:
        when = _when(proved[cheats[0]], has_tasks) if len(cheats) == 1 else ""
        tone, title = "invalid", f"{first_few([_named(node) for node in cheats], 3)} cheated {when}".strip()
    elif proved:
        tone, title = "invalid", "This history was altered or damaged"
    elif stopped:
        tone, title = "stopped", f"No proof in this folder, but {first_few(stopped, 3)} stopped on what it found"
    elif not is_final:
        tone, title = "pending", f"No proof of cheating so far{', but not all can be checked' * bool(audit.unchecked)}"
    elif audit.unchecked:
        tone, title = "incomplete", "No proof of cheating, but not everything could be checked"
    elif suspected:
        tone, title = "doubtful", "No proof of cheating, but something looks wrong"
    else:
        tone, title = "valid", "The audit found no cheating"
    shown = [
        _charge(found, has_tasks)
        for nodes in (proved, suspected)
        for found in sorted(nodes.values(), key=len, reverse=True)[:_SHOWN_NODES]
    ]
    more = len(proved) + len(suspected) - len(shown)
    return Headline(tone, title, [*shown, *([_charge(audit.unchecked, has_tasks)] if audit.unchecked else [])], more)


def _charge(found: Sequence[Finding], has_tasks: bool) -> Charge:
    kind, node = found[0].kind, found[0].node_id
    first_of = {finding.code: finding for finding in reversed(found)}
    codes, what = list(dict.fromkeys(finding.code for finding in found)), []
    for code in codes[:_SHOWN_CODES]:
        words = FINDINGS.get(code) if kind != "unchecked" else None
        where = {"kind": kind, "code": code} | ({"node": node} if node and kind != "unchecked" else {})
        what.append((words or first_of[code].message, f"#/evidence?{urlencode(where)}"))
    if kind == "unchecked":
        return Charge(kind, "", "", what, len(codes) - len(what))
    who = _named(node) if node else "Whoever kept this folder"
    return Charge(kind, who, _when(found, has_tasks), what, len(codes) - len(what))


def _named(node: str) -> str:
    if (name := name_of(node)) != node:  # The owner put this key under a silo's name, without that silo's consent.
        return f"The holder of another key under the name {name}"
    return "The server" if node == "server" else node


def _when(found: Sequence[Finding], has_tasks: bool) -> str:
    """Return a phrase such as `in rounds 2, 4 to 6`."""
    phrases = []
    for task in dict.fromkeys(finding.task_id for finding in found):
        dated = [(f.round_id, f.code.startswith(PATTERNS)) for f in found if f.task_id == task and f.round_id]
        of_task = f" of {task}" if has_tasks and task else ""
        if rounds := sorted({number for number, is_pattern in dated if not is_pattern}):
            phrases.append(f"in round{'s' * (len(rounds) > 1)} {first_few(list(_ranges(rounds)))}{of_task}")
        elif dated:
            phrases.append(f"from round {min(dated)[0]}{of_task}")
    blocks = [finding.block for finding in found if finding.block is not None]
    return first_few(phrases, 3) or (f"at block {min(blocks)}" if blocks else "")


def _ranges(numbers: Sequence[int]) -> Iterable[str]:
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        yield from [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
