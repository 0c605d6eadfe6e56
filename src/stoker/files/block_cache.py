"""`BlockCache`, through which a dataset's workers read each block once between them.

    sampler ──the blocks it is at──▶ temporary folder ◀──the first to need a block── worker
    (main process)                   a file for each   ───mapped by all the others──▶ worker

Every batch has rows of most of a window's blocks, so every worker needs them all. The first to need
one reads and decodes it under a lock, and leaves it in the folder as an Arrow file. The sampler
leaves a list of the blocks that come next, which the workers' threads fetch ahead. Nothing in the
folder decides what a row is: if it is lost or full, blocks are only read more often.
"""

import contextlib
import json
import multiprocessing.util
import os
import shutil
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import psutil
import pyarrow as pa
from filelock import FileLock

from stoker.forking.hooks import no_fork, register_fork_reset

T_co = TypeVar("T_co", covariant=True)

_REMOTE_THREADS = 8
# How many blocks are fetched ahead of a reader that goes through remote files in order.
_BLOCKS_IN_ORDER = 4
_MAX_SPARE_BLOCKS = 256
_SPARE_BYTES = 16 << 20
_PLAN = "plan.json"


class BlockSource(Protocol[T_co]):
    """Reads numbered blocks."""

    @property
    def is_remote(self) -> bool:
        """Whether any block comes from a file that is not local."""

    def is_shared(self, block: int) -> bool:
        """Returns whether the block exists, and is read as a whole."""

    def read_block(self, block: int) -> pa.Table:
        """Reads a block that is shared."""

    def open_block(self, block: int, table: pa.Table | None) -> T_co:
        """Returns what a process keeps of a block, given its table if it is shared."""


class _Limit(NamedTuple):
    """The newest `blocks` are kept, and older ones while all fit into `size` bytes."""

    blocks: int
    size: int

    def surplus(self, oldest_first: list[tuple[Any, int]]) -> Iterable[Any]:
        """Yields those to drop, given each one with its size."""
        total = 0
        for count, (block, size) in enumerate(reversed(oldest_first), 1):
            total += size
            if count > self.blocks and (total > self.size or count > _MAX_SPARE_BLOCKS):
                yield block


# For blocks that no `ShardSampler` has announced.
_UNPLANNED = _Limit(4, 512 << 20)


class _Plan(NamedTuple):
    """The blocks of the sampler's last, current and next windows, and the most in any window."""

    before: list[int]
    now: list[int]
    later: list[int]
    most: int


class _Lease:
    """Keeps the folders that a cache has made, until the cache and its threads have let go."""


class BlockCache(Generic[T_co]):
    """The open blocks of one source in this process, over a folder that its copies share."""

    def __init__(self, source: BlockSource[T_co]) -> None:
        self._source = source
        self._lease = _Lease()
        self._folder = self._new_folder()
        self._announced = _Plan([], [], [], 0)
        self._start()
        if source.is_shared(0):
            # pyarrow imports pandas, if it can, at first use. Each forked worker would do so again.
            pa.array([0]).to_numpy()

    def _start(self) -> None:
        self._open: dict[int, tuple[T_co, int]] = {}
        self.reset_after_fork()
        register_fork_reset(self)

    def reset_after_fork(self) -> None:
        """Drops the parent's threads and its list for them."""
        self._wanted: list[int] = []
        self._queue: deque[tuple[int, Path, _Limit]] = deque()
        self._threads: list[threading.Thread] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_source", "_folder", "_announced")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lease=_Lease())
        self._start()

    def __del__(self) -> None:
        vars(self).get("_queue", []).clear()

    def get(self, block: int) -> T_co:
        """Returns an open block."""
        entry = self._open.get(block)
        return self._load(block) if entry is None else entry[0]

    def expect(self, now: list[int], later: list[int]) -> None:
        """Tells every process which blocks are about to be read, and which after those."""
        last = self._announced
        if (now, later) != (last.now, last.later):
            self._announced = _Plan(last.now, now, later, max(last.most, len(now)))
            with contextlib.suppress(OSError):
                text = json.dumps(self._announced).encode()
                _write(self._live_folder() / _PLAN, lambda sink: sink.write(text))

    def _load(self, block: int) -> T_co:
        source = self._source
        folder = self._live_folder()
        plan = _Plan([], [], [], 0)
        with contextlib.suppress(OSError):
            plan = _Plan(*json.loads((folder / _PLAN).read_bytes()))
        mapped = stored = _UNPLANNED
        wanted = plan.now + plan.later if source.is_remote else plan.now
        if block in plan.before + plan.now + plan.later:
            mapped = _Limit(plan.most + 2, 0)
            # The workers are at most a window apart, unless windows are tiny.
            stored = _Limit((3 if source.is_remote else 2) * plan.most + 2, _SPARE_BYTES)
        elif source.is_remote and not wanted and block - 1 in self._open:
            wanted = list(range(block + 1, block + 1 + _BLOCKS_IN_ORDER))
            stored = _UNPLANNED._replace(blocks=_UNPLANNED.blocks + _BLOCKS_IN_ORDER)
        self._fetch_ahead(wanted, folder, stored)
        table = _shared_table(source, block, folder, stored) if source.is_shared(block) else None
        opened = source.open_block(block, table)
        self._open[block] = opened, 0 if table is None else table.get_total_buffer_size()
        for old in mapped.surplus([(key, size) for key, (_, size) in self._open.copy().items()]):
            self._open.pop(old, None)
        return opened

    def _fetch_ahead(self, wanted: list[int], folder: Path, limit: _Limit) -> None:
        if wanted == self._wanted:
            return
        self._wanted = wanted
        self._queue.clear()
        self._queue += [(block, folder, limit) for block in wanted if self._source.is_shared(block)]
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        count = min(_REMOTE_THREADS if self._source.is_remote else 1, len(self._queue))
        for _ in range(count - len(self._threads)):
            # Not a daemon, as Python cannot end one safely inside pyarrow.
            arguments = self._source, self._queue, self._lease
            thread = threading.Thread(None, _fetch, "stoker-blocks", arguments, daemon=False)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads.append(thread)

    def _live_folder(self) -> Path:
        """Returns the folder. A copy on another machine, or whose original is gone, makes one."""
        if not self._folder.is_dir():
            self._folder = self._new_folder()
        return self._folder

    def _new_folder(self) -> Path:
        prefix = f"stoker-blocks-{socket.gethostname()}-"
        for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            owner = folder.name.removeprefix(prefix).partition(".")[0]
            if owner.isdigit() and not psutil.pid_exists(int(owner)):  # It was killed.
                shutil.rmtree(folder, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}."))
        # Unlike `weakref.finalize`, this runs in no forked child, and also at a worker's exit.
        # A negative priority waits for the workers, which would make the folder again.
        multiprocessing.util.Finalize(self._lease, shutil.rmtree, (folder, True), exitpriority=-1)
        return folder


def _fetch(source: BlockSource[Any], queue: deque[tuple[int, Path, _Limit]], _: _Lease) -> None:
    """Stores the queued blocks that no other process is storing, until there are none."""
    while queue and threading.main_thread().is_alive():
        # Whoever needs a block that fails here reads it again, and gets the error.
        with no_fork(may_be_stuck=True), contextlib.suppress(Exception):
            block, folder, limit = queue.popleft()
            path = folder / f"{block}.arrow"
            if folder.is_dir() and not path.exists():
                with FileLock(path.with_suffix(".lock"), timeout=0):
                    if not path.exists():
                        _store(source.read_block(block), path, limit)


def _shared_table(source: BlockSource[Any], block: int, folder: Path, limit: _Limit) -> pa.Table:
    """Returns a block from the folder, and puts it there first if no other process has."""
    path = folder / f"{block}.arrow"
    if (mapped := _map(path)) is not None:
        return mapped
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock")).acquire(poll_interval=0.004))
        if (mapped := _map(path)) is not None:
            return mapped
        table = source.read_block(block)
        with contextlib.suppress(OSError):
            _store(table, path, limit)
    return table if (mapped := _map(path)) is None else mapped


def _map(path: Path) -> pa.Table | None:
    with contextlib.suppress(OSError), pa.memory_map(str(path)) as file:
        os.utime(path)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(file, options=options).read_all()
    return None


def _store(table: pa.Table, path: Path, limit: _Limit) -> None:
    """Writes a block to the folder, and removes those that have been unused for longest."""

    def write_table(sink: Any) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    _write(path, write_table)
    blocks = []
    for entry in os.scandir(path.parent):
        if entry.name.endswith(".arrow"):
            with contextlib.suppress(FileNotFoundError):
                blocks.append((entry.stat().st_mtime_ns, entry.path, entry.stat().st_size))
    for old in limit.surplus([(name, size) for _, name, size in sorted(blocks)]):
        Path(old).unlink(missing_ok=True)
        Path(old).with_suffix(".lock").unlink(missing_ok=True)


def _write(path: Path, write: Any) -> None:
    """Calls `write` with a file that gets the name `path` once it is whole."""
    unfinished = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        with pa.OSFile(str(unfinished), "wb") as sink:
            write(sink)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
