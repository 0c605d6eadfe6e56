"""The kernels against Pillow itself."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F

from stoker.kernels import colour, output
from stoker.planning.vision import rounding
from stoker.planning.vision.images import Images
from stoker.planning.vision.lookup import Lookup
from stoker.planning.vision.operations.resizing import Resizer
from tests.helpers import can_mount, run_script
from tests.planning.vision.samples import noise

SIDES = st.integers(1, 40) | st.integers(1, 700)
METHODS = [InterpolationMode[name] for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")]


@pytest.mark.skipif(os.environ["NUMBA_BOUNDSCHECK"] != "1", reason="bounds checks are off")
def test_bounds_are_checked_here():
    with pytest.raises(IndexError):
        output.unpack(np.zeros(3, np.uint32), 3, np.empty(12, np.uint8))
    with pytest.raises(IndexError):  # The last lane of a vector.
        output.unpack(np.zeros(8, np.uint32), 3, np.empty(23, np.uint8))


@settings(max_examples=300)
@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(METHODS))
def test_resizing(height, width, new_height, new_width, method):
    pixels, transform = noise(height, width, 3), transforms.Resize((new_height, new_width), method)
    Resizer(METHODS.index(method)).resize(images := Images.of_array(pixels), new_height, new_width)
    assert np.array_equal(images.to_array()[0], transform(Image.fromarray(pixels)))


@pytest.mark.parametrize(
    ("step", "adjust", "factor"),
    [
        (colour.HUE, F.adjust_hue, -0.2137),
        (colour.SATURATION, F.adjust_saturation, 1.3719),
        (colour.CONTRAST, F.adjust_contrast, 0.6173),
    ],
)
def test_every_colour(step, adjust, factor):
    pixels = np.arange(1 << 24, dtype=np.uint32).reshape(1, -1)
    expected = adjust(Image.frombytes("RGB", (4096, 4096), pixels, "raw", "RGBX"), factor)
    if step == colour.HUE:
        colour.turn_hue(pixels, np.array([step]), np.array([factor]))
    else:
        colour.enhance(
            pixels, np.array([step]), np.array([factor]), rounding.of_pillow() == "fused"
        )
    assert Image.frombytes("RGB", (4096, 4096), pixels, "raw", "RGBX") == expected


@pytest.mark.parametrize("factor", [0.6, 1.1])
def test_blending_with_either_rounding(factor):
    pixels = np.arange(0, 1 << 24, 97, dtype=np.uint32)
    image = Image.frombytes("RGB", (len(pixels), 1), pixels, "raw", "RGBX")
    grey, blends = np.asarray(image.convert("L"))[..., None], {}
    for kind in ("separate", "fused"):
        blends[kind] = pixels.reshape(1, -1).copy()
        steps = np.array([colour.SATURATION])
        colour.enhance(blends[kind], steps, np.array([factor]), kind == "fused")
        expected = rounding.blend(grey, np.asarray(image), factor, kind)
        assert np.array_equal(blends[kind].view(np.uint8).reshape(1, -1, 4)[..., :3], expected)
    assert not np.array_equal(*blends.values())


@pytest.mark.parametrize("kind", ["separate", "fused", None])
def test_pillows_rounding_is_recognised(kind, monkeypatch):
    def blend(base, value, factor):
        blended = rounding.blend(np.asarray(base), np.asarray(value), factor, kind or "fused")
        blended[7, 7] += kind is None
        return blended

    monkeypatch.setattr(Image, "blend", blend)
    assert rounding.of_pillow.__wrapped__() == kind


PROGRAM = """
    import numpy as np
    from stoker.kernels import colour

    colour.to_grey(pixels := np.array([[255]], np.uint32))
    print(pixels[0, 0] & 255, sum(colour.to_grey.built.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_kernel_is_compiled_once_a_machine(tmp_path):
    settings = {"NUMBA_BOUNDSCHECK": "0", "NUMBA_CACHE_DIR": os.fspath(tmp_path / "cache")}
    assert [run_script(tmp_path, PROGRAM, **settings) for _ in range(2)] == ["76 0\n", "76 1\n"]


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace of its own")
@pytest.mark.slow
def test_a_read_only_install_caches_in_the_home_folder(tmp_path):
    folder = os.path.dirname(colour.__file__)
    mount = (
        f'mount --bind "{folder}" "{folder}" && mount -o remount,ro,bind "{folder}" && exec "$@"'
    )
    prefix = "unshare", "--mount", "sh", "-c", mount, "sh"
    settings = {"NUMBA_BOUNDSCHECK": "0", "XDG_CACHE_HOME": os.fspath(tmp_path / "home")}
    printed = [run_script(tmp_path, PROGRAM, *prefix, **settings) for _ in range(2)]
    assert printed == ["76 0\n", "76 1\n"]


LAYOUTS = {
    "RGB": lambda *size: noise(*size, 3),
    "planes": lambda *size: noise(3, *size).transpose(1, 2, 0),
    "RGB of RGBA": lambda *size: noise(*size, 4)[..., :3],
    "grey": lambda *size: noise(*size, 1),
    "one of RGB": lambda *size: noise(*size, 3)[..., 1:2],
    "one of RGBA": lambda *size: noise(*size, 4)[..., 3:],
    "columns first": lambda *size: noise(*size[::-1], 3).transpose(1, 0, 2),
    "repeated rows": lambda *size: np.broadcast_to(noise(1, size[1], 3), (*size, 3)),
}
PADS = st.integers(0, 3) | st.integers(0, 50)


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(LAYOUTS)),
    st.tuples(st.integers(1, 9), st.integers(1, 40)),
    st.tuples(PADS, PADS, PADS, PADS),
    st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    st.booleans(),
    st.data(),
)
def test_any_window_of_any_layout(layout, size, sides, border, is_flipped, source):
    images = Images.of_array(pixels := LAYOUTS[layout](*size))
    left, top, right, bottom = sides
    images.pad(sides, ["constant", "edge", "reflect", "symmetric"].index(border))
    expected = np.pad(pixels, [(top, bottom), (left, right), (0, 0)], border)
    images.flip_horizontally(is_flipped)
    start = source.draw(st.integers(0, images.width - 1))
    width = source.draw(st.integers(1, images.width - start))
    images.crop(0, start, images.height, width)
    expected = (expected[:, ::-1] if is_flipped else expected)[:, start : start + width]
    assert np.array_equal(images.to_array()[0], expected)


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.ToTensor()],
        [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])],
        [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])],
    ],
)
def test_the_usual_conversions_need_no_table(steps, monkeypatch):
    lookup, pixels = Lookup(steps, 3, Image.Image), noise(40, 51, 3)
    monkeypatch.setattr(output, "look_up", None)
    lookup.writer(Images.of_array(pixels), batch := torch.empty(1, 3, 40, 51))()
    assert torch.equal(batch[0], transforms.Compose(steps)(Image.fromarray(pixels)))
