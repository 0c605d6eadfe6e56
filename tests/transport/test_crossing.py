"""Whatever a collate_fn returns arrives as it does in torch, and through the pool."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

import stoker
from stoker.transport import segments, sender
from tests.helpers import Computed, assert_same, image, memory_of

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::UserWarning")]


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor
    name: str


def read_only(size):
    return np.broadcast_to(np.arange(size), (size,))


VALUES = [
    lambda n: torch.rand(n),
    lambda n: torch.rand(n).bfloat16(),
    lambda n: torch.rand(n) > 0.5,
    lambda n: torch.rand(n, 3).T,
    lambda n: torch.rand(n, 4)[1:, ::2],
    lambda n: torch.rand(n).expand(3, n),
    lambda n: torch.rand(n).unfold(0, 3, 1),
    lambda n: torch.empty(0, n),
    lambda n: torch.tensor(n),
    lambda n: torch.rand(n, requires_grad=True),
    lambda n: torch.nn.Parameter(torch.rand(n)),
    lambda n: torch.rand(n).share_memory_(),
    lambda n: torch.rand(2, n)[1].as_subclass(Tagged),
    lambda n: torch.rand(n).to_sparse(),
    lambda n: pack_sequence([torch.rand(n), torch.rand(2)]),
    lambda n: Graph(torch.rand(n), "g"),
    lambda n: np.random.rand(n),
    lambda n: np.random.rand(n, 2).T,
    lambda n: np.random.rand(n, 2)[:, 0],
    lambda n: np.arange(n).astype(">i4"),
    lambda n: np.arange(n).astype("datetime64[s]"),
    lambda n: np.zeros(n, [("a", "f4"), ("b", "u1")]),
    lambda n: np.array([None] * n),
    read_only,
    lambda n: ["text"] * n + [str(k) for k in range(n)],
    lambda n: bytes(n * 4),
    lambda n: bytearray(n * 4),
    lambda n: None,
    lambda n: data.default_collate([torch.rand(n)] * 4).chunk(2),
    lambda n: data.default_collate([torch.rand(n)] * 4).numpy(),
    lambda n: [torch.rand(n) for _ in range(150)],
]


def through(library, values):
    torch.manual_seed(0)
    return list(library.DataLoader(values, None, num_workers=1, collate_fn=lambda make: make()))


@pytest.mark.parametrize("size", [5, 20_000])
def test_values_arrive_as_in_torch(size, any_transport):
    values = [lambda make=make: make(size) for make in VALUES]
    assert_same(through(stoker, values), through(data, values))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch cannot send a meta tensor")
def test_unusual_tensors_keep_their_values():
    base = torch.rand(9000, dtype=torch.complex64)
    pieces = [torch.rand(2), torch.rand(3)]
    conjugate, nested, meta = through(
        stoker,
        [
            base.conj,
            lambda: torch.nested.nested_tensor(pieces),
            lambda: torch.empty(2, device="meta"),
        ],
    )
    assert torch.equal(conjugate, base.conj())
    assert_same(list(nested.unbind()), pieces)
    assert meta.is_meta


def test_dense_layouts_and_identity_are_kept():
    batch = torch.rand(4, 3, 50, 50).contiguous(memory_format=torch.channels_last)
    ((first, second),) = through(stoker, [lambda: (batch, batch)])
    assert first is second
    assert first.stride() == batch.stride()


@pytest.mark.linux
def test_large_leaves_are_pooled_and_small_ones_hold_none_of_it():
    def collate():
        images = data.default_collate([image(1), image(2)])
        return Graph(images, "g"), images[:, 0, 0, 0], np.ones(9000), image(3).as_subclass(Tagged)

    ((graph, labels, array, tagged),) = through(stoker, [collate])
    for leaf in (graph.nodes, torch.from_numpy(array), tagged):
        assert "memfd:stoker" in memory_of(leaf)
    assert "memfd" not in memory_of(labels)


def test_default_collation_is_not_copied_again(monkeypatch):
    monkeypatch.setattr(sender, "_fill", None)
    for collate_fn in (None, lambda samples: data.default_collate(samples)):
        loader = stoker.DataLoader(Computed(8, image), 4, num_workers=1, collate_fn=collate_fn)
        assert [int(batch.max()) for batch in loader] == [3, 7]


def test_a_view_leaves_its_hidden_storage_behind():
    table = torch.rand(1000, 1000)
    for row in through(stoker, [lambda: table[3], lambda: table[:, 3].as_subclass(Tagged)]):
        assert row.untyped_storage().nbytes() == 4000


def test_a_class_made_in_the_worker_arrives():
    (made,) = through(stoker, [lambda: type("Made", (), {"answer": lambda self: 42})()])
    assert made.answer() == 42


def test_shared_memory_is_reused_shrinks_and_is_freed():
    before = segments.mapped_count()
    loader = stoker.DataLoader(Computed(400, image), num_workers=2)
    batches = iter(loader)
    kept = [next(batches) for _ in range(100)]
    assert segments.mapped_count() >= before + 100
    del kept
    addresses = [next(batches).data_ptr() for _ in range(250)]
    assert len(set(addresses[-100:])) <= 8
    assert segments.mapped_count() <= before + 8
    del batches
    assert next(iter(loader)).data_ptr() in addresses, "the next epoch's workers inherit the pool"
    loader.close()
    assert segments.mapped_count() <= before


def test_classes_made_for_each_batch_are_not_confused():
    def collate(samples):
        return collections.namedtuple("Batch", f"field{samples[0]}")(samples[0])

    for batch in stoker.DataLoader(range(200), num_workers=2, collate_fn=collate):
        assert batch._fields == (f"field{batch[0]}",)


def test_arrays_arrive_in_torchs_order():
    values = [lambda: np.ones((4, 5, 6)).transpose(1, 0, 2), lambda: np.ones((4, 5)).T]
    ours, theirs = ([a.strides for a in through(library, values)] for library in (stoker, data))
    assert ours == theirs
