import collections.abc
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

import stoker
from stoker import _torch
from stoker.fetching.collation import Collator
from stoker.transport.pool import Pool
from tests.helpers import assert_parity, assert_same, is_pooled, outcome

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::UserWarning")]

Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


def read_only(array):
    array.flags.writeable = False
    return array


LEAVES = {
    "int": lambda n: n - 3,
    "huge int": lambda n: 2**63 + n,
    "bool": lambda n: n % 2 == 0,
    "float": lambda n: n / 3,
    "int then float": lambda n: n / 2 if n else 1,
    "float then int": lambda n: n or 0.5,
    "bool then int": lambda n: n or True,
    "str": str,
    "bytes": bytes,
    "none": lambda n: None,
    "range": lambda n: range(n, n + 2),
    "numpy float": np.float32,
    "numpy int": np.uint8,
    "numpy str": np.str_,
    "array": lambda n: np.full((2, 3), n, np.int16),
    "array complex": lambda n: np.full(3, n + 1j, np.complex64),
    "array 0d": np.array,
    "array empty": lambda n: np.zeros((0, 2)),
    "array large": lambda n: np.random.rand(100, 50),
    "array transposed": lambda n: np.random.rand(100, 50).T,
    "array channels last": lambda n: np.random.rand(2, 20, 20, 3).transpose(0, 3, 1, 2),
    "array reversed": lambda n: np.arange(4)[::-1],
    "array swapped": lambda n: np.arange(4, dtype=">i4"),
    "array read-only": lambda n: read_only(np.arange(3)),
    "array of text": lambda n: np.array(["a"]),
    "array of objects": lambda n: np.array([None]),
    "array uint64": lambda n: np.arange(2, dtype=np.uint64),
    "array ragged": lambda n: np.zeros(n + 1),
    "array dtypes": lambda n: np.ones(5000, np.float64 if n else np.float32),
    "array then tensor": lambda n: torch.ones(2) if n else np.ones(2),
    "tensor": lambda n: torch.rand(2),
    "tensor 0d": torch.tensor,
    "tensor large": lambda n: torch.rand(100, 100),
    "tensor bfloat16": lambda n: torch.rand(200, 100).bfloat16(),
    "tensor conjugate": lambda n: torch.rand(5000, dtype=torch.complex64).conj(),
    "tensor channels last": lambda n: torch.rand(2, 40, 40, 3).permute(0, 3, 1, 2),
    "tensor ragged": lambda n: torch.zeros(9000 + n),
    "tensor widening": lambda n: torch.ones(9000, dtype=torch.float64 if n else torch.float32),
    "tensor int then float": lambda n: torch.ones(9000, dtype=torch.float if n else torch.int),
    "tensor later gradient": lambda n: torch.ones(9000, requires_grad=n > 0),
    "tensor subclass": lambda n: torch.rand(9000).as_subclass(Tagged),
    "tensor then none": lambda n: None if n else torch.ones(9000),
    "tensor sparse": lambda n: torch.eye(2).to_sparse(),
}
CONTAINERS = [
    tuple,
    list,
    collections.deque,
    lambda pair: Point(*pair),
    lambda pair: dict(zip("ab", pair, strict=True)),
    lambda pair: collections.OrderedDict(zip("ba", pair, strict=True)),
    lambda pair: collections.UserDict(enumerate(pair)),
    lambda pair: types.MappingProxyType(dict(enumerate(pair))),
]


def nest(container, left, right):
    return lambda n: container([left(n), right(n)])


SAMPLES = st.recursive(
    st.sampled_from(list(LEAVES.values())),
    lambda inner: st.builds(nest, st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(SAMPLES, st.sampled_from([1, 3, 20]))
def test_any_nesting_collates_and_converts_as_in_torch(sample, size):
    batch = [sample(n) for n in range(size)]
    expected = outcome(data.default_collate, batch)
    assert_same(outcome(stoker.default_collate, batch), expected)
    assert_same(outcome(Collator(Pool()), batch), expected)
    assert_same(outcome(stoker.default_convert, batch[0]), outcome(data.default_convert, batch[0]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)])
@pytest.mark.fork
def test_every_leaf_in_a_loader(workers, collate_fn):
    """torch's collation promotes dtypes and keeps layouts without workers, and not with them."""
    samples = [leaf(n) for leaf in LEAVES.values() for n in range(20)]

    def strides(library):
        batches = iter(library.DataLoader(samples, 20, num_workers=workers, collate_fn=collate_fn))
        results = [outcome(next, batches) for _ in LEAVES]
        return {
            name: (batch, batch.stride() if torch.is_tensor(batch) and batch.numel() else None)
            for name, batch in zip(LEAVES, results, strict=True)
        }

    assert_same(strides(stoker), strides(data))


@pytest.mark.parametrize("leaf", ["array large", "tensor large", "tensor bfloat16"])
def test_large_leaves_are_written_into_the_pool(leaf):
    assert is_pooled(Collator(Pool())([LEAVES[leaf](n) for n in range(40)]))


@pytest.mark.parametrize("leaf", ["int", "float", "array"])
def test_usual_small_leaves_do_not_need_torchs_entries(leaf, monkeypatch):
    batch, collate = [LEAVES[leaf](n) for n in range(20)], Collator(None)
    expected = data.default_collate(batch)
    for name in ("collate_ints", "collate_floats", "collate_arrays"):
        monkeypatch.setattr(_torch, name, None)
    assert_same(collate(batch), expected)


def test_plain_tuples_and_dicts_do_not_need_torchs_walk(monkeypatch):
    batch = [({"x": np.full(2, n), "y": (n, "a")}, torch.rand(2)) for n in range(3)]
    expected = data.default_collate(batch)
    monkeypatch.setattr(_torch, "collate", None)
    assert_same(Collator(None)(batch), expected)


@pytest.mark.parametrize(
    "batch",
    [
        [(1, 2), (3,)],
        [(1, 2), [3, 4]],
        [{"a": 1}, {"b": 2}],
        [{"a": 1}, {"a": 2, "b": 3}],
        [(), ()],
    ],
    ids=str,
)
def test_containers_that_differ_collate_as_in_torch(batch):
    assert_same(outcome(Collator(None), batch), outcome(data.default_collate, batch))


def test_an_entry_for_a_base_class_of_tuple_is_honoured(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, collections.abc.Sized, lambda batch, **_: "sized")
    assert Collator(None)([(1, 2), (3, 4)]) == "sized"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray, int, tuple, type(None)])
def test_torchs_table_is_honoured(kind, workers, monkeypatch):
    dataset = [(torch.ones(2), np.ones(2), n, None) for n in range(4)]
    monkeypatch.setitem(default_collate_fn_map, type(None), lambda batch, collate_fn_map: "none")
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    assert_parity(lambda: dict(dataset=dataset, batch_size=2, num_workers=workers), stops=[None])
