import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import stoker
from stoker.sampling.cursor import IndexArray, to_user_indices
from stoker.sampling.cursor_factory import torch_cursor
from stoker.sampling.sampler_info import SamplerInfo
from tests.helpers import assert_same, outcome, run_script

pytestmark = pytest.mark.parity


def open_cursor(sampler):
    cursor = torch_cursor(
        SamplerInfo(sampler), None, batched=isinstance(sampler, data.BatchSampler)
    )
    cursor.open()
    return map(lambda _: cursor.pull().indices, itertools.count())


SIZES = st.integers(1, 70) | st.sampled_from([16_384, 40_001])


def pulls(iterate, sampler):
    """Everything pulled, and the shared generator's state after each of the first pulls."""
    iterator = iterate(sampler)
    seen = [torch.get_rng_state()]
    for item in itertools.islice(iterator, 80):
        seen += [to_user_indices(item), torch.get_rng_state(), torch.rand(1)]
    rest = [to_user_indices(item) for item in iterator]
    return seen, repr(rest), torch.get_rng_state()


def assert_same_order(make, batch_size, drop_last):
    """Our sampler alone, and both libraries' under the cursor, against torch's."""

    def run(library, iterate, batched):
        torch.manual_seed(3)
        sampler = make(library)
        if batched:
            sampler = library.BatchSampler(sampler, batch_size, drop_last)
        return outcome(pulls, iterate, sampler)

    for batched in (False, True):
        expected = run(data, iter, batched)
        for library, iterate in ((stoker, iter), (stoker, open_cursor), (data, open_cursor)):
            assert_same(run(library, iterate, batched), expected)


BATCHING = {"batch_size": st.sampled_from([1, 7, 32, 20_000]), "drop_last": st.booleans()}
GENERATORS = st.sampled_from([None, torch.default_generator])


@settings(max_examples=40)
@given(
    size=SIZES,
    replace=st.booleans(),
    count=st.none() | st.integers(1, 150),
    g=GENERATORS,
    **BATCHING,
)
def test_random(size, replace, count, g, batch_size, drop_last):
    assert_same_order(
        lambda lib: lib.RandomSampler(range(size), replace, count, g), batch_size, drop_last
    )


@pytest.mark.parametrize("size", [0, 5, 16_384, 40_001])
def test_sequential_and_subset(size):
    assert_same_order(lambda lib: lib.SequentialSampler(range(size)), 7, False)
    assert_same_order(lambda lib: lib.SubsetRandomSampler(np.arange(size) * 2), 7, True)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    size=st.integers(0, 30) | st.just(40_001),
    ranks=st.integers(1, 7),
    shuffle=st.booleans(),
    even=st.booleans(),
    growth=st.sampled_from([0, 0, 0, -3, 4]),
    **BATCHING,
)
def test_distributed(size, ranks, shuffle, even, growth, batch_size, drop_last):
    def make(library):
        sampler = library.DistributedSampler(range(size), ranks, size % ranks, shuffle, 9, even)
        sampler.set_epoch(size % 3)
        sampler.dataset = range(size + growth)
        return sampler

    assert_same_order(make, batch_size, drop_last)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    size=SIZES,
    share=st.sampled_from([0, 0.1, 1, 1.5]),
    replace=st.booleans(),
    zeros=st.sampled_from([0, 0.5]),
    **BATCHING,
)
def test_weighted(size, share, replace, zeros, batch_size, drop_last):
    def make(library):
        weights = torch.rand(size).sub(zeros).clamp(min=0)
        return library.WeightedRandomSampler(weights, max(int(size * share), 1), replace)

    assert_same_order(make, max(batch_size, 7), drop_last)


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize(
    "weights", [[1, -1, 2], [0, 0, 0], [1, 2, np.nan], [1, np.inf, 1]], ids=str
)
def test_bad_weights_give_torchs_error(weights, replace):
    messages = []
    for library in (data, stoker):
        with pytest.raises(RuntimeError) as caught:
            list(library.WeightedRandomSampler(weights, 2, replace))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("replace", [True, False])
def test_more_weights_than_torch_takes(replace):
    weights = torch.zeros(2**24 + 3, dtype=torch.float64)
    weights[[5, 2**24 + 1]] = torch.tensor([1.0, 3.0], dtype=torch.float64)
    torch.manual_seed(0)
    drawn = list(stoker.WeightedRandomSampler(weights, 4000 if replace else 2, replace))
    assert set(drawn) == {5, 2**24 + 1}
    assert drawn.count(5) / len(drawn) == pytest.approx(0.25 if replace else 0.5, abs=0.03)


def test_only_exact_unpatched_classes_take_the_fast_path(monkeypatch):
    class Backwards(data.SequentialSampler):
        def __iter__(self):
            return reversed(range(4))

    def first(sampler):
        return next(open_cursor(data.BatchSampler(sampler, 2, False)))

    assert type(first(data.SequentialSampler(range(4)))) is IndexArray
    assert type(first(stoker.WeightedRandomSampler([1, 2], 2))) is IndexArray
    assert first(Backwards(range(4))) == [3, 2]
    monkeypatch.setattr(data.SequentialSampler, "__iter__", Backwards.__iter__)
    assert first(data.SequentialSampler(range(4))) == [3, 2]


def test_orders_take_at_most_12_bytes_a_sample(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import torch, stoker
        from torch.utils import data

        def kilobytes(field):
            return next(int(l.split()[1]) for l in open("/proc/self/status") if field in l)

        def peak(sampler):
            with open("/proc/self/clear_refs", "w") as reset:
                reset.write("5")
            before = kilobytes("VmRSS")
            for _ in stoker.DataLoader(rows, 4096, sampler=sampler):
                pass
            return (kilobytes("VmHWM") - before) * 1024 / n

        for n in (50_000, 2_000_000):  # The first round pages the code in.
            rows, weights = torch.zeros(n), torch.rand(n, dtype=torch.float64)
            peaks = [
                peak(data.SequentialSampler(rows)),
                peak(data.RandomSampler(rows, generator=torch.Generator())),
                peak(data.SubsetRandomSampler(range(n))),
                peak(data.DistributedSampler(rows, 1, 0)),
                peak(data.WeightedRandomSampler(weights, n)),
                peak(data.WeightedRandomSampler(weights, n, False)),
            ]
        print(*peaks)
        """,
        MALLOC_MMAP_THRESHOLD_="65536",  # So that what one sampler frees cannot hide the next's.
    )
    peaks = [float(figure) for figure in printed.split()]
    assert 7 < max(peaks) <= 12, peaks
