"""Reads from the witnesses' reports whether a link, the client or the server lost a client's file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import witnesses_of
from fedwitness.fl_nodes.history import Round

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, closing_of, some_names


class WitnessesCheck(Check):
    """Every finding rests on the word of several members, so none is a proof. Each states what it assumes."""

    codes = ("link-failed", "client-withheld", "server-censored", "witness-disagrees", "loss-undecided")
    covers = (records.WitnessCall, records.WitnessReport)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        if context.is_inherited(round):
            return
        task, (_, at) = context.task, closing_of(round)
        for client, reason in round.excluded.items():
            if reason not in get_args(records.TransferFault):
                continue
            if not (drawn := witnesses_of(task, round.members, round.number, client)):
                continue
            call = round.calls[client].record if client in round.calls else None
            if call and call.witnesses == drawn:
                outcomes = {one: report.record.outcome for one, report in round.reports.get(client, {}).items()}
                yield from _Inquiry(task, call, reason, outcomes, at).findings()
                continue
            called = f"{some_names(call.witnesses)} as witnesses" if call else "no witnesses"
            yield at.suspicion(
                "server-censored",
                task.node_id,
                f"{task.node_id} left out {client} as {reason}, and called {called}. An honest server calls "
                f"{some_names(drawn)}, which no failed link can prevent. This assumes that the ledger's operator "
                "left out no record.",
            )


@dataclass(frozen=True)
class _Inquiry:
    """One call to the right witnesses, and what those that reported found."""

    task: records.Task
    call: records.WitnessCall
    reason: str
    outcomes: dict[str, records.WitnessOutcome]
    at: Location

    def findings(self) -> Iterator[Finding]:
        call, client, server = self.call, self.call.holder, self.task.node_id
        served, refused = self._saying("served"), self._saying("refused")
        # The server's word is the second voice where there is one witness, so that one liar accuses nobody.
        if self._is_most(refused) and len(refused) + call.refused >= 2:
            message = f"{client} seems to withhold its file. {self._account}"
            yield self.at.suspicion("client-withheld", client, f"{message} This assumes that most of them are honest.")
            yield from self._dissent(served, "served it alone")
        elif not self._is_most(served):
            yield self._undecided(self._why_no_majority(served, refused))
        else:
            if doubt := self._doubt_about_link():
                yield self._undecided(doubt)
            else:
                yield self.at.suspicion(
                    "link-failed",
                    client,
                    f"The link between {client} and {server} seems to have lost the file, so neither is blamed. "
                    f"{self._account} This assumes that most of them are honest, and that neither end only "
                    "pretends that the link failed.",
                )
            yield from self._dissent(refused, "refused it alone")

    def _doubt_about_link(self) -> str | None:
        """Return why the link does not explain the loss of a file that most witnesses got, if it does not."""
        client, server = self.call.holder, self.task.node_id
        if self.call.refused:
            return f"Either {client} denies {server} the signed file, or {server} lies. A link cannot forge a refusal."
        if self.reason == "wrong-digest":
            return (
                f"A witness cannot read the file, so {client} may serve a false one, a link alter it, or {server} lie."
            )
        if any(rule.name == "reroute" for rule in self.task.defenses):
            return (
                f"A mirror should have brought it. Either {server} lies, or {client} serves a false file, "
                "or the links through every mirror failed too."
            )
        return None

    def _why_no_majority(self, served: list[str], refused: list[str]) -> str:
        client = self.call.holder
        if served and refused:
            return f"The witnesses contradict each other: one of them lies, or {client} treats them differently."
        if refused:
            return f"Too few say that {client} refused, since any one member could be lying."
        if self._is_most(self._saying("unreached")):
            return f"{client} may be down, cut off on all its links, or silent on purpose."
        return "Too few witnesses have an answer."

    def _dissent(self, witnesses: list[str], what_else: str) -> Iterator[Finding]:
        """Suspect each witness that contradicts most others. One that failed or was silent contradicts nobody."""
        client = self.call.holder
        for witness in witnesses:
            yield self.at.suspicion(
                "witness-disagrees",
                witness,
                f"{witness} contradicts most witnesses on the file of {client}. {self._account} "
                f"This assumes that most of them are honest. It lied, unless {client} {what_else}.",
            )

    def _undecided(self, why: str) -> Finding:
        client = self.call.holder
        message = f"The ledger does not show who lost the file of {client}. {self._account} {why}"
        return self.at.note("loss-undecided", client, message)

    @property
    def _account(self) -> str:
        by_outcome = {outcome: self._saying(outcome) for outcome in (*get_args(records.WitnessOutcome), None)}
        said = [f"{outcome or 'nothing'} ({some_names(names)})" for outcome, names in by_outcome.items() if names]
        own = "The server says that it got a refusal or another file. " if self.call.refused else ""
        return f"{own}The witnesses report: {', '.join(said)}."

    def _saying(self, outcome: str | None) -> list[str]:
        return [witness for witness in self.call.witnesses if self.outcomes.get(witness) == outcome]

    def _is_most(self, witnesses: list[str]) -> bool:
        """Whether these are most of those who were called, so that closing the round early selects nobody."""
        return 2 * len(witnesses) > len(self.call.witnesses)
