"""No limit of the host that a batch does not truly need stops a run."""

import contextlib
import errno
import multiprocessing
import os
import resource

import psutil
import pytest
import threadpoolctl
import torch

import stoker
from stoker.execution import os_limits
from stoker.transport import receiver, segments
from tests.helpers import Computed, can_mount, image, run_script


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def spare_descriptors(count):
    return limited(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + count)


def hoard_descriptors():
    hoard = []
    with contextlib.suppress(OSError):
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    return hoard


def assert_images(batches, count):
    assert [int(batch.max()) for batch in batches] == list(range(count))


def test_kept_batches_hold_no_descriptors(any_transport):
    with spare_descriptors(30):
        assert_images(list(stoker.DataLoader(Computed(300, image), num_workers=2)), 300)


def test_a_main_process_with_no_descriptor_left(any_transport):
    with spare_descriptors(30):
        batches = iter(stoker.DataLoader(Computed(30, image), num_workers=2))
        hoard = hoard_descriptors()
        try:
            kept = list(batches)
        finally:
            for descriptor in hoard:
                os.close(descriptor)
    assert_images(kept, 30)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux reads it from a file")
def test_memory_that_cannot_be_read_counts_as_zero():
    assert os_limits.private_memory(os.getpid()) > 0
    with limited(resource.RLIMIT_NOFILE, 0):
        unread = os_limits.private_memory(os.getpid())
    assert unread == 0


def test_workers_with_no_descriptor_left(any_transport):
    with spare_descriptors(30):
        loader = stoker.DataLoader(
            Computed(9, image), num_workers=2, worker_init_fn=lambda _: hoard_descriptors()
        )
        assert_images(list(loader), 9)


def test_a_limit_on_file_size():
    def init(worker):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert_images(
        list(stoker.DataLoader(Computed(9, image), num_workers=2, worker_init_fn=init)), 9
    )


def test_kept_batches_do_not_use_up_mappings(monkeypatch):
    before = segments.mapped_count()
    monkeypatch.setattr(receiver, "_MAX_MAPPINGS", before + 20)
    kept = list(stoker.DataLoader(Computed(200, image), num_workers=2))
    assert segments.mapped_count() < before + 40
    assert_images(kept, 200)


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace of its own")
@pytest.mark.linux
def test_a_tiny_dev_shm_and_a_long_temporary_path(tmp_path):
    temporary = tmp_path / ("long" * 40)
    temporary.mkdir()
    mount = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    printed = run_script(
        tmp_path,
        """
        import torch, stoker
        from torch.utils.data import default_collate
        from torch.utils.data._utils.collate import collate_tensor_fn

        def count(**options):
            rows = torch.ones(16, 50_000)
            loader = stoker.DataLoader(rows, 4, num_workers=1, optimize=False, **options)
            print(int(sum(batch.numpy().sum() for batch in loader)))

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("fork")
            count()
            count(collate_fn=torch.stack)
            count(collate_fn=lambda rows: default_collate(rows).flip(0))
            count(collate_fn=collate_tensor_fn)
            count(multiprocessing_context="spawn")
            stoker.transport.segments.has_memfd = lambda: False
            count()
        """,
        *["unshare", "--mount", "sh", "-c", mount, "sh"],
        TMPDIR=str(temporary),
    )
    assert printed.split() == ["800000"] * 6


def assert_cannot_start(workers, cause):
    before = psutil.Process().children()
    with pytest.raises(stoker.WorkerError, match=f"cannot start num_workers={workers}.*{cause}"):
        iter(stoker.DataLoader(range(4), num_workers=workers))
    assert psutil.Process().children() == before


def test_an_absurd_number_of_workers_is_refused_at_once():
    assert_cannot_start(10**9, "they need")


def test_running_out_of_descriptors_part_way_leaves_no_process():
    with spare_descriptors(40):
        hoard = hoard_descriptors()
        for descriptor in hoard[:18]:
            os.close(descriptor)
        try:
            assert_cannot_start(8, "Too many open files")
        finally:
            for descriptor in hoard[18:]:
                os.close(descriptor)


@pytest.mark.fork
def test_a_refused_fork_leaves_no_process(monkeypatch):
    fork = os.fork

    def rationed():
        if len(multiprocessing.active_children()) == 2:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return fork()

    monkeypatch.setattr(os, "fork", rationed)
    assert_cannot_start(4, "temporarily unavailable")


def blas_threads():
    return [p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"]


@pytest.mark.parametrize("setting", [None, "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"])
@pytest.mark.fork
def test_blas_gets_one_thread_unless_the_environment_sets_a_number(setting, monkeypatch):
    if setting and any(
        pool.get("threading_layer") in ("openmp", "gnu", "intel")
        for pool in threadpoolctl.threadpool_info()
    ):
        pytest.skip("this BLAS shares torch's OpenMP threads")
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if setting:
        monkeypatch.setenv(setting, "2")
    dataset = Computed(1, lambda index: (torch.get_num_threads(), set(blas_threads())))
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert list(stoker.DataLoader(dataset, None, num_workers=1)) == [[1, {2 if setting else 1}]]
        assert set(blas_threads()) == {2}
