"""Errors lead to their sample and field, and failing samples can be skipped."""

import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.planning.programs.program import Program
from stoker.runtime import worker_pool
from tests.helpers import Computed, Stream, despite_timeouts, outcome
from tests.resuming import WithIterator, as_stream

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def failing(*bad, size=12):
    return Computed(size, lambda index: {}[index] if index in bad else index)


class Batched(Computed):
    def __getitems__(self, indices):
        return [self.sample(index) for index in indices]


@WORKERS
@pytest.mark.parametrize(
    ("dataset", "batch_size", "note"),
    [
        (failing(7), 4, "Raised by sample 7 of Computed."),
        (failing(7), None, "Raised by sample 7 of Computed."),
        (
            data.Subset(data.ConcatDataset([range(5), failing(7)]), [0, 1, 12]),
            4,
            "Raised by sample 2 of Subset, which is sample 7 of Computed.",
        ),
        (data.StackDataset(range(12), failing(7)), 4, "Raised by sample 7 of StackDataset."),
        (Batched(12, failing(7).sample), 4, "Raised by __getitems__, for the indices 4, 5, 6, 7."),
        (
            Stream(lambda worker: map(failing(7).sample, range(0 if worker else 9))),
            4,
            "Raised by sample 7 of this pass over Stream.",
        ),
    ],
)
def test_an_error_names_its_sample(dataset, batch_size, note, workers):
    with pytest.raises(KeyError) as raised:
        list(stoker.DataLoader(dataset, batch_size, num_workers=workers))
    assert raised.value.args == (7,)
    assert "\n".join(raised.value.__notes__).count(note) == 1


def itself():
    sample = {"a": [1]}
    sample["a"].append(sample)
    return sample


@WORKERS
@pytest.mark.parametrize(
    ("usual", "odd", "text"),
    [
        (
            {"a": 1, "b": [np.zeros(5)]},
            {"a": 1, "b": [np.zeros(3)]},
            r"stack field \['b'\]\[0\]: sample 6 has shape \(3,\), sample 4 has shape \(5,\)",
        ),
        (
            (torch.ones(2), 1),
            (torch.ones(2), None),
            r"field \[1\]: sample 6 is None, sample 4 is of",
        ),
        (torch.ones(2), None, "collate the samples: sample 6 is None"),
        ({"a": 1}, {"b": 1}, r"sample 6 has the keys \['b'\], sample 4 has the keys \['a'\]"),
        ({"a": [1, 2]}, {"a": [1]}, r"field \['a'\]: sample 6 has length 1.*\n.*PadCollate"),
        ({"a": 1.5}, {"a": "x"}, r"field \['a'\]: sample 6 is of type str"),
        ({"a": None}, {"a": None}, r"field \['a'\]: sample 4 is None"),
        (itself(), itself(), r"field \['a'\]\[1\]: sample 4 contains itself"),
    ],
)
def test_a_collation_error_names_the_field_and_the_samples(usual, odd, text, workers):
    dataset = Computed(8, lambda index: odd if index == 6 else usual)
    options = {"batch_sampler": [[4, 5, 6, 7]], "num_workers": workers}
    with pytest.raises(outcome(list, data.DataLoader(dataset, **options)), match=text):
        list(stoker.DataLoader(dataset, **options))


def test_a_collate_fn_of_ones_own_is_blamed_with_its_samples():
    with pytest.raises(ZeroDivisionError, match="while collating the samples 0, 1"):
        list(stoker.DataLoader(range(4), 2, collate_fn=lambda samples: 1 / 0))


def test_a_batch_that_cannot_be_sent_names_the_field():
    dataset = Computed(2, lambda index: {"x": index, "handles": [index and threading.Lock()]})
    with pytest.raises(TypeError, match=r"field \[1\]\['handles'\]\[0\] is a lock"):
        list(stoker.DataLoader(dataset, 2, num_workers=1, collate_fn=list))


def stuck_until(release, **options):
    """An iterator whose two workers are both stuck."""

    def wait_for_the_disk(index):
        if index in (1, 2):
            stuck.release()
            release.wait()
        return index

    stuck = multiprocessing.Semaphore(0)
    batches = iter(stoker.DataLoader(Computed(6, wait_for_the_disk), 2, num_workers=2, **options))
    assert all(stuck.acquire(timeout=60) for _ in range(2))
    return batches


STUCK = "(?s)Worker 0 .* on sample 1 of.*in wait_for_the_disk.*Worker 1 .* on sample 2 of"


def test_a_timeout_shows_each_workers_sample_and_stack():
    release = multiprocessing.Event()
    batches = stuck_until(release, timeout=1)
    with pytest.raises(RuntimeError, match=STUCK) as raised:
        next(batches)
    assert "pytest" not in str(raised.value).replace(__file__, "")
    release.set()
    assert len(despite_timeouts(batches)) == 3


def test_a_timeout_shows_the_stack_of_a_plans_thread(monkeypatch):
    release = threading.Event()
    loader = stoker.DataLoader(torch.zeros(4, 1 << 18), 2, num_workers=1, timeout=1)
    assert "on 1 thread" in str(loader.explain())
    run = Program.run
    monkeypatch.setattr(
        Program, "run", lambda *given: release.wait() / 0 if given[0]._frozen else run(*given)
    )
    batches = iter(loader)
    with pytest.raises(RuntimeError, match=r"(?s)batch of the samples 0, 1.*in fetch"):
        next(batches)
    release.set()
    assert len(despite_timeouts(batches)) == 2


def test_a_stall_is_reported_once_and_waited_out(monkeypatch):
    def warn(warner, kind, message, original=stoker.diagnostics.data_warnings.WarnOnce.warn):
        original(warner, kind, message)
        threading.Timer(1.1, release.set).start()

    release = multiprocessing.Event()
    monkeypatch.setattr(worker_pool, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(stoker.diagnostics.data_warnings.WarnOnce, "warn", warn)
    with pytest.warns(stoker.DataWarning, match=STUCK) as given:
        assert len(list(stuck_until(release))) == 3
    assert len(given) == 1


@WORKERS
@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: Computed(12, lambda index: None if index == 9 else dataset[index]),
        lambda dataset: data.Subset(Batched(12, dataset.sample), range(12)),
        lambda dataset: data.StackDataset(Batched(12, failing(6).sample), dataset),
    ],
)
def test_failing_samples_are_left_out_up_to_the_limit(wrap, workers):
    def indices(batch):
        return (batch[1] if isinstance(batch, list) else batch).tolist()

    loader = stoker.DataLoader(wrap(failing(1, 6, 9)), 4, num_workers=workers, skip_errors=3)
    for _ in range(2):
        assert list(map(indices, loader)) == [[0, 2, 3], [4, 5, 7], [8, 10, 11]]
        stats = loader.stats()
        assert (stats.skipped, stats.samples, stats.skip_reasons[0]) == (
            [1, 6, 9],
            9,
            "KeyError: 1",
        )
    loader.skip_errors = 2
    batches = iter(loader)
    next(batches), next(batches)
    with pytest.raises(
        (KeyError, TypeError), match=r"(?s)sample 9.*used up in this epoch, by: 1, 6"
    ):
        next(batches)


@WORKERS
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_batch_with_nothing_left_is_left_out(batch_size, workers):
    loader = stoker.DataLoader(
        failing(2, 3, size=6), batch_size, num_workers=workers, skip_errors=2
    )
    assert np.ravel(list(loader)).tolist() == [0, 1, 4, 5]


def test_ranks_are_warned_when_one_loses_a_batch():
    sampler = data.DistributedSampler(range(12), 2, 0, shuffle=False)
    with pytest.warns(stoker.DataWarning, match="one batch fewer"):
        list(stoker.DataLoader(failing(0, 2), 2, sampler=sampler, skip_errors=2))


def test_the_limit_holds_across_a_resume():
    next(iter(first := stoker.DataLoader(failing(1, 9), 4, skip_errors=1)))
    (loader := stoker.DataLoader(failing(1, 9), 4, skip_errors=1)).load_state_dict(
        first.state_dict()
    )
    with pytest.raises(KeyError, match="used up"):
        list(loader)


def test_a_stream_skips_only_if_it_can_go_on():
    loader = stoker.DataLoader(as_stream(WithIterator, 6, failing(4).sample), 3, skip_errors=1)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 5]]
    assert (loader.stats().skipped, loader.stats().samples) == ([4], 5)
    generator = Stream(lambda worker: (failing(4)[index] for index in range(6)))
    for stream in (generator, Stream(lambda worker: map(int, generator))):
        for batch_size in (3, 5):
            with pytest.raises(KeyError, match="a generator cannot go on"):
                list(stoker.DataLoader(stream, batch_size, skip_errors=1))
