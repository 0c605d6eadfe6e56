"""Every example runs, and prints what it claims."""

import hashlib
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_samplers(run):
    printed = run("samplers.py")
    assert "own         [[0, 2, 4, 6], [1, 3, 5, 7]]" in printed
    assert "batches     [[0, 1, 2], [3, 4, 5]]" in printed
    assert len(printed.splitlines()) == 6


def test_padding(run):
    assert "lengths [3, 4, 1], padded [3, 4], hidden [1, 3, 16]" in run("padding.py")


def test_reproducible_workers(run):
    printed = run("reproducible_workers.py")
    assert printed == "same seed, same data: True\nanother seed, same data: False\n"


def test_resume(run):
    assert run("resume.py") == "5 batches were left, and they are the same: True\n"


def test_sharded_stream(run):
    assert run("sharded_stream.py") == "[0, 1]\n[10, 11]\n[2, 20]\n[12]\n[21, 22]\n"


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_cifar10(run, tmp_path, monkeypatch):
    cifar = pytest.importorskip("torchvision.datasets").CIFAR10
    (folder := tmp_path / cifar.base_folder).mkdir()

    def write(name, content):
        (folder / name).write_bytes(raw := pickle.dumps(content))
        return [name, hashlib.md5(raw).hexdigest()]

    pixels = np.random.default_rng(0).integers(256, size=(300, 3072), dtype=np.uint8)
    batch = write("data_batch_1", {"data": pixels, "labels": [n % 10 for n in range(300)]})
    meta = write("batches.meta", {"label_names": list("abcdefghij")})
    monkeypatch.setattr(cifar, "train_list", [batch])
    monkeypatch.setattr(cifar, "test_list", [])
    monkeypatch.setitem(cifar.meta, "md5", meta[1])
    assert "trained on 300 images in 3 batches" in run("cifar10.py", tmp_path)
