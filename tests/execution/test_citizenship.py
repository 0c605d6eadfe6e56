"""Workers end with the main process, and leave it its signals and files."""

import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
import zipfile

import pytest
import torch

import stoker
from stoker import _linux
from tests.helpers import Computed, forked, run_script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stuck", "ending"),
    [
        ("signal.pause()", "sys.exit()"),
        ("ctypes.PyDLL(None).sleep(600)", "os.kill(os.getpid(), signal.SIGKILL)"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "os._exit(0)"),
    ],
)
@pytest.mark.linux
def test_workers_end_with_the_main_process_whatever_they_are_doing(stuck, ending):
    program = f"""if True:
        import ctypes, multiprocessing, os, signal, sys, stoker
        multiprocessing.set_start_method("fork")
        stoker.execution.processes.GRACE_SECONDS = 0.1
        ready = multiprocessing.Semaphore(0)
        stuck = lambda samples: ready.release() or {stuck}
        batches = iter(stoker.DataLoader(range(9), num_workers=2, collate_fn=stuck))
        ready.acquire(), ready.acquire()
        print(*(p.pid for p in multiprocessing.active_children()), flush=True)
        input()
        {ending}
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as main:
        pids = [int(pid) for pid in main.stdout.readline().split()]
        workers = list(map(_linux.pidfd_open, pids))
        os.write(main.stdin.fileno(), b"\n")
        main.wait(60)
        alive = [worker for worker in workers if not select.select([worker], [], [], 2)[0]]
        for worker in alive:
            os.kill(pids[workers.index(worker)], signal.SIGKILL)
        assert (len(workers), alive, main.stderr.read()) == (2, [], b"")
    for worker in workers:
        os.close(worker)


def test_workers_outlive_the_thread_that_started_them():
    loader = stoker.DataLoader(range(20), None, num_workers=2, persistent_workers=True)
    (starter := threading.Thread(target=list, args=(loader,))).start()
    starter.join()
    assert (list(loader), loader.stats().restarts) == (list(range(20)), 0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_signals_to_the_whole_job_are_the_main_process_s(tmp_path, method):
    source = f"""
        import os, signal, stoker
        if __name__ == "__main__":
            os.setsid()
            numbers = [signal.Signals[f"SIG{{n}}"] for n in "INT TERM HUP QUIT USR1 USR2".split()]
            for number in numbers:
                signal.signal(number, lambda number, frame: print("handled", flush=True))
            loader = stoker.DataLoader(range(30), num_workers=1, multiprocessing_context="{method}")
            batches, seen = iter(loader), []
            for number in numbers * 2:
                os.killpg(0, number)
                seen.append(next(batches))
            print(len([*seen, *batches]), loader.stats().restarts)
    """
    assert run_script(tmp_path, source) == "handled\n" * 12 + "30 0\n"


def train(results):
    loader = stoker.DataLoader(range(9), None, num_workers=2, persistent_workers=True)
    results.send(list(loader))
    train.kept = loader  # Its workers are still running when this process ends.


def test_a_daemonic_process_can_train():
    ours, theirs = multiprocessing.Pipe()
    (main := multiprocessing.Process(target=train, args=(theirs,), daemon=True)).start()
    main.join(30)
    assert (main.exitcode, ours.recv()) == (0, list(range(9)))


@pytest.mark.fork
def test_what_workers_print_is_not_lost(tmp_path):
    source = """
        import multiprocessing, os, signal, stoker

        def collate(samples):
            print("batch", samples[0], end=";" if samples[0] < 2 else "\\n")
            return samples[0] < 2 or stuck.release() or signal.pause()

        stuck = multiprocessing.Semaphore(0)
        loader = stoker.DataLoader(range(3), num_workers=1, collate_fn=collate, prefetch_factor=3)
        batches = iter(loader)
        stuck.acquire()
        os._exit(0)
    """
    assert run_script(tmp_path, forked(source)) == "batch 0;batch 1;batch 2\n"


@pytest.mark.fork
def test_each_worker_has_its_own_offset_in_a_file(tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(range(200)))
    turns = multiprocessing.Barrier(2)

    def read(index):
        file.seek(index, os.SEEK_CUR if index < 2 else os.SEEK_SET)
        turns.wait(20)
        return file.read(1)[0]

    with path.open("rb", buffering=0) as file:
        file.seek(100)
        path.unlink()
        seen = list(stoker.DataLoader(Computed(8, read), None, num_workers=2))
        assert (seen, file.tell()) == ([100, 101, *range(2, 8)], 100)


@pytest.mark.fork
def test_a_buffered_archive_that_the_main_process_reads_too(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "samples.zip", "w") as archive:
        for index in range(400):
            archive.writestr(str(index), str(index).ljust(3000))
    with zipfile.ZipFile(path) as archive:
        dataset = Computed(400, lambda index: int(archive.read(str(index))))
        seen = [(batch, dataset[7])[0] for batch in stoker.DataLoader(dataset, 8, num_workers=2)]
    assert torch.cat(seen).tolist() == list(range(400))


@pytest.mark.fork
def test_a_forked_child_that_exits_leaves_the_workers_alone(tmp_path):
    source = """
        import os, sys, stoker
        batches = iter(loader := stoker.DataLoader(range(20), num_workers=2))
        next(batches)
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(len(list(batches)), loader.stats().restarts)
    """
    assert run_script(tmp_path, forked(source)) == "19 0\n"
