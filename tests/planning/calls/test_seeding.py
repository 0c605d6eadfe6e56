"""A dataset that seeds torch twice, to draw alike for an image and its mask."""

import sys
import traceback

import pytest

import stoker
from tests.helpers import assert_parity
from tests.planning.programs.notebook import WORKERS, define

pytestmark = pytest.mark.parity

BODY = """
    seed = {}
    generator = torch.manual_seed(seed)
    first = torch.rand(2)
    torch.random.manual_seed(seed)
    return first, torch.rand(2), generator is torch.default_generator
"""


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("seed", ["random.randrange(99)", "np.random.randint(9, size=1)[0]"])
def test_the_draws_are_torchs(seed, workers):
    options = dict(dataset=define(BODY.format(seed)), batch_size=6, num_workers=workers)
    assert_parity(options.copy, level="partial", compiled=True)


@pytest.mark.parametrize("seed", ["1 << 70", "'seven'", "2.5"])
def test_odd_seeds_give_torchs_batch_or_error(seed):
    assert_parity(dict(dataset=define(BODY.format(seed)), batch_size=6).copy)
    assert not hasattr(sys, "tracebacklimit")


def test_devices_are_seeded_without_formatting_the_stack(monkeypatch):
    depths, format_stack = [], traceback.format_stack
    monkeypatch.setattr(traceback, "format_stack", lambda: depths.append(len(format_stack())))
    list(stoker.DataLoader(define(BODY.format("i")), 6))
    assert len(depths) >= 48
    assert not any(depths)


def test_the_users_own_limit_stays(monkeypatch):
    monkeypatch.setattr(sys, "tracebacklimit", 5, raising=False)
    list(stoker.DataLoader(define(BODY.format("i")), 6))
    assert sys.tracebacklimit == 5
