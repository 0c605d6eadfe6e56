"""Keeping signals away from code that must not be cut short, such as the start of a process."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType


def existing(*names: str) -> list[signal.Signals]:
    """Returns those of the named signals that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


#: What terminals and schedulers send to ask a job to stop, or to save.
STOPPING = existing("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")


def call_uninterrupted(function: Callable[..., object], *arguments: object) -> None:
    """Calls a function, and defers the Python handlers of `STOPPING` signals until it returns.

    A signal mask cannot do this, as any other thread may receive the signal. And Python discards
    what a handler raises inside an at-fork hook.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {n: handler for n in STOPPING if callable(handler := signal.getsignal(n))}
    arrived: list[int] = []
    owner = os.getpid()

    def defer(number: int, frame: FrameType | None) -> None:
        if os.getpid() == owner:
            arrived.append(number)
        else:  # Another thread has forked meanwhile.
            handlers[number](number, frame)

    def restore() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)

    try:
        try:
            for number in handlers:
                signal.signal(number, defer)
            function(*arguments)
        finally:
            restore()
    except BaseException:
        restore()  # A handler that was already back may have interrupted the first attempt.
        raise
    finally:
        for number in arrived:
            handlers[number](number, sys._getframe(1))
