"""`FileGuard`, which keeps a script from overwriting or removing the user's files."""

import builtins
import contextlib
import functools
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stoker._types import UserObject


class FileGuard:
    """Replaces `open`, `torch.save`, and the functions that remove and rename files.

    A write to a protected file is discarded, and its removal is skipped. At first, every file that
    the script has not created is protected. Native code and other programs are not covered.
    """

    def __init__(self) -> None:
        self._is_installed = False
        self._undo = contextlib.ExitStack()
        #: Set once the script's results are no longer those of a real run.
        self.protects_new_files = False
        #: The files that would have been changed, in order.
        self.protected: dict[str, None] = {}
        self._created: set[str] = set()

    def install(self) -> None:
        """Replaces the functions."""
        self._is_installed = True
        replacements: list[tuple[UserObject, str, Callable[..., UserObject]]] = [
            (builtins, "open", self._open),
            (io, "open", self._open),
            (os, "open", self._open_descriptor),
            (torch, "save", self._save),
            (os, "remove", self._remove),
            (os, "unlink", self._remove),
            (os, "rename", self._rename),
            (os, "replace", self._rename),
            (os, "mkdir", self._make_folder),
            (shutil, "rmtree", self._remove_folder),
        ]
        # Python 3.10's `Path` has its own references to them.
        if accessor := getattr(Path, "_accessor", None):
            replacements += [
                (accessor, "open", self._open),
                (accessor, "unlink", self._remove),
                (accessor, "rename", self._rename),
                (accessor, "replace", self._rename),
                (accessor, "mkdir", self._make_folder),
            ]
        for owner, name, replacement in replacements:
            original = getattr(owner, name)
            self._undo.callback(setattr, owner, name, original)
            guarded = functools.partial(replacement, original)
            setattr(owner, name, functools.update_wrapper(guarded, original))

    def uninstall(self) -> None:
        """Puts the functions back, so that the planner and the timings see the real ones."""
        self._is_installed = False
        self._undo.close()

    def _absolute(self, file: UserObject) -> str | None:
        """Returns the path of `file`, or None if the guard leaves it alone."""
        if not self._is_installed or not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.realpath(os.fsdecode(file))
        return None if path.endswith(".lock") or "__pycache__" in path else path

    def _protects(self, file: UserObject) -> bool:
        """Returns whether `file` must not be changed. If it may be created, notes that."""
        if (path := self._absolute(file)) is None:
            return False
        if os.path.exists(path):
            is_protected = os.path.isfile(path) and path not in self._created
        else:
            is_protected = self.protects_new_files
        if is_protected:
            self.protected[path] = None
        elif not os.path.exists(path):
            self._created.add(path)
        return is_protected

    def _open(self, original: Any, /, file: Any, mode: str = "r", *rest: Any, **more: Any) -> Any:
        is_written = "w" in mode or "a" in mode
        # With an opener, as in `tempfile`, the path may not be that of the file.
        if is_written and more.get("opener") is None and self._protects(file):
            file = os.devnull
        return original(file, mode, *rest, **more)

    def _open_descriptor(
        self, original: Any, /, path: Any, flags: int, *rest: Any, **more: Any
    ) -> Any:
        if flags & os.O_EXCL:
            descriptor = original(path, flags, *rest, **more)
            self._created.add(os.path.realpath(os.fsdecode(path)))
            return descriptor
        if flags & (os.O_TRUNC | os.O_APPEND) and self._protects(path):
            path = os.devnull
        return original(path, flags, *rest, **more)

    def _save(self, original: Any, /, obj: Any, f: Any, *rest: Any, **more: Any) -> None:
        if not self._protects(f):
            original(obj, f, *rest, **more)

    def _remove(self, original: Any, /, path: Any, **more: Any) -> None:
        # `rmtree` passes `dir_fd`, and has been checked as a whole.
        if more.get("dir_fd") is not None or not self._protects(path):
            original(path, **more)

    def _rename(self, original: Any, /, src: Any, dst: Any, **more: Any) -> None:
        if self._protects(dst):
            if self._absolute(src) in self._created and os.path.isfile(src):
                os.remove(src)
        elif self.protects_new_files and self._protects(src):
            return
        else:
            is_ours = self._absolute(src) in self._created
            original(src, dst, **more)
            if not is_ours:
                self._created.discard(self._absolute(dst))

    def _remove_folder(self, original: Any, /, path: Any, *rest: Any, **more: Any) -> None:
        folder = self._absolute(path)
        files = Path(folder).rglob("*") if folder and folder not in self._created else ()
        if folder and any(file.is_file() and str(file) not in self._created for file in files):
            self.protected[folder] = None
        else:
            original(path, *rest, **more)

    def _make_folder(self, original: Any, /, path: Any, *rest: Any, **more: Any) -> None:
        folder = self._absolute(path)
        if folder not in self.protected:  # Otherwise the script believes that it has removed it.
            original(path, *rest, **more)
            if folder is not None:
                self._created.add(folder)
