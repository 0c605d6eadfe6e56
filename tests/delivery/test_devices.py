"""`device=`: any batch arrives there, and no buffer is reused before its copy has ended."""

import collections
import contextlib
import dataclasses
import gc
import threading
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import stoker
from stoker.delivery import couriers, nesting
from stoker.loader import supplies
from stoker.transport.segments import View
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
    assert all(tensor.is_cpu for tensor in nesting.tensors_in(samples))


def test_errors_name_their_cause():
    (loop := [torch.ones(1)]).append(loop)
    with pytest.raises(ValueError, match="a list that contains itself"):
        list(stoker.DataLoader([0], collate_fn=lambda samples: loop, device="meta"))
    with pytest.raises(ValueError, match="device='gpu' is not a device"):
        stoker.DataLoader([0], device="gpu")
    with pytest.raises(RuntimeError, match=r"cuda:99.* was asked for, and torch finds"):
        iter(stoker.DataLoader([0], device="cuda:99"))


class PretendCuda:
    """A copy reads its source, by address, only when its event is waited for."""

    def __init__(self):
        self.device = torch.device("cpu")
        self.registered, self.log, self.queued = {}, [], []
        self.may_finish, self.lock, self.accepts = (
            threading.Semaphore(10**6),
            threading.Lock(),
            True,
        )

    def on_side_stream(self):
        assert threading.current_thread().name == "stoker-copy"
        return contextlib.nullcontext()

    def register(self, address, size):
        assert address not in self.registered
        self.log.append("register")
        if self.accepts:
            self.registered[address] = size
        return self.accepts

    def unregister(self, address):
        assert View(address, 1, None).bytes()[0] >= 0, "it is still mapped"
        del self.registered[address]

    def copy(self, tensor, *, registered):
        at, out = tensor.data_ptr(), torch.zeros_like(tensor)
        assert registered == any(0 <= at - a < size for a, size in self.registered.copy().items())
        self.log.append("direct" if registered else "staged")
        if (tensor == 666).any():
            raise MemoryError("the device is full")
        if not registered:
            return out.copy_(tensor)
        self.queued.append((out, View(at, tensor.nbytes, None)))
        return out

    def record(self):
        copies = self.queued

        def finish():
            with self.lock:
                while copies:
                    out, source = copies.pop()
                    out.view(-1).view(torch.uint8).copy_(torch.from_numpy(source.bytes()))

        def synchronize():
            assert self.may_finish.acquire(timeout=20)
            finish()
            self.queued = []

        return types.SimpleNamespace(finish=finish, synchronize=synchronize)

    def hand_over(self, event, tensors):
        assert threading.current_thread() is threading.main_thread()
        self.log.append(f"hand over {len(tensors)}")
        self.latest = event


@pytest.fixture
def cuda(monkeypatch):
    pretend = PretendCuda()
    monkeypatch.setattr(supplies, "resolved", torch.device)
    monkeypatch.setattr(couriers, "Cuda", lambda device: pretend)
    return pretend


@WORKERS
def test_pooled_memory_is_registered_once_and_until_it_goes(cuda, workers):
    dataset, seen = Computed(200, lambda index: (image(index), index)), []
    with stoker.DataLoader(dataset, 2, num_workers=workers, device="cuda") as loader:
        for batch in loader:
            cuda.latest.finish()
            seen.append(batch)
    assert_same(seen, list(torch.utils.data.DataLoader(dataset, 2)))
    counts = collections.Counter(cuda.log)
    assert (counts["direct"], counts["staged"], counts["hand over 2"]) == (100, 100, 100)
    assert 0 < counts["register"] < 30
    gc.collect()
    assert not cuda.registered


def test_a_buffer_is_not_reused_while_its_copy_runs(cuda):
    def sample(index):
        if index == 2:  # The second batch is collated before the first one's copy may end.
            threading.Timer(0.2, cuda.may_finish.release, [99]).start()
        return image(index)

    cuda.may_finish = threading.Semaphore(0)
    batches = iter(stoker.DataLoader(Computed(4, sample), 2, device="cuda"))
    first = next(batches)
    assert not first.any(), "next() waited for the copy"
    next(batches)
    assert_same(first, torch.stack([image(0), image(1)]))


def test_copies_run_ahead_but_not_far(cuda):
    options = {"num_workers": 2, "prefetch_factor": 8, "device": "cuda"}
    with stoker.DataLoader(torch.arange(99), **options) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        # The copier takes batches in order, so this one follows all that it was given.
        loader._engine._supplies.courier_for(loader).deliver([])
    assert cuda.log.count("staged") == 4


def test_memory_that_cannot_be_registered_is_staged(cuda):
    cuda.accepts = False
    batches = list(stoker.DataLoader(Computed(8, image), 2, device="cuda"))
    assert_same(torch.cat(batches), torch.stack(list(map(image, range(8)))))
    assert (cuda.log.count("register"), cuda.log.count("staged")) == (1, 4)


@WORKERS
def test_a_failed_copy_is_an_error_in_its_turn(cuda, workers):
    with stoker.DataLoader([1, 666, 3], num_workers=workers, device="cuda") as loader:
        batches = iter(loader)
        assert next(batches) == 1
        with pytest.raises(MemoryError, match="copied to"):
            next(batches)
        assert list(batches) == [3]


def keep_the_stream_busy():
    torch.cuda._sleep(20_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset", [Computed(512, image), torch.rand(512, 3, 64, 64)], ids=["made", "planned"]
)
def test_real_copies_are_right_behind_a_busy_stream(dataset, workers):
    expected = torch.stack([dataset[index] for index in range(512)])
    with stoker.DataLoader(dataset, 16, num_workers=workers, device="cuda") as loader:
        for _ in range(2):
            copies = []
            for batch in loader:
                assert batch.is_cuda
                keep_the_stream_busy()
                copies.append(batch.clone())
            assert_same(torch.cat(copies).cpu(), expected)


@pytest.mark.gpu
def test_a_real_nested_batch_on_a_stream_of_the_users():
    with torch.cuda.stream(torch.cuda.Stream()):
        (batch,) = stoker.DataLoader(range(3), 3, num_workers=1, collate_fn=nested, device="cuda")
        assert batch["holders"][2].x.is_cuda
        assert batch["pair"].a.tolist() == batch["packed"].data.tolist() == [0, 1, 2]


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
    after = nesting.moved(batch, torch.device("meta"), lambda tensor: tensor.to("meta"))
    assert list(map(type, after)) == list(map(type, batch))
    assert [tensor.is_meta for tensor in nesting.tensors_in(after)] == [True] * 4
