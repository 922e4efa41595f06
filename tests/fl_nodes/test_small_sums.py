import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwitness.fl_nodes.algorithms.secure.primitives import KeyPair
from fedwitness.fl_nodes.algorithms.secure.small_sums import masked, total

PAIRS = [KeyPair(bytes([n])) for n in range(4)]
KEYS = [pair.public for pair in PAIRS]


def vectors(rows, *purpose):
    return [masked(row, 8, pair.public, KEYS, pair.agree, *purpose) for row, pair in zip(rows, PAIRS, strict=True)]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.lists(st.integers(1 - 2**61, 2**61 - 1), min_size=3, max_size=3), min_size=4, max_size=4))
def test_the_masks_cancel_in_the_total(rows):
    assert total(vectors(rows, "a"), 8, 3) == [sum(column) for column in zip(*rows, strict=True)]


def test_fewer_than_all_vectors_show_nothing_and_each_purpose_has_its_own_masks():
    zeros = [[0] * 20_000] * 4
    first, second = vectors(zeros, "a"), vectors(zeros, "b")
    assert len(set(total(first[:3], 8, 20_000))) == 20_000
    assert 0 not in total([*first[:3], second[3]], 8, 20_000)


def test_what_cannot_be_summed_is_refused():
    own = PAIRS[0]
    with pytest.raises(ValueError, match="too large"):
        masked([2**61], 8, own.public, KEYS, own.agree)
    with pytest.raises(ValueError, match="at least one other"):
        masked([1], 8, own.public, KEYS[:1], own.agree)
    with pytest.raises(ValueError, match="has 8 bytes, and not 16"):
        total(vectors([[1]] * 4), 8, 2)
