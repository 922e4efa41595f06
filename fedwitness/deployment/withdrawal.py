"""Puts a silo's withdrawal on the ledger, and has a deployed server end its task when it finds one there."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.task_ids import nth_task
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import GatewayClient, GatewayError

from ..errors import InputError, RunFailed
from .admission import Enrolment
from .config import ClientConfig, ServerConfig
from .connections import connect_to_gateway
from .membership import DeployedServer
from .owner import Owner
from .status import Status


def withdrawn_mark(config: ClientConfig) -> Path:
    """Return the file that keeps a client from training once it has withdrawn, whatever its server does."""
    return config.own_state / "withdrawn"


def withdraw_self(config: ClientConfig) -> str:
    """Sign the client's own withdrawal. Returns the task that holds it."""
    if not (enrolment := Enrolment(config)).is_admitted:
        raise InputError(f"{config.name} has not been admitted, so it has nothing to withdraw")
    signer, admission = enrolment.await_admission(status := Status(config))
    withdrawn_mark(config).touch()
    return _submit(connect_to_gateway(config, signer, admission.roots, status), admission.task_id, config.name)


def withdraw_member(config: ServerConfig, name: str) -> str:
    """Sign a client's withdrawal as the owner. Returns the task that holds it."""
    if (member := (owner := Owner(config)).members().get(name)) and member.identity.unit != "client":
        raise InputError(f"{name} is no client, so it has added nothing. To take it out, use `fedwitness silo remove`.")
    owner.remove(name)
    return _submit(connect_to_gateway(config, owner.signer, owner.roots, Status(config)), owner.task_id, name)


def _submit(gateway: GatewayClient, series: str, name: str) -> str:
    """Submit the withdrawal to the consortium's newest task. A removed member may not read, so it goes by refusals."""
    number, sequence = 1, itertools.count(1)
    while True:
        fields = {"task_id": (task_id := nth_task(series, number)), "member_id": name, "sequence": next(sequence)}
        try:
            gateway.submit(
                "nodeWithdraw", records.Withdrawal.model_validate(fields | {"node_id": gateway.signer.node_id})
            )
            return task_id
        except Refusal as refusal:
            if refusal.reason == "conflict":
                return task_id
            if refusal.reason in ("finished", "not-a-member"):
                number, sequence = number + 1, itertools.count(1)
            elif refusal.reason in ("no-task", "not-the-owner") and number == 1:
                raise InputError(
                    f"no task has begun, so the ledger cannot hold the withdrawal. {name} takes no more part. If it "
                    "has helped to agree on the scaling, run this again once the task has begun, to take that back."
                ) from None
            elif refusal.reason in ("no-task", "not-the-owner"):
                advice = f"Ask the owner to run `fedwitness silo withdraw SERVER_CONFIG {name}`."
                raise RunFailed(f"{name} is no member of the newest task with this key. {advice}") from None
            elif refusal.reason != "stale-membership":
                raise RunFailed(f"the ledger refused the withdrawal: {refusal}") from None


class ServerUntilWithdrawal(DeployedServer):
    """The runtime of a deployed server, whose task ends with the open round once a silo has withdrawn."""

    _has_seen_one = False

    def has_withdrawal(self) -> bool:
        return self._has_seen_one

    def before_closing(self, view: TaskView) -> None:
        if view.task.rounds == self._status.round_id:  # So that the clients do not leave with a model that is void.
            self._look(view)
        if not self._has_seen_one:
            super().before_closing(view)

    @contextmanager
    def watching(self, view: TaskView, seconds: float) -> Iterator[None]:
        """Look for withdrawals now, and on a thread at that interval until the block ends."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(seconds):
                with suppress(GatewayError, Refusal):  # The rounds meet the same fault, and report it.
                    self._look(view)

        self._look(view)
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _look(self, view: TaskView) -> None:
        for name in view.withdrawn(self._gateway):
            self._has_seen_one = True
            self._status.log_change(f"withdrawal of {name}", f"{name} has withdrawn")
            with suppress(InputError):  # The owner may have named a silo that it never admitted.
                self._owner.remove(name)
