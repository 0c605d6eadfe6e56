"""What `FileGuard` holds back, and what it lets a script do."""

import io
import logging
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker.cli.file_guard import FileGuard

KEPT = Path("runs", "last.npy")


@pytest.fixture
def guard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    KEPT.parent.mkdir()
    KEPT.write_text("weights")
    original = io.open
    guard = FileGuard()
    guard.install()
    yield guard
    guard.uninstall()
    assert io.open is original


def replace_atomically():
    descriptor, name = tempfile.mkstemp(dir=".")
    os.close(descriptor)
    Path(name).replace(KEPT)


def log():
    handler = logging.FileHandler(KEPT)
    handler.emit(logging.makeLogRecord({"msg": "text"}))
    handler.close()


CHANGES = {
    "torch": lambda: torch.save(0, KEPT),
    "numpy": lambda: np.save(KEPT, [0]),
    "write": lambda: KEPT.write_text(""),
    "truncate": lambda: os.close(os.open(KEPT, os.O_WRONLY | os.O_TRUNC)),
    "copy": lambda: shutil.copyfile(__file__, KEPT),
    "unlink": lambda: KEPT.unlink(),
    "folder": lambda: (shutil.rmtree("runs"), Path("runs").mkdir()),
    "replace": replace_atomically,
    "log": log,
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_existing_file_is_kept(guard, change):
    CHANGES[change]()
    assert KEPT.read_text() == "weights"
    assert (len(guard.protected), os.listdir()) == (1, ["runs"])


def test_the_script_may_change_its_own_files(guard):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        (own := Path(folder, "split.txt")).write_text("first")
        own.write_text("second")
        assert own.rename("split.txt").read_text() == "second"
        torch.save(0, own)
    os.remove("split.txt")
    assert (guard.protected, os.listdir()) == ({}, ["runs"])


def test_a_renamed_file_stays_protected(guard):
    KEPT.rename("older.npy").write_text("")
    assert Path("older.npy").read_text() == "weights"


def test_no_file_is_created_or_moved_once_the_run_is_not_real(guard):
    guard.protects_new_files = True
    torch.save(0, "new.pt")
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write("weights")
    os.replace(file.name, "other.pt")
    KEPT.rename("older.npy")
    assert (os.listdir(), KEPT.read_text()) == (["runs"], "weights")
