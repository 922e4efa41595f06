"""The ledger of a run, as its roles need it: who the nodes are, and what the gateways open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.ledger import Ledger
from fedwitness.network.consortium import Consortium, found_consortium

from ..run_folder import RunFolder
from ..scenarios.schema import Scenario


@dataclass(frozen=True)
class RunLedger:
    """`open` runs in the gateway's process. It gives one ledger for all, or one for each organisation."""

    about: str
    consortium: Consortium
    ledger_id: str
    task_id: str
    gateways: int
    open: Callable[[], AbstractContextManager[Sequence[Ledger]]]


def embedded_ledger(scenario: Scenario, folder: RunFolder) -> RunLedger:
    consortium = found_consortium(folder.keys, scenario.client_ids)

    @contextmanager
    def open_ledger() -> Iterator[Sequence[Ledger]]:
        with closing(EmbeddedLedger(folder.ledger, folder.private / "addresses.sqlite", consortium.gateway)) as ledger:
            yield [ledger]

    ledger_id = create_ledger(folder.ledger, consortium.gateway, consortium.roots)
    return RunLedger("embedded", consortium, ledger_id, "task-1", 1, open_ledger)
