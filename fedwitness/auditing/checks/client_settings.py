"""Suspects clients that signed other hyperparameters than their round asked for."""

from collections.abc import Iterable

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round

from ..context import AuditContext
from ..findings import Finding
from ..patterns import Pattern
from .base import Check, location_of


class ClientSettingsCheck(Check):
    """An honest client signs the round's settings back. SCAFFOLD and FedNova rely on its having followed them.

    Only the settings in both records count, since a client fills in defaults and leaves out what is not in use.
    """

    codes = ("other-hyperparameters",)
    covers = (records.LocalModel, records.MaskKey)

    def __init__(self) -> None:
        self._pattern = Pattern("other-hyperparameters")

    def on_round(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        if context.is_inherited(round):
            return ()
        asked = round.global_record.record.hyperparameters
        for client, signed in (round.models or round.keys).items():
            differences = [
                f"{name} {value!r} in place of {asked[name]!r}"
                for name, value in signed.record.hyperparameters.items()
                if name in asked and value != asked[name]
            ]
            evidence = f"{client} signed {', and '.join(differences)}" if differences else None
            self._pattern.add(client, location_of(signed), evidence)
        return ()

    def on_end(self, context: AuditContext) -> Iterable[Finding]:
        return self._pattern.suspicions()
