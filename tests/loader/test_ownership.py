"""A delivered batch is the user's: nothing overwrites it, however it is held."""

import gc
import io
import os
import random

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, image, is_pooled

SIZE = 96
IMAGES = torch.stack([image(index) for index in range(SIZE)])

PATHS = {
    "no workers": dict(dataset=Computed(SIZE, image)),
    "plan": dict(dataset=IMAGES),
    "plan on threads": dict(dataset=IMAGES, num_workers=2),
    "workers": dict(dataset=Computed(SIZE, image), num_workers=2),
    "persistent": dict(dataset=Computed(SIZE, image), num_workers=2, persistent_workers=True),
    "own collate": dict(dataset=Computed(SIZE, image), num_workers=2, collate_fn=torch.stack),
}
HOLDS = [
    lambda batch: batch,
    lambda batch: batch[1:, 0],
    lambda batch: batch.detach().flatten()[5:9],
    lambda batch: batch.numpy(),
    lambda batch: batch.numpy()[::2].T,
    lambda batch: torch.from_dlpack(batch),
    lambda batch: batch.add_(0.5),
]


@pytest.mark.parametrize("path", PATHS)
def test_kept_batches_views_and_aliases_are_never_overwritten(path, any_transport):
    choose, kept, addresses = random.Random(0), [], []
    with stoker.DataLoader(batch_size=12, shuffle=True, **PATHS[path]) as loader:
        for _ in range(8):
            for batch in loader:
                assert is_pooled(batch)
                assert torch.equal(batch, IMAGES[batch[:, 0, 0, 0].long()])
                addresses.append(batch.data_ptr())
                if choose.random() < 0.3:
                    held = choose.choice(HOLDS)(batch)
                    kept.append((held, torch.as_tensor(held).clone()))
                if choose.random() < 0.05 and kept:
                    kept.pop(choose.randrange(len(kept)))
    assert len(set(addresses)) < len(addresses), "no memory was reused, so nothing was at risk"
    del loader, batch
    gc.collect()
    assert len(kept) > 5
    assert all(torch.equal(torch.as_tensor(held), copy) for held, copy in kept)


def test_a_batch_held_at_a_fork_is_not_reused_under_the_child():
    batches = iter(stoker.DataLoader(Computed(SIZE, image), 2, num_workers=1))
    batch = next(batches)
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.read(read, 1)
        os._exit(0 if (batch.numpy() == IMAGES.numpy()[:2]).all() else 1)
    del batch
    for _ in batches:
        pass
    os.write(write, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(read)
    os.close(write)


def test_a_collate_that_keeps_its_batch_cannot_reach_the_delivered_one():
    kept = []

    def collate(samples):
        for earlier in kept:
            earlier.fill_(-1)
        kept.append(data.default_collate(samples))
        return kept[-1]

    batches = list(stoker.DataLoader(Computed(SIZE, image), 8, num_workers=1, collate_fn=collate))
    assert torch.equal(torch.cat(batches), IMAGES)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_saved_leaf_is_no_larger_than_its_data(workers):
    dataset = Computed(8, lambda index: (image(index), index))
    for leaf in next(iter(stoker.DataLoader(dataset, 5, num_workers=workers))):
        assert leaf.data_ptr() % 64 == 0
        torch.save(leaf, file := io.BytesIO())
        assert file.tell() < leaf.nbytes + 2000


def test_changing_a_planned_batch_leaves_the_dataset_alone():
    dataset = torch.zeros(8, 2)
    for batch in stoker.DataLoader(dataset, 4):
        batch += 1
    assert not dataset.any()


def test_an_alias_outlives_the_sharing_of_its_batch():
    batches = iter(stoker.DataLoader(Computed(SIZE, image), 2, num_workers=1))
    alias = (batch := next(batches)).numpy()
    batch.share_memory_()
    del batch
    assert sum(1 for _ in batches) == SIZE // 2 - 1
    assert torch.equal(torch.from_numpy(alias), IMAGES[:2])


def test_the_modes_of_one_step_do_not_reach_later_batches():
    batches = iter(stoker.DataLoader(torch.ones(16, 2).numpy(), 2, num_workers=1))
    with torch.inference_mode():
        next(batches)
    with torch.device("meta"):
        next(batches)
    assert [(batch.is_inference(), batch.is_cpu) for batch in batches] == [(False, True)] * 6
