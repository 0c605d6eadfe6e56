import weakref

import torch

from stoker.transport.pool import MAX_IDLE_BATCHES, Pool

SIZE = 1 << 20


def test_memory_returns_only_when_its_last_view_dies():
    pool = Pool()
    first = pool.tensor((SIZE,), torch.uint8)
    address, alias = first.data_ptr(), first[10:].numpy()[5:]
    del first
    second = pool.tensor((SIZE,), torch.uint8)
    assert second.data_ptr() != address
    del alias
    assert pool.tensor((SIZE // 4 - 7,), torch.float32).data_ptr() == address


def test_a_small_batch_does_not_take_a_large_segment():
    pool = Pool()
    pool.lease(SIZE)
    assert pool.lease(SIZE // 3).segment.size < SIZE


def test_idle_and_long_held_memory_is_freed():
    pool = Pool()
    held, idle = pool.lease(SIZE), pool.lease(SIZE)
    segments = [weakref.ref(held.segment), weakref.ref(idle.segment)]
    del idle
    assert segments[1]() is not None
    for _ in range(2 * MAX_IDLE_BATCHES):
        pool.count_batch()
    del held
    assert [segment() for segment in segments] == [None, None]
