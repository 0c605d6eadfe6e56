"""Stoker's own decoding of PNG files, against Pillow's."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset
from torchvision import datasets, transforms

import stoker
from stoker.planning.vision import decoding, png
from tests.helpers import assert_parity
from tests.planning.programs.notebook import define
from tests.planning.vision.samples import noise

pytestmark = pytest.mark.parity

COLOUR_TYPES = {1: 0, 3: 2, 4: 6}


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def written(filters, width=9, channels=3, *, before=b"", after=b"", edit=bytes):
    """A file with these filters on its rows, whose filtered bytes are noise."""
    rows = noise(len(filters), 1 + width * channels, seed=width)
    rows[:, 0] = filters
    data = edit(zlib.compress(rows.tobytes()))
    header = struct.pack(">IIBBBBB", width, len(filters), 8, COLOUR_TYPES[channels], 0, 0, 0)
    pixels = chunk(b"IDAT", data[:5]) + chunk(b"IDAT", data[5:])
    return png.SIGNATURE + chunk(b"IHDR", header) + before + pixels + after + chunk(b"IEND", b"")


@settings(max_examples=200)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=13),
    st.integers(1, 5) | st.integers(1, 300),
    st.sampled_from([1, 3, 4]),
)
def test_every_filter(tmp_path_factory, filters, width, channels):
    (path := tmp_path_factory.getbasetemp() / "filters.png").write_bytes(
        written(filters, width, channels)
    )
    with Image.open(path) as image:
        assert np.array_equal(png.decode(png.parse(path.read_bytes())), np.atleast_3d(image))


ROWS = [4, 3, 2, 1, 0, 4]
PLAIN = {
    "grey": written(ROWS, channels=1),
    "colour": written(ROWS),
    "alpha": written(ROWS, channels=4),
    "described": written(ROWS, before=chunk(b"gAMA", b"\0\0\xb1\x8f") + chunk(b"tEXt", b"a\0b")),
    "described otherwise": written(ROWS, before=chunk(b"tEXt", b"a\0c")),
}
ODD = {
    "late text": written(ROWS, after=chunk(b"tEXt", b"a\0b")),
    "transparent": written(ROWS, before=chunk(b"tRNS", bytes(6))),
    **{
        f"text called {name}": written(ROWS, before=chunk(b"tEXt", name.encode() + b"\0yes"))
        for name in ("bbox", "default_image", "interlace", "transparency")
    },
    "short resolution": written(ROWS, before=chunk(b"pHYs", b"\1")),
    "unknown filter": written([0, 5, 0]),
    "cut": written(ROWS)[:-40],
    "no end": written(ROWS)[:-12],
    "trailer": written(ROWS) + b"more" * 9,
    "wrong checksum": written(ROWS)[:-13] + b"?" + written(ROWS)[-12:],
    "wrong header checksum": written(ROWS)[:32] + b"?" + written(ROWS)[33:],
    "short data": written(ROWS, edit=lambda data: zlib.compress(zlib.decompress(data)[:-9])),
    "long data": written(ROWS, edit=lambda data: zlib.compress(zlib.decompress(data) * 2)),
    "wrong data": written(ROWS, edit=lambda data: data[:-2] + b"??"),
}


def saved(root, contents):
    (root / "class").mkdir()
    for name, raw in contents.items():
        (root / "class" / f"{name}.png").write_bytes(raw)
    return sorted(map(str, (root / "class").iterdir()))


def described(image):
    return repr([image.mode, image.info]), np.array(image.resize((5, 4)))


def folder(root):
    return datasets.ImageFolder(root, transforms.Compose([transforms.Resize((7, 7)), described]))


def opening(paths, mode):
    body = f"return self.described(Image.open(self.paths[i]).convert({mode!r}))"
    return define(body, names={"Image": Image}, paths=paths, described=described)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("inflater", [png.zlib, zlib], ids=["installed", "standard"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", None])
def test_any_file_gives_pillows_image_or_error(tmp_path, mode, inflater, monkeypatch):
    monkeypatch.setattr(png, "zlib", inflater)
    paths = saved(tmp_path, PLAIN | ODD)
    dataset = opening(paths, mode) if mode else folder(tmp_path)
    assert_parity(lambda: dict(dataset=dataset, sampler=range(len(paths))), level="partial")


def test_pillow_reads_one_header_for_many_folders(tmp_path, monkeypatch):
    saved(tmp_path, {"colour": PLAIN["colour"]})
    batches = iter(stoker.DataLoader(ConcatDataset([folder(tmp_path) for _ in range(5)])))
    next(batches)
    monkeypatch.setattr(decoding.current_decoder(), "open_image", None)
    assert len(list(batches)) == 4


@pytest.mark.parametrize("mode", ["RGB", "L", None])
def test_plain_files_skip_pillows_decoder(tmp_path, mode, monkeypatch):
    paths, decoded, decode = saved(tmp_path, PLAIN), [], png.decode
    monkeypatch.setattr(decoding.Decoder, "with_pillow", None)
    monkeypatch.setattr(png, "decode", lambda file: decoded.append(decode(file)) or decoded[-1])
    dataset = opening(paths, mode) if mode else folder(tmp_path)
    assert_parity(lambda: dict(dataset=dataset, sampler=range(len(paths))), [None], compiled=True)
    assert [pixels is not None for pixels in decoded] == [True] * len(PLAIN)


def test_a_damaged_stream_is_decoded_only_if_zlib_would_decode_it():
    rng = np.random.default_rng(0)
    rows = rng.binomial(40, 0.5, (12, 1 + 30 * 3)).astype(np.uint8)
    rows[:, 0] = 4
    file = png.parse(written([4] * 12, 30))
    for _ in range(3000):
        data = bytearray(zlib.compress(rows.tobytes(), rng.integers(10)))
        data[rng.integers(len(data) if rng.random() < 0.5 else 60)] ^= 1 << rng.integers(8)
        if png.decode(file._replace(compressed=[memoryview(data)])) is not None:
            assert zlib.decompress(data) == rows.tobytes()


def test_an_opened_file_fills_the_cache_without_pillows_decoder(tmp_path, monkeypatch):
    paths, decoded, decode = saved(tmp_path, PLAIN | ODD), [], png.decode
    monkeypatch.setattr(png, "decode", lambda file: decoded.append(decode(file)) or decoded[-1])
    body = (
        "random.random()\nx = Image.open(self.paths[i])\nx.load()\nreturn self.described(x), x.text"
    )
    dataset = define(body, names={"Image": Image}, paths=paths, described=described)
    arguments = dict(dataset=dataset, sampler=range(len(paths)))
    assert_parity(arguments.copy, (None,) * 3, cache="1MB")
    # Each but the one with alpha, once in the three epochs.
    assert sum(pixels is not None for pixels in decoded) == len(PLAIN) - 1


@pytest.mark.parametrize("header", [b"\x88\x1c", b"\x08\x1d"], ids=["too large", "too small"])
def test_a_stream_with_a_wrong_window_is_left_to_the_library(header):
    assert png.decode(png.parse(written([1] * 12, 30))) is not None
    assert png.decode(png.parse(written([1] * 12, 30, edit=lambda d: header + d[2:]))) is None


def test_a_background_colour_of_a_wrong_size_is_left_to_the_library():
    assert png.parse(written([1], before=chunk(b"bKGD", bytes(6)))) is not None
    assert png.parse(written([1], before=chunk(b"bKGD", bytes(5)))) is None
