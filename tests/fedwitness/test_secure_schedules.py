"""Random schedules of dropouts, restarts and cheats under secure aggregation. `check_schedule` holds the assertions."""

from collections import Counter

import pytest

from fedwitness.fl_nodes.algorithms.secure.client import Participant
from tests.support.secure_schedules import check_schedule, small_sums
from tests.support.secure_task import Schedule, play_schedule


def check_all(tmp_path, consortium, seeds):
    seen = Counter()
    for seed in seeds:
        (folder := tmp_path / str(seed)).joinpath("run").mkdir(parents=True)
        seen += check_schedule(folder, consortium, seed)
    return seen


def test_only_cheats_are_proved_and_no_small_sum_is_opened(tmp_path, consortium):
    seen = check_all(tmp_path, consortium, range(70))
    assert min(seen[what] for what in ("exact sums", "forks", "tampered", "valid", "invalid")) >= 10
    assert seen["wrong-sum"] >= 3
    assert seen["masks match: True"] >= 200 and seen["masks match: False"] >= 3


@pytest.mark.slow
def test_many_more_schedules(tmp_path, consortium):
    assert check_all(tmp_path, consortium, range(70, 600))["wrong-sum"] >= 30


def test_the_judge_finds_the_sum_of_a_client_that_keeps_no_floor(tmp_path, consortium, monkeypatch):
    monkeypatch.setattr(Participant, "_require_among", lambda *_: None)
    task = play_schedule(tmp_path, consortium, Schedule({"server sum": "shrink", "server result": "babble"}))
    assert small_sums(task, 1) == [("client-0",)]
