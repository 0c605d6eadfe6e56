"""The loader's surface: torch's arguments, errors and attributes."""

import copy
import inspect
import itertools
import multiprocessing
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, assert_parity, assert_same, seed_everything

pytestmark = pytest.mark.parity

STREAM = Stream(lambda worker: range(5))


def test_takes_torchs_arguments_with_torchs_defaults():
    def listed(loader):
        return [(p.name, p.kind, p.default) for p in inspect.signature(loader).parameters.values()]

    theirs = listed(data.DataLoader)
    assert listed(stoker.DataLoader)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "clone", "num_workers": 1},
        {"dataset": STREAM, "shuffle": True},
        {"dataset": STREAM, "sampler": [0]},
        {"dataset": [], "shuffle": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's __del__
def test_conflicts_give_torchs_error(arguments):
    errors = []
    for library in (data, stoker):
        with pytest.raises((ValueError, AssertionError)) as caught:
            iter(library.DataLoader(**{"dataset": range(4), **arguments}))
        errors.append((caught.type, str(caught.value)))
        del caught
    assert errors[1][0] is errors[0][0]
    assert errors[1][1].startswith(errors[0][1])


def test_optimize_must_be_a_bool():
    with pytest.raises(TypeError, match="optimize='no'"):
        stoker.DataLoader(range(4), optimize="no")


def test_looks_like_torchs_loader():
    dataset = range(10)
    loader = stoker.DataLoader(dataset, 4, shuffle=True)
    assert isinstance(loader, data.DataLoader)
    assert loader.dataset is dataset
    assert len(loader) == len(iter(loader)) == 3
    assert isinstance(loader.sampler, data.RandomSampler)
    assert isinstance(loader.batch_sampler, data.BatchSampler)
    assert stoker.DataLoader[int].__origin__ is stoker.DataLoader


def test_shared_names_are_torchs_own_or_subclasses():
    for name in set(stoker.__all__) & set(dir(data)) - {"default_collate", "default_convert"}:
        ours, theirs = getattr(stoker, name), getattr(data, name)
        if name == "DataLoader" or name.endswith("Sampler") and name != "Sampler":  # noqa: RUF021
            assert theirs in ours.__bases__
        else:
            assert ours is theirs


@pytest.mark.slow
def test_importing_loads_no_optional_package():
    optional = "{'torchvision', 'numba', 'simplejpeg', 'PIL', 'ray', 'rich'}"
    program = f"import stoker, sys; print({optional} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("workers", [0, 2])
def test_keys_of_any_type(workers):
    keys = ["a", (1, 2), None, 2.5, frozenset("b")]
    dataset = {key: place for place, key in enumerate(keys)}
    assert_parity(lambda: dict(dataset=dataset, sampler=keys, batch_size=2, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_endless_sampler(workers):
    def arguments():
        sampler = itertools.cycle(range(5))
        return dict(dataset=torch.arange(5), sampler=sampler, batch_size=3, num_workers=workers)

    assert_parity(arguments, stops=(9, 4))


@pytest.mark.parametrize("workers", [0, 2])
def test_stream_whose_iterator_restarts_itself(workers):
    class Counter(data.IterableDataset):
        def __iter__(self):
            self.left = 7
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    assert_parity(lambda: dict(dataset=Counter(), batch_size=3, num_workers=workers), (9, 9))


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_at_once(workers):
    def pairs(library):
        seed_everything(0)
        dataset = Computed(9, lambda index: torch.rand(()) + index)
        loader = library.DataLoader(dataset, 2, shuffle=True, num_workers=workers)
        return list(zip(loader, loader, strict=True))

    assert_same(pairs(stoker), pairs(data))


def test_attributes_are_read_when_an_iterator_starts():
    def change(loader, epoch, step):
        loader.num_workers, loader.prefetch_factor = 2, 1
        loader.worker_init_fn = torch.manual_seed
        loader.collate_fn = list
        loader.batch_sampler.batch_size = 2 + step

    dataset = Computed(12, lambda index: torch.rand(1))
    assert_parity(lambda: dict(dataset=dataset, batch_size=2, shuffle=True), between=change)


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_running_loader_can_be_pickled(duplicate):
    loader = stoker.DataLoader(range(6), 2, num_workers=1, persistent_workers=True, optimize=False)
    batches = iter(loader)
    first = next(batches)
    twin = duplicate(loader)
    assert twin.optimize is False
    assert_same(list(twin), [first, *batches])
    with pytest.raises(NotImplementedError, match="cannot be pickled"):
        pickle.dumps(batches)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_close_ends_iterators_loudly_and_leaves_the_loader_usable(options):
    with stoker.DataLoader(range(6), 2, **options) as loader:
        batches = iter(loader)
        next(batches)
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)
    assert len(list(loader)) == 3


def test_out_of_order_lets_a_slow_batch_be_overtaken():
    release = multiprocessing.Event()
    dataset = Computed(12, lambda index: index if index or release.wait(60) else -1)
    batches = iter(stoker.DataLoader(dataset, None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(10)]
    release.set()
    assert early == [1, *range(3, 12)]
    assert list(batches) == [0, 2]


def test_a_stream_longer_than_it_said_warns():
    class Sized(Stream):
        def __len__(self):
            return 2

    loader = stoker.DataLoader(Sized(lambda worker: range(3)), None)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        assert list(loader) == [0, 1, 2]


def test_next_shows_in_the_profiler():
    with torch.autograd.profiler.profile() as profile:
        next(iter(stoker.DataLoader(range(4))))
    assert any(e.name.startswith("enumerate(DataLoader)#") for e in profile.function_events)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_sample_is_an_error(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(stoker.DataLoader(Computed(4, lambda index: next(iter(()))), num_workers=workers))


def test_a_default_device_is_honoured():
    dataset = [(index, 0.5, torch.ones(2)) for index in range(40)]
    with torch.device("meta"):
        batch = stoker.default_collate(dataset)
        assert [leaf.device for leaf in batch] == [x.device for x in data.default_collate(dataset)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_that_is_its_own_iterator(drop_last):
    class Counter:
        def __iter__(self):
            self.indices = iter(range(7))
            return self

        def __next__(self):
            return next(self.indices)

    options = dict(dataset=range(7), batch_size=2, drop_last=drop_last)
    assert_parity(lambda: dict(sampler=Counter(), **options), stops=(9, 9))


@pytest.mark.parametrize("options", [{"collate_fn": "stop"}, {"worker_init_fn": "stop"}], ids=str)
def test_stop_iteration_from_other_user_code_is_an_error(options):
    options = dict.fromkeys(options, lambda argument: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(stoker.DataLoader(STREAM, num_workers=1, **options))
