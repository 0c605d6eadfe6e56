"""Wherever Ctrl-C falls in `iter()` or `next()`, no batch is lost and nothing is left running."""

import itertools
import multiprocessing.util
import os
import signal
import sys
import threading

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, assert_same, seed_everything
from tests.resuming import Counting, Noisy, Rewinding, as_stream, noisy_sample, stored

pytestmark = pytest.mark.filterwarnings("ignore:An interrupt fell", "ignore:.*is replayed to its")


def is_finaliser(code):
    """Python drops an exception that one of these raises."""
    return (
        code.co_name in ("__del__", "_remove", "remove", "<genexpr>", "gc_callback")
        or code is multiprocessing.util.Finalize.__call__.__code__
        or "weakref" in code.co_filename
    )


class Interrupter:
    """Sends Ctrl-C at a point where Python could: as a function begins or C returns.

    Without a target it lists the points, each once.
    """

    def __init__(self, target=None, events=("call",)):
        self.target, self.events = target, events
        self.points, self.has_raised = {}, False
        self.pid = os.getpid()

    def __call__(self, function, *arguments):
        """The function's result, or `KeyboardInterrupt`."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sys.setprofile(self._watch)
            return function(*arguments)
        except KeyboardInterrupt:
            return KeyboardInterrupt
        finally:
            sys.setprofile(None)

    def _watch(self, frame, event, argument):
        if event not in self.events or frame.f_code.co_filename == __file__:
            return
        if os.getpid() != self.pid:
            sys.setprofile(None)
            return
        caller = frame
        while caller is not None:
            if is_finaliser(caller.f_code):
                return
            caller = caller.f_back
        point = frame.f_code, frame.f_lasti if event != "call" else None
        self.points[point] = None
        if point == self.target and not self.has_raised:
            self.has_raised = True
            signal.raise_signal(signal.SIGINT)  # Its handler runs at once, unless Stoker defers it.


def rows(width=1):
    return data.TensorDataset(torch.arange(10.0)[:, None].repeat(1, width))


def drawing_sampler():
    return data.RandomSampler(range(10), True, 40, torch.Generator().manual_seed(1))


WITHOUT_WORKERS = {
    "as written": lambda: {"dataset": Noisy(10, held=False), "shuffle": True},
    "seeded": lambda: {"dataset": Noisy(10, held=True), "shuffle": True, "seed": 0},
    "compiled": lambda: {"dataset": rows(), "shuffle": True, "generator": torch.Generator()},
    "deferred": lambda: {"dataset": rows(), "shuffle": True, "num_workers": 1},
    "drawing sampler": lambda: {"dataset": rows(), "sampler": drawing_sampler(), "batch_size": 12},
    "seeded weights": lambda: {
        "dataset": rows(),
        "sampler": data.WeightedRandomSampler(range(1, 11), 10),
        "seed": 0,
    },
    "own sampler": lambda: {"dataset": rows(), "sampler": stoker.SubsetRandomSampler(range(10))},
    "stream": lambda: {"dataset": Stream(lambda _: map(noisy_sample, range(10)))},
    "stream with a state": lambda: {"dataset": as_stream(Rewinding, 10)},
    "skipping": lambda: {"dataset": Computed(10, lambda i: 1 // (i % 4)), "skip_errors": 3},
}
WITH_WORKERS = {
    "threads": lambda: {"dataset": rows(1 << 16), "shuffle": True, "num_workers": 2},
    "processes": lambda: {"dataset": Counting(10), "shuffle": True, "num_workers": 1},
    "stream in a process": lambda: {"dataset": as_stream(Rewinding, 10), "num_workers": 1},
}
LOADERS = WITHOUT_WORKERS | WITH_WORKERS


def make(name, **options):
    seed_everything(0)
    return stoker.DataLoader(**{"batch_size": 3} | LOADERS[name]() | options)


def until_interrupted(batches, interrupter):
    """The batches before the interrupt, or all."""
    seen = []
    while (batch := interrupter(next, batches, None)) is not None:
        if batch is KeyboardInterrupt:
            break
        seen.append(batch)
    return seen


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_after_an_interrupt_anywhere_in_next_both_the_iterator_and_a_state_go_on(name):
    events = ("call", "c_return") if name in WITHOUT_WORKERS else ("call",)
    list(make(name))  # What is done only once in a process is left out.
    expected = until_interrupted(iter(make(name)), survey := Interrupter(events=events))
    points = list(survey.points)
    if "process" in name:  # Forks are slow.
        points = [point for point in points if "stoker" in point[0].co_filename]
    raised = 0
    for point in points:
        with make(name) as loader:
            batches = iter(loader)
            seen = until_interrupted(batches, interrupter := Interrupter(point, events))
            state = stored(loader.state_dict())
            assert_same(seen + list(batches), expected, f"going on after {point}")
        with make(name) as resumed:
            resumed.load_state_dict(state)
            assert_same(seen + list(resumed), expected, f"resuming after {point}")
        raised += interrupter.has_raised
    assert raised > 0.8 * len(points) > 15


@pytest.mark.parametrize(
    ("name", "persistent"),
    [("seeded", False), *itertools.product(["deferred", "threads", "processes"], [False, True])],
)
@pytest.mark.slow
def test_after_an_interrupt_anywhere_in_iter_the_same_epoch_begins(name, persistent):
    def after_one_epoch():
        options = {"seed": 0, "dataset": Noisy(10)} if name == "processes" else {"seed": 0}
        if persistent:
            options |= {"num_workers": 1, "persistent_workers": True}
        list(loader := make(name, **options))
        return loader

    with after_one_epoch() as loader:
        expected = list((survey := Interrupter())(iter, loader))
    # Forks are slow, and tests/execution goes through all that starts a process.
    home = os.path.dirname(stoker.__file__)
    if name == "processes":
        home = tuple(os.path.join(home, each) for each in ("loader", "runtime", "checkpoint"))
    points = [point for point in survey.points if point[0].co_filename.startswith(home)]
    assert len(points) > 15
    threads = threading.active_count()
    for point in points:
        with after_one_epoch() as loader:
            if Interrupter(point)(iter, loader) is KeyboardInterrupt:
                assert_same(list(loader), expected, f"after {point}")
    assert threading.active_count() <= threads


@pytest.mark.slow
def test_persistent_workers_give_a_whole_epoch_after_an_interrupt_anywhere_in_next():
    with stoker.DataLoader(
        range(12), 2, num_workers=2, persistent_workers=True, timeout=20
    ) as loader:
        until_interrupted(iter(loader), survey := Interrupter())
        for point in survey.points:
            until_interrupted(iter(loader), Interrupter(point))
            assert torch.cat(list(loader)).tolist() == list(range(12)), point


def interrupting(index, sample=lambda index: index):
    """A sample function that is interrupted once, at `index`."""
    left = [index]

    def interrupted(other):
        if other in left:
            left.clear()
            raise KeyboardInterrupt
        return sample(other)

    return interrupted


def test_an_own_state_that_cannot_be_put_back_is_warned_of():
    class Interrupted(Counting):
        check = staticmethod(interrupting(3))

        def __getitem__(self, index):
            return super().__getitem__(self.check(index))

    batches = iter(loader := stoker.DataLoader(Interrupted(), 2))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.warns(stoker.DataWarning, match="while a batch was being made.*own state"):
        loader.state_dict()
    with pytest.warns(stoker.DataWarning, match="made again, but the dataset's own state"):
        assert next(batches)[0].tolist() == [2, 3]


def test_a_sampler_with_a_state_that_is_interrupted_is_an_error():
    sampler = Rewinding(lambda: range(8))
    sampler.make = interrupting(4)
    batches = iter(loader := stoker.DataLoader(range(8), 2, sampler=sampler))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    for call in (loader.state_dict, batches.__next__):
        with pytest.raises(stoker.StateError, match="sampler was interrupted"):
            call()


def test_a_sampler_that_is_interrupted_before_its_first_batch_is_warned_of():
    batches = iter(stoker.DataLoader(range(4), 2, sampler=Computed(4, interrupting(0))))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.warns(stoker.DataWarning, match="counts its own passes"):
        assert next(batches).tolist() == [0, 1]


def test_workers_are_not_started_again_on_a_changed_dataset():
    batches = iter(stoker.DataLoader(dataset := Computed(8, noisy_sample), num_workers=1))
    dataset.size = 9
    commit = (type(batches.progress).prepare.__code__, None)
    assert Interrupter(commit)(next, batches) is KeyboardInterrupt
    with pytest.raises(RuntimeError, match=r"ended by an interrupt.*Computed\.size has changed"):
        next(batches)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", ["map-style", "stream", "stream with a state"])
def test_a_signal_handler_can_save_inside_a_batch(kind, seed):
    signalled = []

    def sample(index):
        if index in signalled:
            signal.raise_signal(signal.SIGUSR1)
        return noisy_sample(index)

    def make():
        seed_everything(0)
        dataset = {
            "map-style": Computed(12, sample),
            "stream": Stream(lambda _: map(sample, range(12))),
            "stream with a state": as_stream(Rewinding, 12, sample),
        }[kind]
        return stoker.DataLoader(dataset, 3, seed=seed)

    expected, states, seen = list(make()), [], []
    signalled[:], loader = range(12), make()
    handler = signal.signal(
        signal.SIGUSR1, lambda *_: states.append((len(seen), loader.state_dict()))
    )
    try:
        seen += itertools.chain(loader)
    finally:
        signal.signal(signal.SIGUSR1, handler)
        signalled.clear()
    assert_same(seen, expected)
    assert len(states) == 12
    for done, state in states:
        (resumed := make()).load_state_dict(stored(state))
        assert_same(list(resumed), expected[done:])


def test_saving_while_iter_runs_is_refused():
    class Saving:
        def __iter__(self):
            loader.state_dict()

    loader = stoker.DataLoader(range(4), None, sampler=Saving())
    with pytest.raises(stoker.StateError, match=r"while iter\(\) was beginning.*set a flag"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset", [range(3000), torch.arange(3000)], ids=["as written", "compiled"]
)
def test_threads_that_share_an_iterator_get_each_batch_once(dataset, workers):
    batches, seen = iter(loader := stoker.DataLoader(dataset, 2, num_workers=workers)), []
    threads = [threading.Thread(target=seen.extend, args=(batches,)) for _ in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(torch.cat(seen).tolist()) == list(range(3000))
    assert loader.stats().batches == 1500
