"""`device=`: any batch arrives there, and no buffer is reused before its copy has ended."""

import collections
import dataclasses
import os
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import stoker
from stoker.delivery import nesting
from stoker.loader.options import read_config
from tests.delivery.pretend_cuda import PretendCuda
from tests.helpers import Computed, assert_same, image

WORKERS = pytest.mark.parametrize("workers", [0, 2])
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


class Movable(Plain):
    def to(self, device):
        self.x, self.was_asked = self.x.to(device), True
        return self


def nested(samples):
    x = torch.tensor(samples)
    holders = [
        Record(x),
        Plain([x]),
        Movable(x),
        types.SimpleNamespace(x=x),
        collections.UserDict(x=x),
    ]
    return {
        "pair": Pair(x, "text"),
        "holders": holders,
        "packed": pack_sequence([x]),
        "r": range(2),
    }


@WORKERS
def test_any_nested_batch_is_moved_and_keeps_its_types(workers):
    (batch,) = stoker.DataLoader(range(3), 3, num_workers=workers, collate_fn=nested, device="meta")
    assert list(map(type, batch["holders"])) == list(map(type, nested([0])["holders"]))
    tensors = [
        holder["x"] if type(holder) is collections.UserDict else holder.x
        for holder in batch["holders"]
    ]
    tensors[1:2] = tensors[1]
    assert all(tensor.is_meta for tensor in [*tensors, batch["pair"].a, batch["packed"].data])
    assert batch["packed"].batch_sizes.is_cpu
    assert (batch["pair"].b, batch["holders"][2].was_asked) == ("text", True)
    assert tensors[0] is batch["pair"].a


def test_the_datasets_own_containers_are_left_alone():
    samples = [{"x": [torch.ones(1)]}, Movable(torch.ones(1))]
    assert len(list(stoker.DataLoader(samples, None, collate_fn=lambda s: s, device="meta"))) == 2
    assert samples[0]["x"][0].is_cpu
    assert samples[1].x.is_cpu


def test_errors_name_their_cause():
    (loop := [torch.ones(1)]).append(loop)
    with pytest.raises(ValueError, match="a list that contains itself"):
        list(stoker.DataLoader([0], collate_fn=lambda samples: loop, device="meta"))
    with pytest.raises(ValueError, match="device='gpu' is not a device"):
        stoker.DataLoader([0], device="gpu")
    with pytest.raises(RuntimeError, match=r"cuda:99.* was asked for, and torch finds"):
        iter(stoker.DataLoader([0], device="cuda:99"))


@pytest.fixture
def cuda(monkeypatch):
    return PretendCuda(monkeypatch)


def fork():
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


@WORKERS
def test_no_buffer_is_reused_before_its_copy_has_run(cuda, workers):
    dataset = Computed(64, lambda index: (image(index), index))
    seen = list(stoker.DataLoader(dataset, 2, num_workers=workers, device="cuda"))
    assert not any(images.any() for images, _ in seen), "next() waited for a copy"
    cuda.synchronize()
    assert_same(seen, list(torch.utils.data.DataLoader(dataset, 2)))
    assert all(cuda.is_safe(tensor) for batch in seen for tensor in batch)


@pytest.mark.linux
def test_the_stand_in_reads_stale_pages_of_registered_memory_after_a_fork(cuda):
    host = torch.ones(1024)
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    fork()
    copy = host.fill_(2).to(torch.device("cuda"), non_blocking=True)
    cuda.main.wait_event(cuda.main.record_event())
    cuda.synchronize()
    assert copy.tolist() == [1] * 1024


@pytest.mark.linux
@WORKERS
@pytest.mark.parametrize(
    "dataset", [Computed(64, image), torch.rand(64, 3, 64, 64)], ids=["made", "planned"]
)
def test_batches_are_right_after_a_fork(cuda, dataset, workers):
    seen = []
    for batch in stoker.DataLoader(dataset, 2, num_workers=workers, device="cuda"):
        cuda.synchronize()
        seen.append(batch)
        if len(seen) == 10:
            fork()  # As a validation loader does.
    assert_same(seen, list(torch.utils.data.DataLoader(dataset, 2)))


@pytest.mark.filterwarnings("ignore:.*(nested tensors|invariant checks)")
def test_every_kind_of_tensor_is_safe_on_the_training_stream(cuda):
    class Opaque:
        def __init__(self, x):
            self.get = lambda: x

        def to(self, device):
            return Opaque(self.get().to(device))

    def collate(samples):
        x = torch.tensor(samples)
        ragged = torch.nested.nested_tensor([x, x[:1]])
        return [x, x.to_sparse(), ragged, Movable(x.to_sparse()), {"hidden": Opaque(x)}]

    (batch,) = stoker.DataLoader(range(3), 3, collate_fn=collate, device="cuda")
    assert all(map(cuda.is_safe, [*batch[:3], batch[3].x, batch[4]["hidden"].get()]))


def test_copies_run_ahead_but_not_far(cuda):
    options = {"num_workers": 2, "prefetch_factor": 8, "device": "cuda"}
    with stoker.DataLoader(torch.arange(99), **options) as loader:
        batches = iter(loader)
        next(batches)
        # Only batches that have arrived can be copied, so wait for more than should be.
        pool = batches._source._pool
        while len(pool.scheduler.upcoming(6)) < 6:
            assert pool.executor.wait(120)
            pool.collect()
        next(batches)
        # The copier takes batches in order, so this one follows all that it was given.
        loader._engine._resources._requested_transfer(read_config(loader)).deliver([])
    assert len(cuda.tensors) == 4


@WORKERS
def test_a_failed_copy_is_an_error_in_its_turn(cuda, workers):
    with stoker.DataLoader([1, 666, 3], num_workers=workers, device="cuda") as loader:
        batches = iter(loader)
        seen = [next(batches)]
        with pytest.raises(MemoryError, match="copied to"):
            next(batches)
        seen += batches
    cuda.synchronize()
    assert seen == [1, 3]


def test_odd_containers():
    class Point(tuple):
        def __new__(cls, x, y):
            return super().__new__(cls, (x, y))

    class InPlace(Plain):
        def to(self, device):
            self.x = self.x.to(device)

    x, ring = torch.ones(2), []
    ring.append(ring)
    batch = [Point(x, 1), InPlace(x), collections.deque([x]), types.MappingProxyType({1: x})]
    batch += [x.max(0), collections.UserString("a"), ring]
    after = nesting.moved_to(batch, torch.device("meta"))
    assert list(map(type, after)) == list(map(type, batch))
    assert all(t.is_meta for t in (after[0][0], after[1].x, after[2][0], after[3][1], *after[4]))
