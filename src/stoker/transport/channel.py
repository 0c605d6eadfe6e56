"""`Channel`: framed messages and file descriptors over one worker's socket."""

import contextlib
import errno
import os
import selectors
import socket
import struct
from collections import deque
from collections.abc import Callable

# Not epoll, whose descriptor a forked child would share.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

#: Seconds between two checks on a process whose exit cannot be waited for.
POLL_INTERVAL = 0.2

_LENGTH = struct.Struct("<Q")
_QUIET = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a socket. A closed peer is a `ConnectionError`.

    A worker's end blocks. The main process's end never blocks on a write, or each could wait for
    the other to read: what does not fit stays in the backlog until `flush`.
    """

    def __init__(self, end: socket.socket, *, blocking: bool) -> None:
        end.setblocking(blocking)
        end.set_inheritable(False)
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        if end.family in (socket.AF_INET, socket.AF_INET6):  # Windows makes its pairs of these.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = end
        self.backlog: deque[memoryview] = deque()
        #: Another process may hold the peer's end open after it has died. So its death is told by
        #: a descriptor that becomes readable, or else by a function.
        self.peer_exit: int | None = None
        self.has_peer_exited: Callable[[], bool] = lambda: False

    def send(self, message: bytes) -> None:
        """Queues a message, and writes as much of the backlog as the socket takes."""
        self.queue(message)
        self.flush()

    def queue(self, message: bytes) -> None:
        """Adds a message to the backlog."""
        self.backlog.append(memoryview(_LENGTH.pack(len(message)) + message))

    def flush(self) -> None:
        """Writes as much of the backlog as the socket takes."""
        backlog = self.backlog
        while backlog:
            try:
                sent = self.socket.send(backlog[0], _QUIET)
            except BlockingIOError:
                return
            if sent == len(backlog[0]):
                backlog.popleft()
            else:
                backlog[0] = backlog[0][sent:]

    def receive(self) -> bytes | bytearray | None:
        """Returns the next message. An end that does not block returns None if none has begun."""
        try:
            start = self.socket.recv(_LENGTH.size)
        except BlockingIOError:
            return None
        if len(start) < _LENGTH.size:
            start += self._read(_LENGTH.size - len(start))
        return self._read(_LENGTH.unpack(start)[0])

    def send_descriptor(self, descriptor: int) -> bool:
        """Sends a descriptor, or returns False if too many are in transit."""
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            self.socket.sendmsg([b"\1"], [rights], _QUIET)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            self.socket.sendall(b"\0", _QUIET)
            return False
        return True

    def receive_descriptor(self) -> int | None:
        """Returns the descriptor that `send_descriptor` sent, or None if it could not."""
        self._await_more()
        marker, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not marker:
            raise ConnectionResetError
        if marker == b"\1" and not descriptors:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return descriptors[0] if descriptors else None

    def hang_up(self) -> None:
        """Shuts the socket down, even if other processes have inherited it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytearray:
        message = bytearray(size)
        rest = memoryview(message)
        while rest:
            try:
                count = self.socket.recv_into(rest)
            except BlockingIOError:
                self._await_more()
                continue
            if not count:
                raise ConnectionResetError
            rest = rest[count:]
        return message

    def _await_more(self) -> None:
        with Selector() as selector:
            ours = selector.register(self.socket, selectors.EVENT_READ)
            if self.peer_exit is not None:
                selector.register(self.peer_exit, selectors.EVENT_READ)
            while not (events := selector.select(POLL_INTERVAL)) and not self.has_peer_exited():
                pass
            if all(key is not ours for key, _ in events or selector.select(0)):
                raise ConnectionResetError
