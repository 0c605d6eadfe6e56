"""Quicker ways inside a compiled class. The general way gives the same batch, so each is watched."""

import numpy as np
import pytest
import torch

from stoker.planning.programs import conversions, indexing, rows
from stoker.runtime.on_demand_source import OnDemandSource
from tests.planning.programs.notebook import SIZE, assert_compiled, define

pytestmark = pytest.mark.parity


def watch(monkeypatch, owner, name):
    """The arguments and result of each call."""
    calls, original = [], getattr(owner, name)

    def watched(*arguments):
        calls.append((arguments, result := original(*arguments)))
        return result

    monkeypatch.setattr(owner, name, watched)
    return calls


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_windows_of_integers_are_gathered_by_numpy(dtype, monkeypatch):
    tokens = torch.randint(
        120, (2 * SIZE,), dtype=dtype, generator=torch.Generator().manual_seed(0)
    )
    views = watch(monkeypatch, rows, "to_torch")
    monkeypatch.delattr(indexing, "gather")
    assert_compiled(define("return self.tokens[i : i + 5]", tokens=tokens), shuffle=True)
    assert len(views) >= 2


@pytest.mark.parametrize(("largest", "at_once"), [(2.0**52 + 1, True), (2.0**60, False)])
def test_int_of_an_arrays_numbers_is_taken_at_once(largest, at_once, monkeypatch):
    numbers = np.resize([largest, -2.7, 2.7, -0.0], SIZE)
    calls = watch(monkeypatch, conversions, "_truncated")
    assert_compiled(define("return int(self.numbers[i])", numbers=numbers), shuffle=True)
    assert [ints is not None for (given,), ints in calls if len(given) == 12][-2:] == [at_once] * 2


def test_small_batches_for_workers_are_made_when_they_are_wanted(monkeypatch):
    fetches = watch(monkeypatch, OnDemandSource, "_fetch")
    assert_compiled(define("return self.x[i]", x=torch.arange(SIZE)), 2, shuffle=True)
    assert len(fetches) == 2
