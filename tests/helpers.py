"""Comparing any loader with torch's, and small datasets to do it on."""

import contextlib
import dataclasses
import os
import random
import subprocess
import sys
import textwrap
import traceback
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker

# Where torch's data is doubtful, it must still be torch's.
_TRAPS = "DistributedSampler|Every worker gives|Each worker draws|.* since the persistent workers"


def assert_same(ours, theirs, where="batch"):
    """Equal types, dtypes, shapes and bits."""
    assert type(ours) is type(theirs), f"{where}: {type(ours)} is not {type(theirs)}"
    if isinstance(ours, torch.Tensor):
        for name in ("dtype", "shape", "layout", "device", "requires_grad"):
            assert getattr(ours, name) == getattr(theirs, name), f"{where}: {name}"
        assert _bits(ours) == _bits(theirs), where
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        assert ours.flags.writeable == theirs.flags.writeable, where
        assert np.array_equal(ours, theirs), where
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs), where
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, Sequence) and not isinstance(ours, str | bytes):
        assert len(ours) == len(theirs), f"{where}: {len(ours)} items, not {len(theirs)}"
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{place}]")
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs), where)
    else:
        assert ours == theirs, where


def _bits(tensor):
    tensor = tensor.detach().as_subclass(torch.Tensor) if not tensor.is_sparse else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def outcome(function, *arguments):
    """A result, or the type of the error."""
    try:
        return function(*arguments)
    except Exception as error:
        # Or torch's iterator would wait in a cycle for the collector, and take 5 s to shut down.
        traceback.clear_frames(error.__traceback__)
        return type(error)


def despite_timeouts(batches):
    """The rest of an iterator whose short `timeout` a busy machine may exceed."""
    rest = []
    while True:
        try:
            rest.append(next(batches))
        except StopIteration:
            return rest
        except RuntimeError as error:
            if "DataLoader timed out" not in str(error):
                raise


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def generator_states(loader):
    generators = [torch.default_generator, loader.generator]
    generators.append(getattr(loader.sampler, "generator", None))
    states = [g.get_state().numpy().tobytes() for g in generators if g is not None]
    numpy = np.random.get_state()
    return [*states, numpy[1].tobytes(), numpy[2], hash(random.getstate())]


def trace(loader, stops=(None, None), between=None):
    """What a training loop sees, when it draws between batches and leaves each epoch at a stop."""
    seen = []
    for epoch, stop in enumerate(stops):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        seen.append(generator_states(loader))
        step = 0
        while step != stop:
            if between is not None:
                between(loader, epoch, step)
            if (batch := outcome(next, batches)) is StopIteration:
                break
            seen.append(batch)
            step += 1
            seen.append(generator_states(loader))
            torch.rand(1), np.random.rand(), random.random()
            if loader.generator is not None:
                torch.rand(1, generator=loader.generator)
        seen.append(generator_states(loader))
    return seen


def assert_parity(
    arguments, stops=(None, None), between=None, *, level=None, compiled=False, **options
):
    """`arguments()` makes fresh arguments for each loader. `options` are for Stoker's alone.

    `compiled` asserts that a plan made every batch of the last epoch.
    """
    seed_everything(7)
    expected = trace(data.DataLoader(**arguments()), stops, between)
    seed_everything(7)
    with stoker.DataLoader(**arguments(), **options) as loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", _TRAPS, stoker.DataWarning)
        if level is not None:
            assert loader.explain().level == level, loader.explain()
        assert_same(trace(loader, stops, between), expected, "trace")
        if compiled:
            stats = loader.stats()
            assert (stats.fallbacks, stats.compiled_batches >= stats.batches) == ({}, True), stats
    return expected


class Computed:
    """A plain class, whose samples come from a function."""

    def __init__(self, size, sample):
        self.size, self.sample = size, sample

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.sample(index)


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = data.get_worker_info()
        return iter(self.samples(0 if info is None else info.id))

    def __repr__(self):
        return "Stream"


def image(index):
    """Large enough to travel in pooled memory."""
    return torch.full((3, 64, 64), float(index))


def mapping_at(address):
    """The fields of the line of /proc/self/maps that has an address."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(edge, 16) for edge in line.split()[0].split("-"))
            if low <= address < high:
                return line.split()
    raise AssertionError("not mapped")


def memory_of(tensor):
    """The name of the mapping that a tensor lies in."""
    return " ".join(mapping_at(tensor.data_ptr())[5:])


def is_pooled(tensor):
    return not tensor.untyped_storage().resizable() and not tensor.is_shared()


def forked(source):
    """A program whose workers are forked, whatever Python's default is."""
    start = "import multiprocessing\nmultiprocessing.set_start_method('fork')\n"
    return start + textwrap.dedent(source)


def with_fork(value):
    """A test's parameter that needs forked workers."""
    return pytest.param(value, marks=pytest.mark.fork)


def run_script(folder, source, *prefix, **environment):
    """Run a program in a process of its own, and return what it printed."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [*prefix, sys.executable, script],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def can_mount():
    command = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    with contextlib.suppress(OSError):
        return subprocess.run(command, capture_output=True).returncode == 0
    return False
