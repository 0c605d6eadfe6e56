"""The shuffle of `seed=` is one-to-one, and cannot be told from a uniform one."""

import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.randomness.seeds import derive
from stoker.sampling.permutation import Permutation


def order(size, key, count=None):
    return Permutation(size, derive(key)).take(np.arange(count or size))


def assert_uniform(counts):
    """Chi-squared within five standard deviations, on either side."""
    counts = np.ravel(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@given(st.integers(1, 300) | st.integers(4090, 20_000), st.integers(0, 99))
def test_every_index_comes_once(size, key):
    assert np.array_equal(np.sort(order(size, key)), np.arange(size))


def test_every_order_of_a_few_is_as_likely():
    counts = collections.Counter(tuple(order(5, key)) for key in range(6000))
    assert len(counts) == 120
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [4097, 1_000_003, 10**12, 2**62])
def test_a_place_holds_any_index_and_says_nothing_of_its_neighbour(size):
    width = math.isqrt(size) + 1
    places = np.array([0, 1, width])
    taken = np.array([Permutation(size, derive(key)).take(places) for key in range(2500)]) / size
    for other in (1, 2):
        assert_uniform(np.histogram2d(taken[:, 0], taken[:, other], 10, [(0, 1)] * 2)[0])


@pytest.mark.parametrize("size", [200_000, 10**12])
def test_one_order_has_no_pattern(size):
    indices = order(size, 1, 200_000).astype(np.int64)
    for lag in (1, 2, 64, 448):
        pairs = indices[:-lag] / size, indices[lag:] / size
        assert_uniform(np.histogram2d(*pairs, 32, [(0, 1)] * 2)[0])
        assert_uniform(np.bincount((indices[lag:] - indices[:-lag]) % 256))
    assert abs(np.corrcoef(indices, order(size, 2, 200_000))[0, 1]) < 0.01
