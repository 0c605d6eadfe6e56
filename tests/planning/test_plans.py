import itertools
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

import stoker
from stoker.fetching.fetchers import MapFetcher
from stoker.planning import planner
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.program import Program
from tests.helpers import assert_parity, assert_same

pytestmark = pytest.mark.parity

SHAPES = st.sampled_from([(), (3,), (2, 3), (0,), (9000,)])
TORCH_DTYPES = [torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.complex64]
NUMPY_DTYPES = [np.float64, np.float16, np.uint8, np.int32, np.bool_]


def values(size, shape, strided):
    made = torch.rand(size * 2, *shape).mul(3).floor()
    return made[::2] if strided else made[:size]


def tensors(dtype, shape, strided):
    return lambda size: values(size, shape, strided).to(dtype)


def arrays(dtype, shape, strided):
    order = "F" if strided else "C"
    return lambda size: values(size, shape, False).numpy().astype(dtype, order=order)


def subset(inner, kind):
    def make(size):
        if kind is range:
            return data.Subset(inner(2 * size), range(2 * size - 1, 0, -2))
        return data.Subset(inner(size + 3), kind(torch.randint(-size, size, (size,)).tolist()))

    return make


def concat(inner):
    return lambda size: data.ConcatDataset([inner(size - size // 2), inner(size // 2 + 1)])


def stack(inner, other, named):
    def make(size):
        left, right = (data.Subset(each(size), range(size)) for each in (inner, other))
        return data.StackDataset(a=left, b=right) if named else data.StackDataset(left, right)

    return make


TENSORS = st.builds(tensors, st.sampled_from(TORCH_DTYPES), SHAPES, st.booleans())
DATASETS = st.recursive(
    TENSORS
    | st.builds(arrays, st.sampled_from(NUMPY_DTYPES), SHAPES, st.booleans())
    | st.builds(lambda a, b: lambda size: data.TensorDataset(a(size), b(size)), TENSORS, TENSORS),
    lambda inner: (
        st.builds(subset, inner, st.sampled_from([list, tuple, range, np.array, torch.tensor]))
        | st.builds(concat, inner)
        | st.builds(stack, inner, inner, st.booleans())
    ),
    max_leaves=3,
)


@settings(max_examples=250)
@given(DATASETS, st.sampled_from([0, 2]))
def test_any_nesting_is_gathered_and_equals_torch(make, workers):
    torch.manual_seed(0)
    dataset = make(24)
    batches = torch.randint(-24, 24, (3, 64)).tolist()
    expected = list(data.DataLoader(dataset, batch_sampler=batches))
    loader = stoker.DataLoader(dataset, batch_sampler=batches, num_workers=workers)
    assert loader.explain().level == "full", loader.explain()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MapFetcher, "fetch", lambda self, indices: pytest.fail("not gathered"))
        # A ConcatDataset leaves a batch with few rows from each part to the plain path.
        patch.setattr("stoker.planning.programs.concatenation._MIN_ROWS_A_PART", 0)
        patch.setattr("stoker.runtime.execution_plan.MIN_BYTES_FOR_THREADS", 1 << 40)
        assert_same(list(loader), expected)


def table():
    return data.TensorDataset(torch.rand(12, 2), torch.arange(12))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make", [table, lambda: np.eye(12), lambda: data.Subset(table() + table(), range(12))]
)
def test_odd_indices_give_torchs_batch_or_error(make, workers):
    odd = [[0, 12], [-13], [], [True, False], [1.0], ["a"], [(1, 0)], [slice(2)], [2**70], [None]]
    odd += [np.array([1, 2]), torch.tensor([3, -1]), torch.tensor([[1], [2]]), (4, 5), range(2)]
    assert_parity(lambda: dict(dataset=make(), batch_sampler=odd, num_workers=workers), [None])


def nested():
    return data.Subset(data.StackDataset(x=table() + table(), y=np.arange(24)), list(range(24)))


def part(dataset):
    return dataset.dataset.datasets["x"].datasets[0]


class Squaring(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(value**2 for value in super().__getitem__(index))


CHANGES = {
    "indices replaced": lambda d: setattr(d, "indices", np.arange(24)[::-1]),
    "indices edited": lambda d: d.indices.reverse(),
    "tensors replaced": lambda d: setattr(part(d), "tensors", table().tensors),
    "part replaced": lambda d: d.dataset.datasets["x"].datasets.__setitem__(0, table()),
    "column added": lambda d: d.dataset.datasets.update(z=np.ones(24)),
    "class replaced": lambda d: setattr(part(d), "__class__", Squaring),
    "getitems added": lambda d: setattr(d, "__getitems__", lambda indices: indices),
    "data rebound": lambda d: setattr(part(d).tensors[0], "data", torch.rand(12, 2)),
    "array reshaped": lambda d: setattr(d.dataset.datasets["y"], "shape", (24, 1)),
}


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_dataset_is_seen_when_torch_would_see_it(change, options):
    def between(loader, epoch, step):
        if (epoch, step) == (0, 0):
            CHANGES[change](loader.dataset)

    def arguments():
        return dict(dataset=nested(), batch_size=4, **options)

    assert_parity(arguments, between=between, level="full")


def test_writes_into_the_data_are_seen_without_workers():
    def between(loader, epoch, step):
        loader.dataset.tensors[0].add_(1)

    assert_parity(lambda: dict(dataset=table(), batch_size=4), between=between, level="full")


def test_a_change_to_collation_is_seen_without_workers(monkeypatch):
    batches = iter(stoker.DataLoader(table(), 4))
    next(batches)
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda b, collate_fn_map: len(b))
    assert next(batches) == [4, 4]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda: {"dataset": Squaring(torch.rand(6))}, "test_plans.py:"),
        (lambda: {"dataset": torch.rand(6, requires_grad=True)}, "needs gradients"),
        (lambda: {"dataset": np.zeros(4, "M8[s]")}, "array of datetime64"),
        (lambda: {"dataset": data.ConcatDataset([torch.rand(3), torch.arange(3)])}, "parts differ"),
        (lambda: {"dataset": data.Subset(table(), [])}, "cannot be read as planned"),
        (lambda: {"dataset": table(), "collate_fn": list}, "no batched version of list"),
        (lambda: {"dataset": table(), "batch_size": None}, "batch_size=None"),
    ],
)
def test_what_cannot_be_planned_runs_as_written_and_says_why(arguments, reason):
    assert_parity(lambda: {"batch_size": 4, **arguments()}, level="none")
    assert reason in str(stoker.DataLoader(**arguments()).explain())


def test_a_patched_method_is_compiled_in_its_place(monkeypatch):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda self, index: index)
    assert_parity(lambda: dict(dataset=table(), batch_size=4), level="full")


def test_optimize_false_gathers_nothing(monkeypatch):
    monkeypatch.setattr(Program, "run", lambda *arguments: pytest.fail("gathered"))
    assert_parity(lambda: dict(dataset=table(), batch_size=4), level="none", optimize=False)


def test_a_wrong_plan_warns_once_and_is_not_used(monkeypatch):
    monkeypatch.setattr(Assembly, "_field", lambda *arguments: torch.zeros(1))
    with pytest.warns(stoker.DataWarning, match="gave other values") as caught:
        assert_parity(lambda: dict(dataset=table(), batch_size=4), level="none")
    assert len(caught) == 1


def test_worker_init_fn_gets_processes_and_the_plan_sees_its_changes(monkeypatch):
    def init(worker):
        data.get_worker_info().dataset.tensors = (torch.full((12,), worker),)

    def arguments():
        return dict(dataset=table(), batch_size=2, num_workers=2, worker_init_fn=init)

    monkeypatch.setattr(MapFetcher, "fetch", None)
    assert_parity(arguments, level="partial")


@pytest.mark.parametrize(("width", "threads"), [(2, False), (100_000, True)])
def test_a_full_plan_needs_no_process(width, threads):
    batches = iter(stoker.DataLoader(torch.rand(64, width), 4, num_workers=2))
    next(batches)
    assert not multiprocessing.active_children()
    assert any(t.name.startswith("stoker-worker") for t in threading.enumerate()) == threads


def test_a_batch_sampler_may_refill_one_list():
    def refilling():
        indices = []
        for start in range(0, 64, 8):
            indices[:] = range(start, start + 8)
            yield indices

    rows = torch.rand(64, 10_000)
    assert_same(
        torch.cat(list(stoker.DataLoader(rows, batch_sampler=refilling(), num_workers=2))), rows
    )


def test_explain_reads_like_a_query_plan_and_draws_nothing():
    loader = stoker.DataLoader(data.Subset(table(), range(10)), 4, shuffle=True)
    state = torch.get_rng_state()
    assert str(loader.explain()) == (
        "Subset, 10 samples, batches of 4: fully compiled, in the training process\n"
        "  TensorDataset.__getitem__   run on a batch at a time\n"
        "  collate                     fused"
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_a_repeated_refusal_is_not_searched_for_again_until_time_has_passed(monkeypatch):
    now, searches = [0.0], []
    search = planner.Planner._search

    def timed_search(*arguments):
        searches.append(now[0])
        now[0] += 0.0005
        return search(*arguments)

    monkeypatch.setattr(planner, "perf_counter", lambda: now[0])
    monkeypatch.setattr(planner.Planner, "_search", timed_search)
    dataset = data.TensorDataset(torch.zeros(4, requires_grad=True))
    loader = stoker.DataLoader(dataset, 2)
    for _ in range(5):
        list(loader)
    assert len(searches) == 2
    dataset.tensors[0].requires_grad = False
    now[0] += 0.06
    list(loader)
    assert loader.stats().compiled_batches == 2


def test_explain_and_the_epoch_after_it_never_repeat_a_refusal(monkeypatch):
    monkeypatch.setattr(planner, "perf_counter", itertools.count(step=0.001).__next__)
    dataset = data.TensorDataset(torch.zeros(4, requires_grad=True))
    loader = stoker.DataLoader(dataset, 2)
    list(loader), list(loader)
    dataset.tensors[0].requires_grad = False
    assert loader.explain().level == "full"
    list(loader)
    assert loader.stats().compiled_batches == 2
