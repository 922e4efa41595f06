"""Collects the victims' real records, and a fair control of records that nobody trained on."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedwitness.attacks.privacy.base import RealData
from fedwitness.attacks.privacy.observation import Records
from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.steps import result_of
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.weights import Weights

from ..experiment.experiment import Experiment
from .observing import as_averaged, client_weights

#: The most records in a control, and on each side of the candidates.
MOST_RECORDS = 2000


def records_of(experiment: Experiment, clients: Sequence[str], part: str) -> Records:
    """Return the clients' `train` or `test` samples."""
    data, rows = experiment.data, [getattr(experiment.shares[client], part) for client in clients]
    samples = getattr(data, part)[np.concatenate(rows)]
    return Records(data.inputs(samples), samples.y, np.repeat(clients, list(map(len, rows))))


def ground_truth(
    experiment: Experiment,
    task: records.Task,
    victims: Sequence[str],
    rounds: Sequence[Round],
    real_update: Callable[[str, int], Weights],
    rng: np.random.Generator,
) -> tuple[RealData, Records] | None:
    """Return the truth and the shuffled candidates, or None if no held-out record is like a training record."""
    data = experiment.data
    trained, held_out = (records_of(experiment, victims, part) for part in ("train", "test"))

    def strata(some: Records) -> list[tuple[str, int]]:
        labels = some.y.tolist() if data.targets == "classes" else [0] * len(some)
        return list(zip(some.clients.tolist(), labels, strict=True))

    def like(some: Records, others: Records) -> Records:
        kinds = set(strata(others))
        return some[np.array([kind in kinds for kind in strata(some)], bool)]

    held_out = like(held_out, trained)
    if not len(held_out := held_out[rng.permutation(len(held_out))[:MOST_RECORDS]]):
        return None
    members = like(trained, held_out)
    members = members[rng.permutation(len(members))[:MOST_RECORDS]]
    order = rng.permutation(len(members) + len(held_out))
    candidates = Records.joined([members, held_out])[order]
    have, want = Counter(kinds := strata(held_out)), Counter(strata(trained))
    groups = {kind: number for number, kind in enumerate(have)}
    truth = RealData(
        trained=trained,
        held_out=held_out,
        held_out_weights=np.array([want[kind] / have[kind] for kind in kinds]),
        mean_input=_mean_input(data),
        was_trained_on=order < len(members),
        candidate_groups=np.array([groups[kind] for kind in strata(candidates)]),
        sums={one.number: [client_weights(task, one, group) for group in _averaged(one)] for one in rounds},
        update=real_update,
        averaged_update=lambda client, number: as_averaged(task, real_update(client, number)),
    )
    return truth, candidates


@lru_cache(1)
def _mean_input(data: DataSet) -> NDArray[np.float64]:
    mean = data.train.x.mean(axis=0, keepdims=True, dtype=np.float64)
    return np.asarray(data.inputs(Samples(mean, data.train.y[:1]))[0], np.float64)


def _averaged(one: Round) -> list[list[str]]:
    """Return the sets of clients whose mean became known: the opened groups, or else all that were included."""
    opened = [result.clients for steps in one.steps.values() if (result := result_of(steps)) and result.seeds]
    return opened or ([one.included] if one.included else [])
