"""Casts and arithmetic on large samples are done in the batch itself, with torch's bits."""

import random

import numpy as np
import pytest
import torch

from stoker.planning.programs.rowwise import RowWise
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, assert_compiled, define

pytestmark = pytest.mark.parity

RNG = np.random.default_rng(0)
BYTES = RNG.integers(0, 256, (SIZE, 72, 80, 3), dtype=np.uint8)
DATA = dict(
    bytes=BYTES,
    shorts=RNG.integers(-(2**15), 2**15, (SIZE, 20000), dtype=np.int16),
    ints=torch.from_numpy(RNG.integers(-(2**31), 2**31, (SIZE, 3, 72, 80), dtype=np.int32)),
    doubles=RNG.normal(size=(SIZE, 72, 80, 3)),
    floats=torch.from_numpy(RNG.normal(size=(SIZE, 3, 72, 80))).float(),
    mean=torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1),
    shades=np.array([0.2, 0.3, 0.7], np.float32),
)


def of_arrays(sample):
    reason = "arithmetic on arrays is compiled from NumPy 2 on"
    return pytest.param(sample, marks=pytest.mark.skipif(np.__version__[:2] == "1.", reason=reason))


@pytest.fixture
def fused(monkeypatch):
    """Fails the test unless the rows of a whole batch were made in place."""
    counts, make = [], RowWise.as_tensor
    monkeypatch.setattr(RowWise, "as_tensor", lambda rows: counts.append(rows.count) or make(rows))
    yield
    assert 12 in counts


@pytest.mark.parametrize(
    "sample",
    [
        "(torch.from_numpy(self.bytes[i]).permute(2, 0, 1).float() / 255 - self.mean) / self.mean",
        "torch.from_numpy(self.bytes[i]).permute(2, 0, 1) / 255",
        of_arrays("torch.tensor(self.bytes[i] / 255.0, dtype=torch.float32).permute(2, 0, 1)"),
        "torch.FloatTensor(self.doubles[i]).unsqueeze(0)",
        of_arrays("(self.bytes[i].astype(np.float32) * self.shades).transpose(2, 0, 1) - 0.1"),
        of_arrays("(self.bytes[i] / 127.5 - 1).astype('float32').reshape(-1)"),
        "torch.as_tensor(self.shorts[i, 100:]).double() * 3e-5",
        "self.ints[i] * 0.1",
        "self.ints[i].float().double()",
        "(3 * self.floats[i] + 1).view(3, -1), self.floats[i]",
        "self.floats[i].permute(1, 2, 0) / 3",
    ],
)
@pytest.mark.usefixtures("fused")
def test_large_samples(sample):
    assert_compiled(define(f"return {sample}", **DATA), shuffle=True)


@pytest.mark.usefixtures("fused")
def test_threads_stand_in_for_workers():
    assert_compiled(define("return self.floats[i] * 2", **DATA), workers=2)


@pytest.mark.usefixtures("fused")
def test_a_value_that_is_returned_and_computed_with():
    body = "x = self.floats[i] / 3\nreturn x, x - 1, x"
    assert_compiled(define(body, **DATA))


@pytest.mark.usefixtures("fused")
def test_random_chains():
    draw = random.Random(0)
    operands = ["3", "0.1", "-7.3e5", "255", "1e-3", "self.mean"]
    for _ in range(12):
        sample = draw.choice(["self.floats[i]", "self.ints[i].float()"])
        for _ in range(draw.randint(1, 4)):
            sample = f"({sample} {draw.choice('+-*/')} {draw.choice(operands)})"
        assert_compiled(define(f"return {sample}", **DATA))


@pytest.mark.parametrize(
    "sample",
    [
        "self.floats[i] / 0",
        "self.floats[i] * 1e300",
        "1 - self.floats[i]",
        "self.ints[i] * 3",
        "(self.floats[i] * 2)[0]",
        "self.floats[i] * 2 + self.floats[i]",
        "self.bytes[i] * self.shades",
        "torch.from_numpy(self.bytes[i]).float() * self.mean",
    ],
)
def test_what_cannot_be_fused(sample):
    dataset = define(f"return {sample}", **DATA)
    assert_parity(lambda: dict(dataset=dataset, batch_size=12), level=None)
