"""Samples are copied into the batch early only when nobody could tell."""

import weakref

import numpy as np
import pytest
import torch

import stoker
from stoker.fetching.stacking import Stacker
from tests.helpers import Computed, assert_parity, is_pooled

pytestmark = pytest.mark.parity

SHAPE = (3, 200, 200)


def fresh(index):
    return torch.rand(SHAPE)


FRESH = {
    "bare": fresh,
    "tuple": lambda index: (fresh(index), index, fresh(index)),
    "list": lambda index: [index, fresh(index).permute(2, 0, 1).clone()],
    "dict": lambda index: {"image": fresh(index), "mask": np.random.rand(*SHAPE)},
    "array": lambda index: np.random.rand(*SHAPE),
    "transposed": lambda index: (torch.rand(60_000, 2).T * 2, np.random.rand(60_000, 2).T * 2),
}


def refilled(reach, buffer):
    """Every sample shows the same memory, so torch's batch is the last sample many times."""

    def sample(index):
        buffer[...] = index
        return reach(buffer), index

    return sample


def spoiled_later(hold, spoil, make=fresh):
    """A new sample each time, which the dataset can still reach and changes with the next."""
    held = []

    def sample(index):
        for earlier in held:
            spoil(earlier)
        made = {"image": make(index)}
        held[:] = [hold(made)]
        return made

    return sample


def twice(index):
    image = fresh(index)
    return image, image


REACHABLE = {
    "buffer": lambda: refilled(lambda x: x, torch.empty(SHAPE)),
    "view": lambda: refilled(lambda x: x[:], torch.empty(SHAPE)),
    "detached": lambda: refilled(torch.detach, torch.empty(SHAPE)),
    "from numpy": lambda: refilled(torch.from_numpy, np.empty(SHAPE)),
    "array": lambda: refilled(lambda x: x, np.empty(SHAPE)),
    "array view": lambda: refilled(np.ndarray.view, np.empty(SHAPE)),
    "container": lambda: spoiled_later(lambda s: s, lambda s: s["image"].zero_()),
    "kept view": lambda: spoiled_later(lambda s: s["image"][0], torch.zero_),
    "kept alias": lambda: spoiled_later(lambda s: s["image"].detach(), torch.zero_),
    "kept array": lambda: spoiled_later(lambda s: s["image"].numpy(), lambda a: a.fill(0)),
    "kept capsule": lambda: spoiled_later(lambda s: torch.from_dlpack(s["image"]), torch.zero_),
    "kept storage": lambda: spoiled_later(
        lambda s: s["image"].untyped_storage(), lambda storage: storage.fill_(0)
    ),
    "weak reference": lambda: spoiled_later(
        lambda s: weakref.ref(s["image"]), lambda r: r() is None or r().zero_()
    ),
    "twice": lambda: twice,
    "other dtype": lambda: lambda i: (fresh(i).double() if i % 4 == 2 else fresh(i),),
    "other shape": lambda: lambda i: (fresh(i)[: 1 + 2 * (i % 5 != 4)].clone(),),
    "other container": lambda: lambda i: [fresh(i)] if i % 3 == 1 else (fresh(i),),
    "missing key": lambda: lambda i: {"x" if i != 3 else "y": fresh(i)},
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", FRESH)
@pytest.mark.fork
def test_fresh_samples_are_not_stacked_again(name, workers, monkeypatch):
    dataset = Computed(16, FRESH[name])
    assert_parity(lambda: dict(dataset=dataset, batch_size=8, num_workers=workers), [None])
    monkeypatch.setattr(torch, "stack", None)
    monkeypatch.setattr(np, "stack", None)
    assert len(list(stoker.DataLoader(dataset, 8, num_workers=workers))) == 2
    monkeypatch.setattr(Stacker, "_already_stacked", lambda self, batch: None)
    with pytest.raises(TypeError, match="not callable"):
        list(stoker.DataLoader(dataset, 8, num_workers=workers))


@pytest.mark.parametrize("name", REACHABLE)
def test_samples_that_could_still_change_give_torchs_batch(name):
    assert_parity(lambda: dict(dataset=Computed(16, REACHABLE[name]()), batch_size=8), [None])


LAYOUTS = {
    "channels first": lambda: np.random.rand(40_000, 2).T,
    "channels last": lambda: np.random.rand(2, 40_000).T,
    "permuted": lambda: np.random.rand(*SHAPE).transpose(1, 2, 0),
    "strided": lambda: np.random.rand(200, 200, 4)[..., :3],
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_that_are_not_contiguous_give_torchs_batch(layout, workers):
    def sample(index):
        array = LAYOUTS[layout]()
        return array, array.copy("K"), torch.from_numpy(array), torch.from_numpy(array).clone()

    arguments = dict(dataset=Computed(8, sample), batch_size=8, num_workers=workers)
    assert_parity(lambda: arguments, [None])
    (batch,) = stoker.DataLoader(**arguments)
    assert all(is_pooled(leaf) and leaf.is_contiguous() for leaf in batch)


def test_a_transposed_matrix_avoids_the_slow_copies(monkeypatch):
    def sample(index):
        return torch.rand(60_000, 2).T * 2, np.random.rand(2, 60_000).T * 2

    monkeypatch.setattr(np, "stack", None)
    with torch.profiler.profile(record_shapes=True) as profile:
        list(stoker.DataLoader(Computed(8, sample), 8))
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert shapes
    assert [2, 60_000] not in shapes
