"""A graph is recorded once, and serves only batches that would be evaluated in the same way."""

import collections
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.planning.programs.evaluator import Evaluator
from stoker.planning.programs.plan import BatchPlan
from tests.helpers import assert_parity, with_fork
from tests.planning.programs.notebook import SIZE, assert_compiled, define

pytestmark = pytest.mark.parity

BODY = """
rows = self.scaled(self.x[i : i + self.width]) + self.options.shift
return {name: column[i] for name, column in self.columns.items()}, rows, self.other[i], self.first
"""
MEMBERS = """
factor = 2
def scaled(self, rows, offset=1, *, sign=1): return (rows * self.factor * SCALE + offset) * sign
@property
def first(self): return self.numbers[0]
"""


def program():
    x = torch.arange(3.0 * SIZE)
    columns = {"a": x, "b": np.arange(SIZE)}
    fields = dict(x=x, other=x, width=3, columns=columns, numbers=[0.0, 1.0])
    fields["options"] = types.SimpleNamespace(shift=0.5)
    return define(BODY, MEMBERS, names={"SCALE": 3}, **fields)


@pytest.mark.parametrize("workers", [0, 2])
def test_later_batches_walk_no_syntax(workers, monkeypatch):
    batches = iter(stoker.DataLoader(program(), 5, num_workers=workers))
    next(batches)
    monkeypatch.setattr(Evaluator, "visit", None)
    monkeypatch.setattr("stoker.fetching.fetchers.MapFetcher._locate", None)
    assert len(list(batches)) == 4


@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_a_plan_is_kept_between_epochs_unless_it_holds_much_data(workers, monkeypatch):
    plans, make = [], BatchPlan.__init__
    monkeypatch.setattr(BatchPlan, "__init__", lambda *given: plans.append(make(*given)))
    loader = stoker.DataLoader(program(), 6, num_workers=workers)
    list(loader), list(loader)
    assert len(plans) == 1
    loader.dataset.other = np.zeros(1 << 24)
    large = weakref.ref(loader.dataset.other)
    list(loader)
    loader.dataset.other = None
    assert (len(plans), large()) == (2, None)


def function(dataset):
    return type(dataset).scaled


CHANGES = {
    "attribute": lambda d: setattr(d, "width", 2),
    "equal number": lambda d: setattr(d, "factor", 2.0),
    "class attribute": lambda d: setattr(type(d), "factor", 5),
    "attribute's attribute": lambda d: setattr(d.options, "shift", -1),
    "global": lambda d: function(d).__globals__.update(SCALE=4),
    "deleted global": lambda d: function(d).__globals__.pop("SCALE"),
    "method": lambda d: setattr(type(d), "scaled", lambda self, rows: rows),
    "own method": lambda d: setattr(d, "scaled", lambda rows: rows - 1),
    "code": lambda d: setattr(function(d), "__code__", (lambda s, r, o=0, *, sign=0: r).__code__),
    "default": lambda d: setattr(function(d), "__defaults__", (7,)),
    "keyword's default": lambda d: function(d).__kwdefaults__.update(sign=-1),
    "new property": lambda d: setattr(type(d), "width", property(lambda self: 1)),
    "all attributes": lambda d: setattr(d, "__dict__", vars(d) | {"width": 4}),
    "column added": lambda d: d.columns.update(c=d.x),
    "column that was another": lambda d: d.columns.update(a=d.x + 1),
    "attribute that was another": lambda d: setattr(d, "other", d.x + 1),
    "column's type": lambda d: d.columns.update(b=collections.UserList(range(SIZE))),
    "item": lambda d: d.numbers.reverse(),
    "sign of zero": lambda d: d.numbers.insert(0, -0.0),
}


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_when_torch_would_see_it(change, workers):
    def between(loader, epoch, step):
        if (epoch, step) == (0, 2):
            CHANGES[change](loader.dataset)

    def arguments():
        return dict(dataset=program(), batch_size=4, num_workers=workers)

    assert_parity(arguments, between=between, level="full")


@pytest.mark.parametrize(
    "body",
    [
        "return {k: v for k, v in self.records[i].items()}",
        "return isinstance(self.mixed[i], int), len(self.rows[i])",
        "return self.t[i : i + 1 + i // 12]",
        "x = self.arrays[i]\nreturn x.shape[0], torch.as_tensor(x).float()",
        "a, b = self.rows[i][:2]\nreturn b, a",
    ],
)
def test_batches_that_differ_in_kind_equal_torchs(body):
    kinds = [number // 4 % 3 for number in range(SIZE)]
    fields = dict(
        records=[{"abc"[kind]: kind} for kind in kinds],
        mixed=[(1, 2.0, True)[kind] for kind in kinds],
        rows=[(0, 1, 2, 3)[: 2 + kind] for kind in kinds],
        arrays=[np.ones(1 + kind, ("f4", "i8", "f8")[kind]) for kind in kinds],
        t=torch.arange(2 * SIZE),
    )
    dataset = define(body, **fields)
    batches = [[*range(start, start + 4)] * 2 for start in range(0, SIZE, 4)] * 3
    assert_parity(lambda: dict(dataset=dataset, batch_sampler=batches), level="full")


def own(scale, rows=SIZE):
    body = "return {'x': self.x[i] * self.scale, 'name': f'{self.scale}-{i}'}, i"
    return data.Subset(define(body, x=torch.rand(rows, 2), scale=scale), range(rows))


@pytest.mark.parametrize("workers", [0, 2])
def test_users_classes_are_compiled_inside_torchs_wrappers(workers):
    parts = data.ConcatDataset([own(1), own(2)])
    assert_compiled(parts, workers, shuffle=True)
    assert_compiled(data.StackDataset(one=own(3), other=own(4)), workers, shuffle=True)
    assert_compiled(define("return self.inner[2 * i]", inner=parts), workers, shuffle=True)


@pytest.mark.parametrize(
    ("call", "is_compiled"),
    [
        ("self.passing(i)", True),
        ("self.passing(i, 2, 3, last=4)", True),
        ("self.passing(i, step=2, other=i)", True),
        ("self.passing(i, 2, step=2)", False),
        ("self.passing()", False),
    ],
)
def test_starred_parameters(call, is_compiled):
    members = """
    def passing(self, *given, **named): return self.taking(*given, **named)
    def taking(self, i, step=1, *rest, last=0, **others): return i * step + last, rest, others
    """
    dataset = define(f"return {call}", members)
    level = "full" if is_compiled else "none"
    assert_parity(lambda: dict(dataset=dataset, batch_size=8), level=level, compiled=is_compiled)


def test_a_wrapper_with_helpers_needs_no_worker_process():
    inner = define("return self.row(i)", "def row(self, i): return self.x[i]", x=np.eye(SIZE))
    loader = stoker.DataLoader(define("return self.inner[i], i", inner=inner), 8, num_workers=2)
    assert "fully compiled, in the training process" in str(loader.explain())


@pytest.mark.fork
@pytest.mark.parametrize("scale", ["SETTINGS['scale']", "self.get()", "self.space.scales[0]"])
def test_a_short_last_batch_sees_no_change_that_workers_would_not(scale):
    def batches(loader_class):
        settings = {"scale": 2}
        space = types.SimpleNamespace(scales=[2])
        dataset = define(f"return i * {scale}", names={"SETTINGS": settings}, scale=2, space=space)
        dataset.get = lambda: dataset.scale
        iterator = iter(loader_class(dataset, SIZE // 2 - 1, num_workers=1, prefetch_factor=1))
        settings["scale"] = dataset.scale = space.scales[0] = 100
        return [batch.tolist() for batch in iterator]

    assert batches(stoker.DataLoader) == batches(data.DataLoader)


@pytest.mark.parametrize(
    "rows",
    [torch.ones(SIZE, 4, 5, 1), torch.ones(SIZE, 1, 1, 3), torch.ones(SIZE, 40, 50, 1)],
    ids=lambda rows: str(rows.shape),
)
def test_a_side_of_one_has_torchs_stride(rows):
    dataset = define("return self.rows[i].permute(2, 0, 1), self.rows[i][::2]", rows=rows)
    assert_compiled(dataset)
    ours, theirs = (next(iter(each.DataLoader(dataset, 12))) for each in (stoker, data))
    assert [each.stride() for each in ours] == [each.stride() for each in theirs]


def test_samples_that_torch_takes_for_channels_last_keep_their_strides():
    dataset = data.TensorDataset(torch.ones(9, 2, 1, 1, 3).permute(0, 1, 4, 2, 3))
    (ours,), (theirs,) = (next(iter(each.DataLoader(dataset, 4))) for each in (stoker, data))
    assert ours.stride() == theirs.stride()


def test_a_plan_does_not_keep_a_file_open_between_epochs(tmp_path):
    h5py = pytest.importorskip("h5py")

    def written(shift):
        with h5py.File(tmp_path / "rows.h5", "w") as file:
            file["rows"] = np.arange(96.0).reshape(24, 4) + shift
        return h5py.File(tmp_path / "rows.h5", "r")["rows"]

    loader = stoker.DataLoader(define("return self.rows[i]", rows=written(0)), 24)
    (first,) = loader
    assert loader.stats().compiled_batches == 1
    loader.dataset.rows = None
    loader.dataset.rows = written(1)
    assert torch.equal(*loader, first + 1)
