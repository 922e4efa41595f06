"""Describes a run's ledger to its roles, and creates an embedded one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from fedwitness.ledger_gateway.embedded.storage import recover, take_checkpoint
from fedwitness.ledger_gateway.ledger import Ledger
from fedwitness.network.consortium import Consortium, open_consortium

from ..runs.folder import RunFolder
from ..scenarios.schema import Scenario


@dataclass(frozen=True)
class RunLedger:
    """A run's ledger: its members, its ids, and how to open it.

    `open` runs in the gateway's process. It yields one ledger for all, or one for each organisation.
    """

    about: str
    consortium: Consortium
    ledger_id: str
    task_id: str
    gateways: int
    open: Callable[[], AbstractContextManager[Sequence[Ledger]]]


def embedded_ledger(scenario: Scenario, folder: RunFolder, follows: list[str]) -> RunLedger:
    """Create or recover the run's embedded ledger. `follows` are the tasks that a repair's ledger holds already."""
    consortium = open_consortium(folder.keys, scenario.client_ids)

    @contextmanager
    def open_ledger() -> Iterator[Sequence[Ledger]]:
        with closing(EmbeddedLedger(folder.ledger, folder.addresses, consortium.gateway)) as ledger:
            yield [ledger]

    if not folder.ledger.exists():
        create_ledger(folder.ledger, consortium.gateway, consortium.roots)
    recover(folder.ledger)
    ledger_id = take_checkpoint(folder.ledger).trust_root
    return RunLedger("embedded", consortium, ledger_id, f"task-{len(follows) + 1}", 1, open_ledger)
