"""`File`: reading a range of bytes from the local disk or through fsspec, with retries."""

import io
import os
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import fsspec

T = TypeVar("T")

# Seconds to wait before each further attempt.
_PAUSES = (0.02, 0.1, 0.25, 0.5, 1, 2, 4, 8)
_HTTP_TIMEOUT = 30
_LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError)
_LASTING_ERRORS += (TypeError, ValueError)  # type: ignore[assignment]
# The keys under which fsspec's file systems say that a file has been written again.
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "last_modified", "generation")
_VERSION_KEYS += ("blob_id", "mtime", "created")  # type: ignore[assignment]
# How much of each end of a remote file stands for its version, if it has none of those keys.
_SAMPLED_BYTES = 16 << 10

# A forked child must neither use nor close its parent's connections. fsspec makes it new file
# systems, and these references keep the inherited ones from being finalised.
_file_systems: dict[int, Any] = {}


class ReadError(OSError):
    """A file's bytes could not be had, which says nothing of whether they are sound."""


class File(NamedTuple):
    """A file as it was when it was found. It holds no connection, so any process may use it."""

    #: The absolute path of a local file, or else its URL.
    name: str
    size: int
    #: What tells it from an earlier file of that name and size, such as its times or its ETag.
    version: str
    #: For a file that is not local: a URL of its file system, its path there, and the options.
    remote: tuple[str, str, dict[str, Any]] | None

    def read(self, start: int, stop: int) -> bytes:
        """Returns the bytes from `start` to `stop`, or to the end. Raises `ReadError`."""
        size = min(stop, self.size) - start
        if size <= 0:
            return b""
        try:
            if self.remote is None:
                return self._read_local(start, size)
            return retried(lambda: self._read_remote(start, size))
        except Exception as error:
            raise ReadError(f"cannot read {self.name}: {reason_of(error)}") from error

    def open(self, buffer_size: int = 0) -> Any:
        """Returns a binary file object that reads through `read`."""
        return io.BufferedReader(_Reader(self), buffer_size) if buffer_size else _Reader(self)

    def _read_local(self, start: int, size: int) -> bytes:
        with open(self.name, "rb", buffering=512) as stream:
            status = os.fstat(stream.fileno())
            # Not the status time, as a `chmod` or a new hard link must not end a run.
            if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version.split()[0]):
                raise ValueError(
                    "it has changed since the dataset was made. Make the dataset again, once "
                    "nothing writes to its files."
                )
            stream.seek(start)
            return stream.read(size)

    def _read_remote(self, start: int, size: int) -> bytes:
        assert self.remote is not None
        url, path, options = self.remote
        data: bytes = file_system(url, options)[0].cat_file(path, start=start, end=start + size)
        if len(data) > size:
            raise ValueError(
                "its server does not answer requests for a range of bytes. Use one that does, or "
                "download the files."
            )
        if len(data) < size:
            raise ConnectionError(f"{len(data):,} bytes came of {size:,}. Has the file changed?")
        return data


class _Reader(io.RawIOBase):
    """A `File` with a position."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(
            self._position, self._file.size if size < 0 else self._position + size
        )
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def local_file(path: str) -> File:
    """Returns the local file at an absolute path."""
    status = os.stat(path)
    # Archives and copying tools set the time of modification, but cannot set the status time.
    return File(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}", None)


def remote_file(url: str, path: str, options: dict[str, Any]) -> File:
    """Returns the file at `path` in the file system of `url`."""
    system, _ = file_system(url, options)
    name = "::".join([system.unstrip_protocol(path), *url.split("::")[1:]])
    if "::" in url and "://" not in url.partition("::")[0]:  # A cache in front of another.
        name = f"{url.rpartition('://')[0]}://{path.rpartition('://')[2]}"
    info = retried(lambda: system.info(path))
    if info.get("size") is None:
        raise ReadError(
            f"cannot read {name}: its server does not give its size, so it cannot be read at an "
            "offset. Download the files."
        )
    version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
    file = File(name, info["size"], version, (url, path, options))
    if version:
        return file
    last = max(file.size - _SAMPLED_BYTES, _SAMPLED_BYTES)
    ends = file.read(0, _SAMPLED_BYTES) + file.read(last, file.size)
    return file._replace(version=f"{zlib.crc32(ends):08x}")


def file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """Returns this process's file system for a URL, and the path in it."""
    if url.startswith(("http://", "https://")):
        import aiohttp

        # aiohttp's default waits five minutes for a silent server, and fails any longer download.
        timeout = aiohttp.ClientTimeout(sock_connect=_HTTP_TIMEOUT, sock_read=_HTTP_TIMEOUT)
        client = {"timeout": timeout, **options.get("client_kwargs", {})}
        options = {**options, "client_kwargs": client}
    system, path = fsspec.core.url_to_fs(url, **options)
    if system.async_impl:
        _file_systems[id(system)] = system
    return system, path


def retried(request: Callable[[], T]) -> T:
    """Makes a request, and again after a failure that may pass, such as a timeout or a 503."""
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            if not (_may_pass(error) and threading.main_thread().is_alive()):
                raise
        time.sleep(pause)
    return request()


def reason_of(error: BaseException) -> str:
    """Returns an error as one line of text."""
    error = _underlying(error)
    text = " ".join(str(error).split())
    is_ours = type(error) is ValueError or type(error).__module__.startswith("stoker.")
    return text if is_ours else f"{type(error).__name__}: {text}".rstrip(": ")


def _underlying(error: BaseException) -> BaseException:
    # fsspec reports any failure to get an HTTP file's size as a file that is not found.
    return error.__cause__ or error if isinstance(error, FileNotFoundError) else error


def _may_pass(error: BaseException) -> bool:
    error = _underlying(error)
    if isinstance(status := getattr(error, "status", None), int):
        return status >= 500 or status in (408, 429)
    return not isinstance(error, _LASTING_ERRORS)
