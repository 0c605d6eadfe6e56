"""What conda's Python, macOS and Windows lack, each taken away in turn."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

import stoker
from stoker.execution import os_limits
from stoker.transport.channel import Channel
from tests.helpers import Computed, run_script

pytestmark = pytest.mark.recovery


@pytest.mark.linux
def test_a_python_that_was_built_without_linuxs_calls_still_makes_them(tmp_path):
    source = """
        import os
        for name in {"memfd_create", "pidfd_open"} & vars(os).keys():
            delattr(os, name)
        from stoker.execution.os_limits import exit_descriptor
        from stoker.transport.segments import has_memfd
        print(has_memfd(), os.readlink(f"/proc/self/fd/{exit_descriptor(os.getpid())}"))
    """
    assert run_script(tmp_path, source).startswith("True anon_inode:[pidfd]")


@pytest.mark.fork
def test_without_an_exit_descriptor_a_death_is_seen_although_a_child_lives(monkeypatch):
    monkeypatch.setattr(os_limits, "exit_descriptor", lambda pid: None)
    has_died, is_over = multiprocessing.Event(), multiprocessing.Event()

    def sample(index):
        if index == 5 and not has_died.is_set():
            has_died.set()
            if not os.fork():
                is_over.wait(60)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    try:
        with pytest.warns(stoker.DataWarning, match="was replaced"):
            batches = list(stoker.DataLoader(Computed(12, sample), 2, num_workers=2, timeout=20))
    finally:
        is_over.set()
    assert torch.cat(batches).tolist() == list(range(12))


UNGUARDED = """
import stoker
from stoker.execution import os_limits, worker_handle

# As on Windows, where the main process keeps a socket open until its worker has fetched it.
os_limits.exit_descriptor = lambda pid: None
start, kept = worker_handle.WorkerHandle.start, []

def keeping(self, *arguments, **keywords):
    kept.append(self._theirs.dup())
    start(self, *arguments, **keywords)

worker_handle.WorkerHandle.start = keeping
try:
    list(stoker.DataLoader([bytes(1 << 22)], num_workers=1, multiprocessing_context="spawn"))
except stoker.WorkerError as error:
    print(len(kept), error)
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so_after_one_attempt(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("1 DataLoader worker")
    assert 'lacks `if __name__ == "__main__":`' in done.stdout


def test_a_channel_over_tcp_sends_small_messages_at_once():
    with socket.create_server(("127.0.0.1", 0)) as server:
        end = socket.create_connection(server.getsockname())
    with Channel(end, blocking=True).socket:
        assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
