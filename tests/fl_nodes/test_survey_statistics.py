"""What a silo adds to a survey's sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.fl_nodes.data.survey.statistics import Sums, by_column, dithered, flattened, sums_of
from fedwitness.fl_nodes.data.survey.units import size_ratio


def column(*runs):
    return np.concatenate([np.full(count, float(value)) for value, count in runs])


@pytest.mark.parametrize("rows", [19, 40, 250, 5000])
def test_up_to_nine_rows_that_differ_leave_no_trace(rows):
    assert len({sums_of(column((0, rows - n), (1, n)), 0) for n in range(10)}) == 1
    assert len({sums_of(column((7.5, rows - n)), n) for n in range(10)}) == 1


def test_a_column_with_few_values_adds_nothing():
    assert {sums_of(np.arange(n, dtype=float), 100 - n) for n in range(10)} == {Sums()}


def test_a_small_table_shows_only_its_range():
    (sums,) = {sums_of(column((0, 16 - n), (1, n)), 0) for n in (7, 8, 9)}
    assert (sums.mean, sums.deviation) == (0.5, 0.5)


def test_the_size_of_a_rare_extreme_leaves_no_trace():
    assert len({sums_of(column((0, 150), (1, 98), (extreme, 2)), 0) for extreme in (9, 999, 1e9)}) == 1


def test_the_sums_do_not_give_the_count_of_a_common_value_either():
    assert len({sums_of(column((0, 1000 - n), (1, n)), 0) for n in range(300, 400)}) < 15


@given(st.integers(0, 2**32), st.integers(-9, 12), st.floats(-1000, 1000), st.integers(160, 2000))
def test_the_rounded_mean_and_deviation_are_close_in_any_unit(seed, power, centre, rows):
    values = (centre + np.random.default_rng(seed).standard_normal(rows)) * 10.0**power
    sums = sums_of(values, 0)
    assert sums.could_be_of(1) and abs(sums.mean - values.mean()) <= values.std() / 32
    assert sums.deviation == pytest.approx(values.std(), rel=1 / 32)


def stopped(*columns):
    own = [sums_of(values, 0) for values in columns]
    (total,) = by_column([sum(numbers) for numbers in zip(*(flattened([sums]) for sums in own), strict=True)])
    return [n for n, sums in enumerate(own) if size_ratio(sums, total - sums)]


@pytest.mark.parametrize(
    ("mean", "deviation", "convert"),
    [
        (230, 50, lambda mg: mg / 38.67),
        (37, 0.7, lambda celsius: celsius * 1.8 + 32),
        (54, 9, lambda years: years * 12),
        (171, 9, lambda cm: cm / 100),
        (171, 9, lambda cm: cm / 2.54),
        (78, 13, lambda kg: kg * 2.205),
        (0, 1, lambda volts: volts * 1000),
    ],
)
def test_only_the_silos_in_another_unit_than_most_stop(mean, deviation, convert):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        sites = [rng.normal(mean + rng.normal(0, deviation / 4), deviation, n) for n in (240, 230, 100, 160, 400)]
        assert stopped(*sites) == []
        for count in 3, 4, 5:
            assert stopped(convert(sites[0]), *sites[1:count]) == [0]
        assert stopped(convert(sites[0]), sites[1]) == [0, 1]
        two_of_five = stopped(convert(sites[0]), convert(sites[1]), *sites[2:])
        assert two_of_five == [0, 1] if not 1 / 30 < convert(100) / 100 < 30 else set(two_of_five) <= {0, 1}


def test_a_column_of_mostly_zeros_keeps_the_size_of_its_other_values():
    values = np.concatenate([np.zeros(200), 2.0 ** np.arange(11)])
    assert sums_of(values, 0).size == 32


def test_dither_moves_a_silos_statistics_by_under_half_a_step_and_leaves_a_constant():
    rng = np.random.default_rng(0)
    own = {str(n): sums_of(rng.normal(0, 24, 200), 0) for n in range(50)} | {"dose": sums_of(column((2.5, 200)), 0)}
    moved = dithered(own)
    assert moved == dithered(dict(reversed(own.items()))) and moved.pop("dose") == own["dose"]
    shifts = np.abs([(sums.mean - own[n].mean, sums.deviation - own[n].deviation) for n, sums in moved.items()])
    assert shifts.max() <= 0.5 and shifts.mean(axis=0) == pytest.approx([0.25, 0.25], abs=0.06)


def test_another_prevalence_is_no_other_unit():
    assert stopped(*(column((0, 1000 - n), (1, n)) for n in (12, 900, 950, 980))) == []
