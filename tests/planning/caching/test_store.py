import multiprocessing
import os
import random
import signal

import pytest

import stoker
from stoker.planning.caching.sizes import parse_size
from stoker.planning.caching.store import Store
from stoker.transport.segments import new_file
from tests.helpers import run_script


def test_sizes():
    sizes = [0, 5, "8GB", "1.5 mb", "2GiB", "512M", "100"]
    assert list(map(parse_size, sizes)) == [0, 5, 8 * 10**9, 1_500_000, 2**31, 512 * 10**6, 100]


@pytest.mark.parametrize("cache", [-1, "lots", "8 GBs", True, 1e9, None])
def test_a_bad_size_is_named(cache):
    with pytest.raises((TypeError, ValueError), match=f"like '8GB', not {cache!r}"):
        stoker.DataLoader(range(4), cache=cache)


def test_a_budget_beyond_the_address_space_is_named():
    with pytest.raises(ValueError, match="cannot map cache="):
        iter(stoker.DataLoader(range(4), cache="1000TB"))


@pytest.mark.parametrize("size", [256, 3000, 50_000])
def test_it_holds_what_a_dict_would_and_reuses_its_room(size):
    store, model, choose = Store(new_file(size), 40), {}, random.Random(size)
    stored = 0
    for _ in range(2000):
        key = bytes([choose.randrange(50)])
        entry = store.get(key)
        assert (entry and (entry.header, bytes(entry.body))) == model.get(key)
        if entry and choose.random() < 0.5:
            store.discard(entry)
            assert not store.is_intact(entry)
            del model[key]
            continue
        header, body = (choose.randbytes(choose.randrange(n)) for n in (20, size // 12))
        model.pop(key, None)
        if store.put(key, header, body[:3], body[3:]):
            model[key] = header, body
            stored += len(body)
        assert sum(len(body) for _, body in model.values()) < store.used <= size
    assert stored > size


def churn(store, seed):
    choose = random.Random(seed)
    while True:
        value = bytes([choose.randrange(256)])
        store.put(bytes([choose.randrange(8)]), value, value * choose.randrange(1, 9000))


@pytest.mark.fork
@pytest.mark.slow
def test_no_reader_sees_a_torn_entry_while_writers_are_killed():
    store, reads = Store(new_file(1 << 20), 16), 0
    for seed in range(25):
        writer = multiprocessing.Process(target=churn, args=(store, seed))
        writer.start()
        for _ in range(200):
            store.put(b"sign", b"")  # No dead writer holds the lock.
            for key in range(8):
                if (entry := store.get(bytes([key]))) is not None:
                    body = bytes(entry.body)
                    assert not store.is_intact(entry) or set(body) == set(entry.header)
                    reads += 1
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
    assert reads


RANKS = """
    import glob, multiprocessing, os, signal, stat, sys, torch, stoker

    class Squares:
        def __init__(self, numbers):
            self.numbers = numbers

        def __len__(self):
            return len(self.numbers)

        @stoker.cached
        def __getitem__(self, index):
            return self.numbers[index] ** 2

    def rank(number, port, numbers, turn, answers):
        if port == "store":
            store = torch.distributed.FileStore(sys.argv[0] + ".store", 1)
            torch.distributed.init_process_group("fake", store=store, rank=number, world_size=2)
        else:
            os.environ.update(MASTER_PORT=port, WORLD_SIZE="2", RANK=str(number))
        loader = stoker.DataLoader(Squares(numbers), 4, cache="1MB")
        for _ in range(2):
            turn.wait()
            turn.clear()
            assert torch.cat(list(loader)).tolist() == [n**2 for n in numbers]
            answers.put(loader.stats().cache_hits)
        signal.pause()

    def caches(ranks):
        paths = [path for each in ranks for path in glob.glob(f"/proc/{each.pid}/fd/*")]
        found = [os.stat(path) for path in paths if "stoker-cache" in os.readlink(path)]
        assert {stat.S_IMODE(each.st_mode) for each in found} == {0o600}
        return len({each.st_ino for each in found})

    import torch.testing._internal.distributed.fake_pg
    fork = multiprocessing.get_context("fork")
    same, other = [*range(8)], [*range(8, 16)]
    port = str(os.getpid())
    for jobs, data in [
        ((port, port), same), (("store", "store"), same), ((port, "1"), same), ((port, port), other)
    ]:
        turns, answers = [fork.Event(), fork.Event()], fork.SimpleQueue()
        ranks = [
            fork.Process(target=rank, args=(n, jobs[n], [same, data][n], turns[n], answers))
            for n in range(2)
        ]
        for each in ranks:
            each.start()
        hits = [turn.set() or answers.get() for turn in turns * 2]
        print(caches(ranks), hits)
        for each in ranks:
            each.kill()
            each.join()
"""


@pytest.mark.linux
def test_the_ranks_of_one_job_share_one_private_cache(tmp_path):
    assert run_script(tmp_path, RANKS).splitlines() == [
        "1 [0, 8, 8, 8]",
        "1 [0, 8, 8, 8]",
        "2 [0, 0, 8, 8]",
        "1 [0, 0, 8, 8]",
    ]
