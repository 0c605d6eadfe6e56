import numpy as np
import pytest
import torch

from stoker.planning.caching.snapshots import Snapshot, Unstorable, load
from tests.helpers import assert_same


def copied(value, held=()):
    description, parts = Snapshot(value, {}, [*held], any_object=False).frozen()
    return load(description, memoryview(b"".join(parts)), None)


def array():
    return np.arange(120, dtype="f4").reshape(4, 5, 6)


VIEWS = ["x", "x[1:3]", "x[:, 2]", "x[1, 2, 3:4]", "x[..., ::2]", "x[:0]", "x.swapaxes(0, 2)"]


@pytest.mark.parametrize("view", [*VIEWS, "x[::-1, :, ::-2]", "np.broadcast_to(x[0], (2, 5, 6))"])
def test_an_array_keeps_its_bits_and_strides(view):
    original = eval(view, {"x": array(), "np": np})
    copy = copied(original)
    assert_same(copy, original)
    assert not copy.size or copy.strides == original.strides
    assert not np.shares_memory(copy, original)


@pytest.mark.parametrize("view", [*VIEWS, "x[1, 2, 3]", "x[0].expand(2, 5, 6)", "x.bfloat16()[1]"])
def test_a_tensor_keeps_its_bits_strides_and_alignment(view):
    original = eval(view, {"x": torch.tensor(array())})
    copy = copied(original)
    assert_same(copy, original)
    assert copy.stride() == original.stride()
    assert not copy.numel() or (copy.data_ptr() - original.data_ptr()) % 64 == 0


def test_values_that_shared_memory_still_do():
    x = array()
    whole, again, row, tensor, apart = copied([x, x, x[1], torch.from_numpy(x[1:]), x + 0])
    row[0, 0] = -1
    assert whole is again
    assert (whole[1, 0, 0], tensor[0, 0, 0], apart[1, 0, 0]) == (-1, -1, 30)


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA", "I;16", "F", "P"])
def test_an_image_keeps_its_pixels_and_info(mode):
    pillow = pytest.importorskip("PIL.Image")
    image = pillow.fromarray(array()[0].astype("u1")).convert(mode).copy()
    image.info["dpi"] = 1, 2
    first, second = copied([image, image])
    assert first == image
    assert first is second


def test_what_would_not_come_back_is_refused():
    x = array()
    for value in (x[1], torch.from_numpy(x), iter([]), torch.ones(1, requires_grad=True), object()):
        with pytest.raises(Unstorable):
            copied(value, held=[x])
