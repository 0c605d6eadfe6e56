"""The kernels against Pillow itself."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F

from stoker.kernels import colour, gather
from stoker.planning.vision.images import Images
from stoker.planning.vision.resizing import Resize
from tests.helpers import can_mount, run_script
from tests.planning.vision.samples import noise

SIDES = st.integers(1, 40) | st.integers(1, 700)
METHODS = [InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]


@pytest.mark.skipif(os.environ["NUMBA_BOUNDSCHECK"] != "1", reason="bounds checks are off")
def test_bounds_are_checked_here():
    with pytest.raises(IndexError):
        gather.pack(np.zeros(5, np.uint8), np.array([[0, 3, 3]]), 1, np.empty((1, 2, 2), np.uint32))


@settings(max_examples=300)
@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(METHODS))
def test_resizing(height, width, new_height, new_width, method):
    pixels, transform = noise(height, width, 3), transforms.Resize((new_height, new_width), method)
    Resize(transform).apply(images := Images.of_array(pixels), None)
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
    kernel = colour.turn_hue if step == colour.HUE else colour.enhance
    kernel(pixels, np.array([step]), np.array([factor]))
    assert Image.frombytes("RGB", (4096, 4096), pixels, "raw", "RGBX") == expected


PROGRAM = """
    import numpy as np
    from stoker.kernels import colour

    colour.to_grey(pixels := np.array([[255]], np.uint32))
    print(pixels[0, 0] & 255, sum(colour.to_grey.built.stats.cache_hits.values()))
"""


def test_a_kernel_is_compiled_once_a_machine(tmp_path):
    settings = {"NUMBA_BOUNDSCHECK": "0", "NUMBA_CACHE_DIR": os.fspath(tmp_path / "cache")}
    assert [run_script(tmp_path, PROGRAM, **settings) for _ in range(2)] == ["76 0\n", "76 1\n"]


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace of its own")
def test_a_read_only_install_caches_in_the_home_folder(tmp_path):
    folder = os.path.dirname(colour.__file__)
    mount = (
        f'mount --bind "{folder}" "{folder}" && mount -o remount,ro,bind "{folder}" && exec "$@"'
    )
    prefix = "unshare", "--mount", "sh", "-c", mount, "sh"
    settings = {"NUMBA_BOUNDSCHECK": "0", "XDG_CACHE_HOME": os.fspath(tmp_path / "home")}
    printed = [run_script(tmp_path, PROGRAM, *prefix, **settings) for _ in range(2)]
    assert printed == ["76 0\n", "76 1\n"]
