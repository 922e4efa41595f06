"""Runs the clients of one process: their downloads side by side, their training one at a time."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial

from .client import Assignment, Client
from .transfers import Transfers


def run_clients(clients: Mapping[str, Client]) -> None:
    """Join, then take part in each round until the final global model."""
    for client in clients.values():
        client.join()
    # One long poll wakes the whole process, so idle clients cost nothing.
    lookout = next(iter(clients.values()))
    block = 0
    with closing(Transfers()) as transfers:
        while True:
            opening, block = lookout.view.newest_global_model(lookout.node.line, block)
            if not opening.cohort:
                return
            drawn = [clients[node_id] for node_id in opening.cohort if node_id in clients]
            for client, assignment in transfers.as_done(
                partial(_prepare, c, opening.round_id) for c in drawn
            ):
                if assignment:
                    client.contribute(assignment)


def _prepare(client: Client, round_id: int) -> tuple[Client, Assignment | None]:
    return client, client.prepare(round_id)
