"""What the stand-in for CUDA cannot show: real streams, pinned memory, and data on the device."""

import os
import signal

import pytest
import torch
from torch.utils import data

import stoker
from stoker.delivery.nesting import moved_to
from tests.delivery.test_devices import nested
from tests.delivery.test_unconverted import DATASETS
from tests.helpers import Computed, assert_parity, assert_same, image, seed_everything

pytestmark = pytest.mark.gpu
WORKERS = pytest.mark.parametrize("workers", [0, 2])
MADE_AND_PLANNED = pytest.mark.parametrize(
    "dataset", [Computed(512, image), torch.rand(512, 3, 64, 64)], ids=["made", "planned"]
)


def keep_the_stream_busy():
    torch.cuda._sleep(20_000_000)


@WORKERS
@MADE_AND_PLANNED
@pytest.mark.parametrize("option", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_copies_are_right_behind_a_busy_stream(dataset, workers, option):
    expected = torch.stack([dataset[index] for index in range(512)])
    with stoker.DataLoader(dataset, 16, num_workers=workers, **option) as loader:
        for _ in range(2):
            copies = []
            for batch in loader:
                assert batch.is_cuda if "device" in option else batch.is_pinned()
                keep_the_stream_busy()
                copies.append(batch.to("cuda", non_blocking=True).clone())
            assert_same(torch.cat(copies).cpu(), expected)


@MADE_AND_PLANNED
def test_copies_are_right_while_another_loader_forks(dataset):
    copies = []
    for step, batch in enumerate(stoker.DataLoader(dataset, 16, num_workers=2, device="cuda")):
        copies.append(batch)
        if step % 8 == 3:
            assert len(list(stoker.DataLoader(Computed(4, image), num_workers=2))) == 4
    assert_same(torch.cat(copies).cpu(), torch.stack([dataset[index] for index in range(512)]))


def test_a_nested_batch_on_a_stream_of_the_users():
    with torch.cuda.stream(torch.cuda.Stream()):
        (batch,) = stoker.DataLoader(range(3), 3, num_workers=1, collate_fn=nested, device="cuda")
        assert batch["holders"][2].x.is_cuda
        assert batch["pair"].a.tolist() == batch["packed"].data.tolist() == [0, 1, 2]


@WORKERS
@pytest.mark.parametrize("name", DATASETS)
def test_images_that_are_converted_on_the_device_have_torchs_bits(name, workers, tmp_path):
    dataset = DATASETS[name][0](tmp_path)

    def epoch(kind, **options):
        seed_everything(0)
        batches = list(kind(dataset, 5, num_workers=workers, **options))
        return moved_to(batches, torch.device("cuda"))

    assert_same(epoch(stoker.DataLoader, device="cuda"), epoch(data.DataLoader))


@WORKERS
def test_the_same_fields_are_pinned_as_by_torch(workers):
    def pinned(kind):
        samples = [{"x": image(n), "y": (n, 0.5), "name": "a"} for n in range(4)]
        batches = kind(samples, 2, num_workers=workers, pin_memory=True)
        return [(b, [t.is_pinned() for t in (b["x"], *b["y"])]) for b in batches]

    assert_same(pinned(stoker.DataLoader), pinned(data.DataLoader))


@pytest.mark.filterwarnings("ignore::stoker.DataWarning")
def test_a_dead_worker_and_a_resume_lose_no_batch_that_was_on_its_way():
    def loader():
        return stoker.DataLoader(Computed(64, image), 2, True, num_workers=2, device="cuda", seed=1)

    expected = list(loader())
    with loader() as first, loader() as second:
        batches = iter(first)
        seen = [next(batches) for _ in range(5)]
        os.kill(torch.multiprocessing.active_children()[0].pid, signal.SIGKILL)
        seen += [next(batches) for _ in range(10)]
        second.load_state_dict(first.state_dict())
        assert_same([*seen, *second], expected)


class Rows(data.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] * 2, index


class Noisy(Rows):
    def __getitem__(self, index):
        return self.x[index].cuda() + torch.randn(4, device="cuda")


def collate_on_the_device(samples):
    return [field.cuda() for field in data.default_collate(samples)]


ON_THE_DEVICE = {
    "TensorDataset": lambda x: {"dataset": data.TensorDataset(x.cuda(), x[:, 0])},
    "own class": lambda x: {"dataset": Rows(x.cuda())},
    "draws there": lambda x: {"dataset": Noisy(x)},
    "collate_fn": lambda x: {"dataset": Rows(x), "collate_fn": collate_on_the_device},
    "spawned worker": lambda x: {
        "dataset": Rows(x.cuda()),
        "num_workers": 1,
        "multiprocessing_context": "spawn",
        "persistent_workers": True,
    },
}


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_samples_that_are_on_the_device(name):
    def arguments():
        return ON_THE_DEVICE[name](torch.rand(64, 4)) | {"batch_size": 16, "shuffle": True}

    assert_parity(arguments)


def test_the_device_as_the_default_one():
    def epoch(kind):
        generator = torch.Generator("cuda").manual_seed(0)
        return list(kind(Rows(torch.arange(64.0)), 16, shuffle=True, generator=generator))

    with torch.device("cuda"):
        ours, theirs = epoch(stoker.DataLoader), epoch(data.DataLoader)
    assert_same(ours, theirs)


@pytest.mark.fork
def test_a_forked_worker_that_uses_the_device_raises_torchs_error():
    torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(stoker.DataLoader(Noisy(torch.rand(4, 4)), num_workers=1))
