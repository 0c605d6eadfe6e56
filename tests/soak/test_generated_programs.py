"""Many more generated programs than `make test` tries."""

import pytest

from tests.planning.caching import generated as cached
from tests.planning.calls import generated

pytestmark = [
    pytest.mark.fork,
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.mark.parametrize("first", range(0, 100_000, 1000))
def test_a_thousand_programs_equal_torch(first):
    for seed in range(first, first + 1000):
        try:
            generated.check(seed, workers=int(seed % 50 == 0))
        except AssertionError as error:
            raise AssertionError(f"the program of seed {seed} differs") from error


@pytest.mark.usefixtures("everything_pays")
@pytest.mark.parametrize("first", range(0, 20_000, 1000))
def test_a_thousand_cached_programs_equal_torch(first):
    for seed in range(first, first + 1000):
        try:
            cached.check(seed)
        except AssertionError as error:
            raise AssertionError(f"the program of seed {seed} differs") from error
