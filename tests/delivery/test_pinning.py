import threading
import warnings

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, assert_same, image

pytestmark = pytest.mark.parity


class Custom:
    def __init__(self, value):
        self.value, self.thread = value, None

    def pin_memory(self):
        if self.value == 2:
            raise MemoryError("no pinned memory left")
        self.thread = threading.current_thread()
        return self


@pytest.fixture
def accelerator(monkeypatch):
    """Pretends that there is one, whose pinning negates a tensor."""
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *device: -self)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset", [Computed(9, lambda n: {"x": image(n), "y": (n, "a")}), torch.arange(1, 10)]
)
def test_every_leaf_is_pinned(accelerator, dataset, workers):
    ours = list(stoker.DataLoader(dataset, 2, num_workers=workers, pin_memory=True))
    assert_same(ours, list(data.DataLoader(dataset, 2, pin_memory=True)))
    assert "-" in str(ours)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batchs_own_method_is_used_and_its_error_comes_in_turn(accelerator, workers):
    batches = iter(
        stoker.DataLoader(Computed(4, Custom), None, num_workers=workers, pin_memory=True)
    )
    for batch in (next(batches), next(batches)):
        assert (batch.thread is threading.current_thread()) == (workers == 0)
    with pytest.raises(MemoryError, match="no pinned memory left"):
        next(batches)
    assert [batch.value for batch in batches] == [3]


@pytest.mark.parametrize("named", ["", "cuda"])
def test_warnings_are_torchs(named):
    def said(library):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            iter(library.DataLoader(range(2), pin_memory=True, pin_memory_device=named))
        return [str(warning.message) for warning in caught]

    assert said(stoker) == said(data)
