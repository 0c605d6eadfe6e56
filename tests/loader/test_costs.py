"""What a loader costs beyond torch's: calls that grow with the dataset, and memory that is kept."""

import contextlib
import gc
import itertools
import sys
import weakref
from collections import UserDict

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, image, with_fork
from tests.loader.test_held_generators import Jitter
from tests.resuming import Counting, Rewinding, as_stream


def calls_in(function):
    calls = itertools.count()
    sys.setprofile(lambda frame, event, argument: event == "call" and next(calls))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls)


def with_records(count):
    (dataset := Computed(count, Jitter())).records = [UserDict(n=n) for n in range(count)]
    return dataset


def with_parts(count):
    jitter = Jitter()
    return data.ConcatDataset([Computed(2, jitter) for _ in range(count)])


@pytest.mark.filterwarnings("ignore:Each worker draws from its own copy")
@pytest.mark.parametrize("options", [{}, {"seed": 0}, with_fork({"num_workers": 1})], ids=str)
@pytest.mark.parametrize("make", [with_records, with_parts])
def test_an_epoch_makes_no_call_for_each_record_or_part(make, options):
    def calls(count):
        list(loader := stoker.DataLoader(make(count), 4, sampler=range(8), **options))
        return calls_in(lambda: list(loader))

    assert calls(10_000) < calls(100) + 1000


def test_saving_makes_no_call_for_each_record():
    few, many = (stoker.DataLoader(with_records(count)) for count in (100, 10_000))
    assert calls_in(many.state_dict) < calls_in(few.state_dict) + 100


def failing(index):
    return image(index) if index != 3 else 1 / 0


PATHS = {
    "as written": lambda: {"dataset": Computed(8, image)},
    "own state": lambda: {"dataset": Counting()},
    "stream": lambda: {"dataset": Stream(lambda _: map(image, range(8)))},
    "stream with a state": lambda: {"dataset": as_stream(Rewinding, 8, image)},
    "compiled": lambda: {"dataset": data.TensorDataset(torch.ones(8, 4)), "shuffle": True},
    "large rows": lambda: {"dataset": data.TensorDataset(torch.ones(8, 1 << 17))},
    "own sampler": lambda: {"dataset": Computed(8, image), "sampler": Rewinding(lambda: range(8))},
    "drawing sampler": lambda: {
        "dataset": (dataset := Computed(8, image)),
        "sampler": data.RandomSampler(dataset, True, generator=torch.Generator()),
    },
    "concurrent": lambda: {"dataset": Computed(8, image), "concurrency": 2},
    "device": lambda: {"dataset": Computed(8, image), "device": "cpu"},
    "error": lambda: {"dataset": Computed(8, failing)},
    "skipped": lambda: {"dataset": Computed(8, failing), "skip_errors": 1},
    "failing stream": lambda: {"dataset": Stream(lambda _: map(failing, range(8)))},
}
RUNS = {
    "no workers": {},
    "seed": {"seed": 0},
    "workers": {"num_workers": 1},
    "persistent": {"num_workers": 1, "persistent_workers": True, "seed": 0},
    "auto": {"num_workers": "auto"},
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_a_dropped_loader_frees_its_dataset_and_batches_without_the_collector(path, run):
    for taken in (1, None):
        loader = stoker.DataLoader(batch_size=2, **PATHS[path]() | RUNS[run])
        things = [loader, loader.dataset, loader._engine._resources.pool]
        with contextlib.suppress(ZeroDivisionError):
            for batch in itertools.islice(loader, taken):
                things.append(batch[0] if isinstance(batch, list) else batch)
        loader.state_dict()
        references = list(map(weakref.ref, things))
        del loader, things, batch
        assert [type(thing()) for thing in references if thing() is not None] == []
