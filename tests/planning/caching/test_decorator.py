import asyncio
import math
import multiprocessing
import random
import shutil
import subprocess
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.planning.caching.recorder import Saving
from tests.helpers import Computed, Stream, assert_parity, assert_same, with_fork


@pytest.fixture(autouse=True)
def nothing_else_pays(monkeypatch):
    """Keeps a slow moment from storing an undeclared result, which would count as a hit."""
    monkeypatch.setattr(Saving, "is_better", lambda self, other: False)


class Spectra(data.Dataset):
    def __init__(self, length=8, context=multiprocessing):
        self.length = length
        self.calls = context.Value("i", 0)
        self.epoch = 0

    def __len__(self):
        return 12

    @stoker.cached
    def spectrum(self, index):
        with self.calls.get_lock():
            self.calls.value += 1
        return np.abs(np.fft.rfft(np.random.default_rng(index).random(self.length)))

    def __getitem__(self, index):
        spectrum = self.spectrum(index)
        spectrum *= self.epoch + 2
        return spectrum


def epochs(dataset, count=2, kind=stoker.DataLoader, **options):
    loader = kind(dataset, **{"batch_size": 4} | options)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimize": False},
        {"concurrency": 3},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
def test_each_result_is_made_once_and_may_be_changed(options):
    dataset = Spectra(context=multiprocessing.get_context(options.get("multiprocessing_context")))
    ours = epochs(dataset, 3, cache="1MB", **options)
    assert dataset.calls.value == 12
    assert_same(ours, epochs(dataset, 3, data.DataLoader))


@pytest.mark.fork
def test_a_submodule_that_each_worker_imports_anew():
    library = types.ModuleType("json.lazy")
    library.__getattr__ = lambda name: vars(library).setdefault(name, math)
    root = stoker.cached(lambda index: library.part.sqrt(index))
    loader = stoker.DataLoader(Computed(8, root), 2, num_workers=2, cache="1MB")
    for hits in (0, 8):
        assert torch.cat(list(loader)).tolist() == [*map(math.sqrt, range(8))]
        assert loader.stats().cache_hits == hits


def test_without_a_cache_it_only_calls():
    epochs(dataset := Spectra())
    dataset[0]
    assert dataset.calls.value == 25
    assert Spectra.spectrum.__name__ == "spectrum"


@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_only_an_attribute_that_it_reads_makes_it_run_again(workers):
    loader = stoker.DataLoader(dataset := Spectra(), 4, num_workers=workers, cache="1MB")
    for name, calls in (("epoch", 12), ("epoch", 12), ("length", 24), ("epoch", 24)):
        setattr(dataset, name, getattr(dataset, name) + 2)
        batches = list(loader)
        assert dataset.calls.value == calls
        assert_same(batches, list(data.DataLoader(dataset, 4)))
        dataset.calls.value = calls
    assert "the results of Spectra.spectrum" in str(loader.explain())


def connection(answer):
    """It cannot be pickled, so nothing tells two apart."""
    while True:
        yield answer


class Remote(data.Dataset):
    def __init__(self, answer):
        self.connection = connection(answer)

    def __len__(self):
        return 4

    @stoker.cached
    def __getitem__(self, index):
        return next(self.connection)


def test_objects_that_differ_only_in_a_connection_are_told_apart():
    loader = stoker.DataLoader(dataset := Remote(1) + Remote(2), 8, cache="1MB")
    for answer, hits in ((2, 0), (2, 8), (3, 0)):
        if answer == 3:
            dataset.datasets[1].connection = connection(3)
        assert next(iter(loader)).tolist() == [1] * 4 + [answer] * 4
        assert loader.stats().cache_hits == hits


def test_closures_arguments_and_nested_calls():
    calls = []

    def scaling(factor):
        @stoker.cached
        def scaled(value, *, more=0):
            calls.append(value)
            return repr(value) * factor + str(more)

        return scaled

    once, twice = scaling(1), scaling(2)
    outer = stoker.cached(lambda index: once(index // 2, more=1))
    values = [1, 1.0, True, "1", (1,), [1], np.ones(1), torch.ones(1), {"a": 1}, None]
    dataset = Computed(10, lambda i: (once(values[i]), twice(values[i]), outer(i)))
    ours = epochs(dataset, cache="1MB")
    assert len(calls) == 25
    assert_same(ours, epochs(dataset, 2, data.DataLoader))


@pytest.mark.parametrize("has_source", [True, False])
def test_a_changed_file_is_noticed(tmp_path, has_source):
    def read(path):
        with open(path) as file:
            return file.read()

    read = stoker.cached(read if has_source else eval("lambda path: read(path)", {"read": read}))
    (path := tmp_path / "text").write_text("old")
    loader = stoker.DataLoader(Computed(2, lambda _: read(str(path))), 2, cache="1MB")
    assert [*next(iter(loader)), loader.stats().cache_hits] == ["old", "old", 1]
    path.write_text("new")
    assert list(next(iter(loader))) == ["new", "new"]


def test_in_a_stream_a_coroutine_and_a_collate_fn():
    calls = []
    square = stoker.cached(lambda n: calls.append(n) or n**2)

    class Awaited(Computed):
        async def __getitem__(self, index):
            await asyncio.sleep(0)
            return square(index)

    for dataset, options in [
        (Stream(lambda worker: map(square, range(4))), {}),
        (Awaited(4, None), {"concurrency": 2}),
        (range(4), {"collate_fn": lambda samples: torch.tensor([*map(square, samples)])}),
    ]:
        calls.clear()
        assert epochs(dataset, cache="1MB", **options)[1][0].tolist() == [0, 1, 4, 9]
        assert len(calls) == 4


HELD = random.Random(0)


def hidden_draw():
    yield torch.zeros(1).normal_()


@pytest.mark.parametrize(
    "draw",
    [
        lambda i: random.random(),
        lambda i: np.random.rand(),
        lambda i: torch.rand(1),
        lambda i: next(hidden_draw()),
        lambda i: np.random.default_rng().random(),
        lambda i: (np.random.seed(i), np.random.rand()),
        lambda i: HELD.random(),
    ],
)
def test_a_draw_is_an_error_that_names_the_function(draw):
    dataset = Computed(4, stoker.cached(draw))
    dataset.generator = HELD
    with pytest.raises(RuntimeError, match=r"<lambda> is @stoker\.cached, but it draws"):
        epochs(dataset, cache="1MB")


def test_other_misuse_is_named():
    with pytest.raises(TypeError, match=r"is @stoker\.cached, but its result cannot be pickled"):
        epochs(Computed(4, stoker.cached(lambda i: threading.Lock())), cache="1MB")
    with pytest.raises(TypeError, match="should come below @staticmethod"):
        stoker.cached(staticmethod(abs))
    for wrong in (hidden_draw, asyncio.sleep, Spectra, "8GB"):
        with pytest.raises(TypeError, match="is for a function that returns a value"):
            stoker.cached(wrong)


def test_a_changed_slice_and_a_changed_argument():
    rows = [[1, 2, 3]]
    total = stoker.cached(lambda values: sum(values))

    @stoker.cached
    def padded(index):
        row = rows[0][:2]
        row[0] = index
        row.append(0)
        return row

    def sample(index):
        values = [1] * 50_000
        return padded(index), total(values), values.append(index) or total(values)

    assert_parity(lambda: dict(dataset=Computed(4, sample), batch_size=2), cache="1MB")


def test_a_path_in_a_command_line(tmp_path):
    (path := tmp_path / "text").write_text("old")
    command = [shutil.which("cat") or pytest.skip("needs cat"), str(path)]
    dataset = Computed(1, stoker.cached(lambda index: subprocess.check_output(command)))
    loader = stoker.DataLoader(dataset, None, cache="1MB")
    assert list(loader) == [b"old"]
    path.write_text("new")
    assert list(loader) == [b"new"]


def test_an_error_is_not_stored():
    dataset = Computed(6, stoker.cached(lambda i: 1 // (i % 3)))
    assert_parity(lambda: dict(dataset=dataset), cache="1MB")
