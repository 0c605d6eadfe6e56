"""Starting a worker so that it ends with the main process, and at no signal to the whole job."""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import weakref
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from stoker import _linux
from stoker.execution.os_limits import exit_descriptor
from stoker.forking import signals

_HARMLESS = signals.existing("SIGWINCH", "SIGCONT", "SIGTSTP")
_F_SETSIG = 10
_PRELOADED = ("stoker", "stoker.planning.vision.plan")


def start(process: Any, method: str) -> None:
    """Starts a worker process. Its `terminate` then kills it, as it ignores SIGTERM."""
    if method == "forkserver":
        _preload_in_fork_server()
    _start_masked(process, method)
    popen = process._popen
    if not hasattr(popen, "kill"):  # joblib's lacks it.
        popen.kill = functools.partial(_kill, weakref.proxy(popen))
    # multiprocessing ends its children with SIGTERM, and then waits for them.
    popen.terminate = functools.partial(_kill, weakref.proxy(popen))


def ignore_stopping_signals() -> None:
    """Leaves the job's signals to the main process, and drops the handlers that a fork copied."""
    signal.set_wakeup_fd(-1)
    for number in signals.STOPPING:
        # Not SIG_IGN, which the programs that a dataset starts would inherit.
        signal.signal(number, _ignore)
    for number in _HARMLESS:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    if sys.platform != "win32":
        for number in signals.STOPPING:
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPPING)
        os.register_at_fork(after_in_child=_restore_signals)


def exit_with_parent(lifeline: Connection) -> None:
    """Ends this process when the main process ends, even in the middle of a sample.

    The kernel kills it when the other end of `lifeline` closes, which needs no GIL. A thread
    watches too: for other systems, and for a main process whose C code has forked that end.
    PR_SET_PDEATHSIG would fire when the thread that started the worker ends.
    """
    if _linux.IS_AVAILABLE:
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None  # noqa: PT018
    waitables: list[Any] = [lifeline, exit_descriptor(parent.pid)]

    def watch() -> None:
        multiprocessing.connection.wait(
            [waitable for waitable in waitables if waitable is not None]
        )
        os._exit(1)

    threading.Thread(target=watch, name="stoker-watchdog", daemon=True).start()


def _preload_in_fork_server() -> None:
    """Has a fork server that has yet to start import Stoker, so that no worker has to.

    It imports the main script, which under `stoker run` does not mention Stoker.
    """
    from multiprocessing import forkserver

    listed = vars(forkserver)["_forkserver"]._preload_modules
    wanted = [name for name in _PRELOADED if name in sys.modules and name not in listed]
    forkserver.set_forkserver_preload([*listed, *wanted])


def _kill(popen: Any) -> None:
    if popen.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(popen.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def _ignore(number: int, frame: object) -> None:
    pass


def _restore_signals() -> None:
    for number in signals.STOPPING:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def _start_masked(process: Any, method: str) -> None:
    """Starts a process that blocks `STOPPING` signals until it is ready for them."""
    # A daemonic process may have no children, lest they be orphaned. Ours end with it.
    ours = multiprocessing.current_process()
    is_daemon = ours.daemon
    # A fork server would block them for good.
    masks = sys.platform != "win32" and method != "forkserver"
    if method == "spawn" and masks:
        resource_tracker.ensure_running()  # Starting it would let them through again.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if masks else ()

    def restore() -> None:
        if masks:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        if is_daemon:
            ours.daemon = True

    try:
        if is_daemon:
            ours.daemon = False
        if masks:
            signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPPING)
        process.start()
        restore()
    except BaseException:
        restore()
        raise
