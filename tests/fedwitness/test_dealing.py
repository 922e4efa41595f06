"""A round's training is shared evenly among the workers."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from fedwitness.simulation.load_balancing import LoadBalancer
from tests.support.running import write

TELLING = """
    import os, pathlib
    from torch import nn

    class Telling(nn.Linear):
        def forward(self, inputs):
            if self.training and len(inputs) == 40:  # The trial before training takes at most 32.
                with pathlib.Path(__file__).with_name("trained-in").open("a") as file:
                    print(os.getpid(), file=file)
            return super().forward(inputs.flatten(1))

    def build():
        return Telling(784, 10)

    class OfTheFirstWorker:
        def __call__(self, clients, size, context):
            return ["client-0", "client-2"]
"""


def on_one_worker(code):
    return {
        "model": f"{code}:build",
        "data": {"samples_per_client": 40},
        "clients": {"count": 4, "per_round": 2, "batch_size": 40},
        "server": {"selector": f"{code}:OfTheFirstWorker"},
        "workers": 2,
    }


@given(st.integers(1, 5), st.lists(st.tuples(st.integers(0, 4), st.integers(0, 50), st.booleans()), max_size=30))
def test_each_client_is_dealt_once_and_no_move_would_shorten_the_round(workers, clients):
    homes = {f"c{n}": home % workers for n, (home, _, _) in enumerate(clients)}
    samples = {f"c{n}": count for n, (_, count, _) in enumerate(clients)}
    movable = {f"c{n}" for n, (_, _, moves) in enumerate(clients) if moves}
    assignments = LoadBalancer(workers, homes, samples, movable).assign([*homes, "a stranger"])
    assert sorted(client for hand in assignments for client in hand) == sorted(homes)
    assert all(client in assignments[homes[client]] for client in homes.keys() - movable)
    loads = [sum(map(samples.get, hand)) for hand in assignments]
    longest = assignments[loads.index(max(loads))]
    assert not [client for client in movable.intersection(longest) if 0 < samples[client] < max(loads) - min(loads)]


def test_two_clients_of_one_worker_train_side_by_side(run, tmp_path):
    code = write(tmp_path / "telling.py", TELLING)
    result = run(**on_one_worker(code))
    assert list(Counter((tmp_path / "trained-in").read_text().split()).values()) == [2, 2]
    assert (result.audit.verdict, [row["included"] for row in result.metrics]) == ("valid", [2, 2])


def test_a_client_whose_traffic_is_watched_stays_at_home(run, tmp_path):
    code = write(tmp_path / "telling.py", TELLING)
    watching = {"name": "eavesdrop", "clients": ["client-0", "client-2"]}
    run(**on_one_worker(code), attacks=[watching], report=False)
    assert len(set((tmp_path / "trained-in").read_text().split())) == 1
