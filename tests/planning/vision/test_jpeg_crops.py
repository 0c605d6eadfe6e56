"""Decoding only the blocks around a crop, against Pillow's decoding of the whole file."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets, transforms

from stoker.planning.vision import decoding, jpeg, jpeg_crops
from stoker.planning.vision.images import Box
from tests.helpers import assert_parity
from tests.planning.vision.samples import noise, picture
from tests.planning.vision.test_files import encoded

pytestmark = pytest.mark.parity

SIDES = st.integers(1, 40) | st.integers(1, 150)
CONTENTS = {
    "photo": picture,
    "noise": lambda *size: Image.fromarray(noise(*size, 3)),
    # Its rows end as they begin, so an optimised table has no code for a large step.
    "waves": lambda height, width: Image.fromarray(
        np.tile((128 + 120 * np.sin(np.linspace(0, 6.28, width))).astype(np.uint8), (height, 1))
    ).convert("RGB"),
}


@pytest.fixture
def any_crop_pays(monkeypatch):
    monkeypatch.setattr(jpeg_crops, "_MIN_BYTES", 0)
    monkeypatch.setattr(jpeg_crops, "_MAX_SHARE", 1)
    monkeypatch.setattr(jpeg_crops, "_MAX_SHARE_WITH_INDEX", 1)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(CONTENTS)),
    st.tuples(SIDES, SIDES),
    st.sampled_from(["RGB", "RGB", "L"]),
    st.fixed_dictionaries(
        dict(
            quality=st.sampled_from([5, 75, 95, 100]),
            subsampling=st.integers(0, 2),
            optimize=st.booleans(),
        )
    ),
    st.data(),
)
def test_any_crop_of_any_plain_file(content, size, mode, options, source):
    options["subsampling"] &= 3 if mode == "RGB" else 2  # Pillow decodes grey with 4:2:2.
    raw = encoded(CONTENTS[content](*size).convert(mode), **options)
    top, left = (source.draw(st.integers(0, side - 1)) for side in size)
    height, width = (source.draw(st.integers(1, n)) for n in (size[0] - top, size[1] - left))
    file, box = jpeg.parse(raw), Box(top, left, height, width)
    expected = (
        Image.open(io.BytesIO(raw)).convert("RGB").crop((left, top, left + width, top + height))
    )
    index = jpeg_crops.Index(file)
    # Without an index, filling one, and entering through it.
    for each in (None, index, index):
        pixels, offset, stride = jpeg_crops._decode(file, box, jpeg_crops._around(file, box), each)
        crop = np.ndarray((height, width, 3), np.uint8, pixels, offset, (stride, 4, 1))
        assert np.array_equal(crop, expected)
    assert index.is_filled


def cropping(root):
    steps = [transforms.RandomVerticalFlip(), transforms.RandomCrop(20), transforms.PILToTensor()]
    return datasets.ImageFolder(root, transforms.Compose(steps))


def test_a_small_crop_decodes_little(tmp_path, monkeypatch):
    (tmp_path / "class").mkdir()
    picture(400, 500).save(tmp_path / "class" / "photo.jpg")
    assert jpeg.agrees_with_pillow()
    assert jpeg_crops.agrees_with_pillow()
    sizes, decode = [], jpeg.decode
    monkeypatch.setattr(
        jpeg, "decode", lambda file, *more: sizes.append(file[1:3]) or decode(file, *more)
    )
    assert_parity(lambda: dict(dataset=cropping(tmp_path), sampler=[0] * 9), level="full")
    assert len(sizes) == 18
    assert max(map(max, sizes)) <= 48


INTACT = encoded(picture(70, 90), optimize=True)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 500) | st.integers(0, len(INTACT) - 1), st.integers(0, 255)),
        max_size=2,
    ),
    st.sampled_from([None, -1, -2, -40]),
)
def test_wrong_bytes_give_torchs_pixels_or_error(any_crop_pays, tmp_path_factory, edits, end):
    check_damaged(tmp_path_factory.getbasetemp() / "spliced", INTACT, edits, end)


def check_damaged(root, intact, edits, end):
    """The second budget is too small for pixels, so the first crop builds an index."""
    raw = bytearray(intact)
    for place, value in edits:
        raw[place] = value
    (root / "class").mkdir(parents=True, exist_ok=True)
    (root / "class/photo.jpg").write_bytes(raw[:end] + b"\xff\xd9" * (end == -40))
    arguments = dict(dataset=cropping(root), sampler=[0] * 3)
    for cache in (0, 2000):
        assert_parity(arguments.copy, [None], level="full", cache=cache)
    content = (root / "class/photo.jpg").read_bytes()
    if (file := jpeg.parse(content)) and jpeg.cannot_fail(file):
        decoder = decoding.current_decoder()
        if decoder.read(io.BytesIO(content)) and decoder.info_of(file) is not None:
            Image.open(io.BytesIO(content)).load()
