"""A disclosed mask secret shows what a client masked, and no other secret can frame it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from fedwitness.disclosure.masks import check_masks, mask_secrets
from fedwitness.fl_nodes.algorithms.secure.masker import Masker
from tests.support.secure_task import Schedule, play_schedule

A, B, C = "client-0", "client-1", "client-2"


def verdicts(task, client=A, round=None, **changes):
    given = {
        "secret": mask_secrets(task.folder / "private", task.task_tx_id, client, None)[1],
        "contribution": task.masked_updates.get((1, client)),
    }
    return [check.matches for check in check_masks(task.task, round or task.rounds[0], client, **given | changes)]


@pytest.fixture
def task(tmp_path, consortium):
    """B leaves before it confirms, so the others mask twice. C's vector never arrives."""
    acts = {f"{B} sum": "silent", f"{C} roster": "lost", f"{A} roster": [None, "restart"]}
    task = play_schedule(tmp_path, consortium, Schedule(acts, rounds=2))
    shutil.rmtree(task.nodes)
    return task


def test_each_attempt_matches_without_the_files(task):
    assert [verdicts(task, client) for client in (A, B, C)] == [[True, True], [True], [True]]
    secrets = mask_secrets(task.folder / "private", task.task_tx_id, A, None)
    assert list(secrets) == [1, 2] and secrets[1] != secrets[2]


def test_another_update_buffer_or_figure_differs(task):
    real = task.masked_updates[1, A]
    one_value = real.update + 1e-6 * (np.arange(len(real.update)) == 0)
    for change in (
        {"update": one_value},
        {"buffers": real.buffers + 1},
        {"figures": real.figures | {"training_accuracy": real.figures["training_accuracy"] + 0.1}},
        {"figures": real.figures | {"training_loss": 2.0}},
    ):
        assert verdicts(task, contribution=replace(real, **change)) == [False, False]


def test_a_missing_damaged_or_foreign_secret_proves_nothing(task):
    own, other = (mask_secrets(task.folder / "private", task.task_tx_id, client, None) for client in (A, B))
    for secret in None, "", "xy" * 32, own[1][:-2], own[1] + "00", "00" * 32, own[2], other[1]:
        assert verdicts(task, secret=secret) == [None, None]


def test_a_ledger_with_other_keys_than_the_roster_proves_nothing(task):
    keys = task.rounds[0].keys
    swapped = task.sign(keys["client-3"].record.model_copy(update={"num_samples": 99}))
    for shown in keys | {"client-3": swapped}, {A: keys[A]}, {}:
        assert verdicts(task, round=replace(task.rounds[0], keys=shown)) == [None, None]


def test_masks_that_do_not_cancel_differ(tmp_path, consortium, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Masker, "_pair_seed", lambda *_: bytes(32))
        task = play_schedule(tmp_path, consortium, Schedule())
    assert verdicts(task) == [False]


def test_a_confirmation_of_another_seed_differs(task):
    replies = task.rounds[0].steps[0][3].replies
    replies[A] = task.sign(replies[A].record.model_copy(update={"seed_sha256": "00" * 32}))
    assert verdicts(task) == [True, False]
