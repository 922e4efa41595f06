"""Runs the clients of one process: their traffic side by side, their training one at a time."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial

from .client import Assignment, Client
from .transfers import Transfers


def run_clients(clients: Mapping[str, Client]) -> None:
    """Join, then take part in each round until the final global model."""
    # One long poll wakes the whole process, so idle clients cost nothing.
    lookout = next(iter(clients.values()))
    block = 0
    with closing(Transfers()) as transfers:
        for _ in transfers.as_done(client.join for client in clients.values()):
            pass
        while True:
            opening, block = lookout.view.newest_global_model(lookout.node.line, block)
            if not opening.cohort:
                return
            _play_round(
                [clients[node_id] for node_id in opening.cohort if node_id in clients],
                opening.round_id,
                transfers,
            )


def _play_round(drawn: list[Client], round_id: int, transfers: Transfers) -> None:
    """The next client trains while the last one's record waits for its block."""
    publishing = []
    for client, assignment in transfers.as_done(partial(_prepare, client, round_id) for client in drawn):
        if assignment:
            publishing.append(transfers.start(partial(client.publish, client.compute(assignment), round_id)))
    for published in publishing:
        published.result()


def _prepare(client: Client, round_id: int) -> tuple[Client, Assignment | None]:
    return client, client.prepare(round_id)
