import os
import threading

import torch

import stoker
from stoker.forking.fork_safe_thread import ForkSafeThread
from tests.helpers import Computed, image


def test_a_threaded_loader_beside_one_that_forks():
    rows = torch.stack([image(index) for index in range(64)])
    threaded = stoker.DataLoader(rows, 16, shuffle=True, num_workers=2)
    assert "on 2 threads" in str(threaded.explain()) or os.cpu_count() == 1
    stop, checks = threading.Event(), []

    def consume():
        while not stop.is_set():
            checks.extend(torch.equal(b, rows[b[:, 0, 0, 0].long()]) for b in threaded)

    consumer = threading.Thread(target=consume)
    consumer.start()
    try:
        for _ in range(25):
            forking = stoker.DataLoader(Computed(8, image), 2, num_workers=2, timeout=60)
            assert torch.equal(torch.cat(list(forking)), rows[:8])
    finally:
        stop.set()
        consumer.join()
    assert len(checks) > 25
    assert all(checks)


def test_a_fork_waits_for_the_job_in_hand():
    lock, started = threading.Lock(), threading.Event()

    def job():
        with lock:
            started.set()
            threading.Event().wait(0.2)

    lane = ForkSafeThread("stoker-test")
    lane.submit(job)
    started.wait()
    if (child := os.fork()) == 0:
        os._exit(lock.locked())
    lane.close()
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_that_drops_an_inherited_loader_leaves_its_workers_alone():
    loader = stoker.DataLoader(range(20), None, num_workers=2)
    batches = iter(loader)
    assert next(batches) == 0
    if (child := os.fork()) == 0:
        try:
            next(batches)
        except RuntimeError:
            loader.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert list(batches) == list(range(1, 20))


def test_a_lane_leaves_other_threads_pools_alone():
    before, seen = torch.get_num_threads(), []
    lane, done = ForkSafeThread("stoker-test"), threading.Event()
    lane.submit(lambda: (seen.append(torch.get_num_threads()), done.set()))
    done.wait()
    lane.close()
    assert (seen, torch.get_num_threads()) == ([1], before)
