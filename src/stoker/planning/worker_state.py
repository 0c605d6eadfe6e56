"""The process-wide settings that forked workers would have kept, for a plan that replaces them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.diagnostics.data_warnings import warn
from stoker.fetching.collation import Collate
from stoker.fetching.fetchers import Fetcher
from stoker.planning.patches import LibraryCode

_LATE_CHANGE = (
    "The default dtype, default_collate_fn_map, a function or a global was changed after the "
    "loader's workers started. A batch that could not be compiled was made in the training "
    "process, which sees the change where torch's workers would not. Make the change before "
    "iterating, or pass optimize=False."
)


class WorkerState:
    """The default dtype, collation table and library functions, as they are when a plan is bound.

    A batch that is made on the main thread gets them back while it is made. Another thread cannot
    change them without disturbing the training loop. So compiled code there is given `dtype` and
    `collate` explicitly, and a batch that needs the dataset's own code warns.
    """

    def __init__(self, code: LibraryCode, is_snapshot_current: Callable[[], bool]) -> None:
        """`is_snapshot_current` says if the globals and classes that the plan read are the same."""
        self._is_snapshot_current = is_snapshot_current
        self.dtype = torch.get_default_dtype()
        self._table = _torch.collate_fn_map.copy()
        self._numpy_errors: dict[str, Any] = dict(np.geterr())
        self._code = code
        self._has_warned = False

    def is_current(self) -> bool:
        return (
            torch.get_default_dtype() is self.dtype
            and self._table == _torch.collate_fn_map
            and self._code.is_unchanged()
        )

    def suits_own_code(self) -> bool:
        """Returns whether the dataset's own code would still do what it would in a worker."""
        return self.is_current() and self._is_snapshot_current()

    def collate(self, default: Collate) -> Collate:
        """`default`, or if torch's table has been edited, collation by the table as it was."""
        if self._table == _torch.collate_fn_map:
            return default
        return functools.partial(_torch.collate, collate_fn_map=self._table)

    def applied_to(self, fetch: Fetcher) -> Fetcher:
        """`fetch`, under these settings wherever they can be restored."""

        def fetch_as_worker(indices: Any) -> Any:
            if self.is_current() and not _torch.function_modes():
                return fetch(indices)
            with _torch.without_function_modes(), self._restored():
                return fetch(indices)

        return fetch_as_worker

    def run_as_written(self, fetch: Fetcher, indices: Any) -> Any:
        """Call `fetch`, which runs the dataset's own code. Warns of a setting not restored."""
        with _torch.without_function_modes(), self._restored(), np.errstate(**self._numpy_errors):
            self.warn_of_change()
            return fetch(indices)

    def warn_of_change(self) -> None:
        """Warns, once, if code that runs as written would not do what it would in a worker."""
        if not self._has_warned and not self.suits_own_code():
            self._has_warned = True
            warn("late-change", _LATE_CHANGE)

    @contextlib.contextmanager
    def _restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread() and not self.is_current():
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.dtype)
                undo.callback(_set_table, _torch.collate_fn_map.copy())
                _set_table(self._table)
                undo.enter_context(self._code.restored())
            yield


def _set_table(entries: dict[Any, Any]) -> None:
    if entries != _torch.collate_fn_map:
        _torch.collate_fn_map.clear()
        _torch.collate_fn_map.update(entries)
