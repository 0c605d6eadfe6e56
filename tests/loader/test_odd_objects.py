"""Looking into datasets and samplers, for states and checks, breaks nothing that torch accepts."""

import time

import pytest
import torch
from torch.utils import data

from tests.helpers import Computed, assert_parity

pytestmark = pytest.mark.parity


class Config(dict):
    def __init__(self):
        super().__init__(items=[1])
        self.__dict__ = self


class Proxy:
    __module__ = property(lambda self: "elsewhere")


class Touchy(list):
    def __getattr__(self, name):
        raise KeyError(name)


class Bare(data.DistributedSampler):
    def __init__(self):
        self.rank, self.num_replicas, self.epoch = 0, 2, 0

    def __iter__(self):
        return iter([2, 0])


class Slices(Computed):
    def __getitems__(self, window):
        return list(range(9))[window]


class DrawsToSave(Computed):
    def state_dict(self):
        return {"draw": torch.rand(1)}

    def load_state_dict(self, state):
        raise NotImplementedError


def holding(*things):
    dataset = Computed(4, int)
    dataset.things = things
    return dataset


CASES = {
    "attributes": lambda: {
        "dataset": holding(Config(), Proxy(), Touchy(), torch.eye(2).to_sparse())
    },
    "getattr": lambda: {"dataset": range(4), "batch_sampler": Touchy([[1], [0]])},
    "subclass": lambda: {"dataset": range(4), "sampler": Bare()},
    "slices": lambda: {"dataset": Slices(9, int), "batch_sampler": [slice(3), slice(3, 5)]},
    "iterators": lambda: {
        "dataset": Computed(4, lambda index: time.sleep(0.001) or index),
        "batch_sampler": [iter([0, 1]), iter([2])],
    },
    "sparse index": lambda: {"dataset": Computed(4, str), "sampler": [torch.eye(2).to_sparse()]},
    "drawing state": lambda: {"dataset": DrawsToSave(4, lambda index: torch.rand(1))},
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.fork
def test_the_batches_are_torchs(case, workers):
    assert_parity(lambda: CASES[case]() | {"num_workers": workers}, stops=[None])
