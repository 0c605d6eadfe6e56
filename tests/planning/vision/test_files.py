"""Files as people have them."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from torch.utils import data
from torchvision import datasets, transforms

import stoker
from stoker.planning.vision import decoding, jpeg, jpeg_crops, pillow_memory
from stoker.planning.vision.random_sources import ReadAhead
from tests.helpers import assert_parity
from tests.planning.vision.samples import picture, write_photos
from tests.planning.vision.test_own_classes import photos
from tests.planning.vision.test_png import chunk

PIPELINES = {
    "training": [transforms.RandomResizedCrop(24), transforms.RandomVerticalFlip()],
    "evaluation": [transforms.Resize(30), transforms.CenterCrop(24)],
    "crop": [transforms.RandomVerticalFlip(), transforms.RandomCrop(24, pad_if_needed=True)],
    "exif": [transforms.Resize((24, 24)), ImageOps.exif_transpose],
    "alpha": [transforms.Pad(1), transforms.Resize((24, 24)), lambda image: image.convert("RGBA")],
}


def folder_of(root, pipeline="training"):
    return datasets.ImageFolder(
        root, transforms.Compose([*PIPELINES[pipeline], transforms.ToTensor()])
    )


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep_png(colour_type, channels):
    """16 bits a channel, which Pillow reads and cannot write."""
    rows = b"".join(b"\0" + np.random.default_rng(y).bytes(30 * channels * 2) for y in range(30))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 30, 30, 16, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    root, photo = tmp_path_factory.mktemp("assorted"), picture(90, 70)
    turned = Image.Exif()
    turned[0x0112] = 6
    contents = {
        **{f"{n}.jpg": encoded(photo, subsampling=n) for n in range(3)},
        **{f"{mode}.jpg": encoded(photo.convert(mode)) for mode in ("L", "CMYK")},
        "progressive.jpg": encoded(photo, progressive=True),
        "restarts.jpg": encoded(photo, restart_marker_rows=1),
        "rgb.jpg": encoded(photo, keep_rgb=True),
        "turned.jpg": encoded(photo, exif=turned),
        "trailer.jpg": encoded(photo) + b"more",
        "two frames.jpg": encoded(photo, "MPO", save_all=True, append_images=[picture(9, 9)]),
        "tiny.jpg": encoded(picture(3, 2)),
        "фото 写真.jpg": encoded(photo),
        "really a png.JPEG": encoded(photo, "PNG"),
        **{f"{m}.png": encoded(photo.convert(m), "PNG") for m in ("1", "L", "LA", "P", "RGBA")},
        **{f"{n} bits.png": encoded(photo.quantize(2**n), "PNG", bits=n) for n in (1, 2, 4)},
        **{f"deep {t}.png": deep_png(t, c) for t, c in ((0, 1), (2, 3), (4, 2), (6, 4))},
        "see-through.png": encoded(photo, "PNG", transparency=(0, 0, 0)),
        "lossy.webp": encoded(photo, "WEBP"),
        "plain.bmp": encoded(photo, "BMP"),
    }
    (root / "class").mkdir()
    for name, raw in contents.items():
        (root / "class" / name).write_bytes(raw)
    return root


@pytest.mark.parametrize("options", [{}, {"cache": "1MB"}], ids=str)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_each_kind_of_file_gives_torchs_pixels(assorted, pipeline, workers, options):
    arguments = dict(dataset=folder_of(assorted, pipeline), batch_size=5, num_workers=workers)
    seen = assert_parity(arguments.copy, stops=(None,) * 3, compiled=True, **options)
    assert not any(isinstance(item, type) for item in seen)


def test_plain_jpegs_skip_pillow_and_the_rows_below_the_crop(tmp_path, monkeypatch):
    decode, shares = jpeg.decode, []

    def measured(file, *given):
        pixels = decode(file, *given)
        shares.append(len(pixels) / (file.height * file.width * 4))
        return pixels

    assert jpeg.agrees_with_pillow()
    assert jpeg_crops.agrees_with_pillow()
    monkeypatch.setattr(jpeg, "decode", measured)
    monkeypatch.setattr(decoding.Decoder, "with_pillow", None)
    dataset = folder_of(write_photos(tmp_path))
    assert_parity(lambda: dict(dataset=dataset, batch_size=4), level="full")
    assert len(shares) == 16
    assert min(shares) < 0.8


def test_plain_jpegs_skip_pillows_decoder_when_the_users_code_reads_their_info(
    assorted, monkeypatch
):
    monkeypatch.setattr(decoding.Decoder, "with_pillow", None)
    dataset = datasets.ImageFolder(
        assorted,
        transforms.Compose([transforms.Resize((9, 9)), lambda image: repr(image.info)]),
        is_valid_file=lambda path: path.endswith(("0.jpg", "turned.jpg", "frames.jpg")),
    )
    seen = assert_parity(lambda: dict(dataset=dataset, batch_size=3), level="partial")
    assert "exif" in seen[1][0][1]


def test_a_file_that_pillow_decodes_is_not_copied(tmp_path, monkeypatch):
    (tmp_path / "class").mkdir()
    picture(20, 30).save(tmp_path / "class" / "photo.jpg", progressive=True)
    picture(20, 30).save(tmp_path / "class" / "photo.bmp")
    dataset = datasets.ImageFolder(tmp_path, transforms.ToTensor())
    moves, move = [], pillow_memory.moved
    monkeypatch.setattr(pillow_memory, "moved", lambda image: moves.append(1) or move(image))
    assert_parity(lambda: dict(dataset=dataset), [None], level="full", compiled=True)
    assert len(moves) == len(dataset)


@pytest.mark.parametrize(
    ("files", "options", "where"),
    [
        (4095, {"multiprocessing_context": "fork"}, "threads?"),
        (4096, {"multiprocessing_context": "fork"}, "2 worker processes"),
        (4096, {"multiprocessing_context": "spawn"}, "threads?"),
        (
            4096,
            {"multiprocessing_context": "spawn", "persistent_workers": True},
            "2 worker processes",
        ),
    ],
)
@pytest.mark.linux
def test_many_files_are_decoded_in_processes(tmp_path, files, options, where):
    dataset = folder_of(write_photos(tmp_path))
    dataset.samples = (dataset.samples * 512)[:files]
    arguments = dict(dataset=dataset, batch_size=4, sampler=range(16), num_workers=2, **options)
    assert re.search(f"fully compiled, .*{where}", str(stoker.DataLoader(**arguments).explain()))
    if options["multiprocessing_context"] == "fork":
        assert_parity(arguments.copy, compiled=True)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_class", [False, True])
def test_draws_that_are_read_ahead_end_where_torchs_do(tmp_path, own_class, workers, monkeypatch):
    root = write_photos(tmp_path, 10)
    picture(30, 30).save(root / "class0" / "clear.png", transparency=(0, 0, 0))
    dataset = photos(root) if own_class else folder_of(root)
    (cut := root / "class1" / "7.jpg").write_bytes(cut.read_bytes()[:-30])
    dataset.transform = folder_of(root).transform
    dataset.transform.transforms.append(transforms.RandomErasing(value="random"))
    batches = [[0, 1, 2, 3, 4, 5, 6, 7], [*range(len(dataset))], [5, 4, 3, 2, 1, 0, 6, 7]] * 2
    tables, table = [], ReadAhead._table
    monkeypatch.setattr(ReadAhead, "_table", lambda *given: tables.append(1) or table(*given))
    arguments = dict(dataset=dataset, batch_sampler=batches, num_workers=workers)
    stoker.DataLoader(**arguments).explain()
    tables.clear()
    assert OSError in assert_parity(arguments.copy, level="full")
    assert tables


def test_the_other_folder_classes(tmp_path, no_plain_path):
    plain = folder_of(write_photos(tmp_path))
    generic = datasets.DatasetFolder(
        tmp_path, datasets.folder.pil_loader, (".jpg",), plain.transform
    )
    imagenet = datasets.ImageNet.__new__(datasets.ImageNet)
    vars(imagenet).update(vars(plain))
    dataset = data.Subset(generic + imagenet, range(3, 14))
    assert_parity(lambda: dict(dataset=dataset, batch_size=4, num_workers=2), level="full")


def test_another_loader_runs_as_written(tmp_path):
    dataset = folder_of(write_photos(tmp_path))
    dataset.loader = lambda path: Image.open(path).convert("L").rotate(5)
    assert_parity(lambda: dict(dataset=dataset, batch_size=4), level="partial", compiled=True)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_bytes(b"not found"),
    "absent": lambda path: path.unlink(),
    "cut in the header": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "cut in half": lambda path: path.write_bytes(path.read_bytes()[:1500]),
    "cut below any crop": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "short header": lambda path: path.write_bytes(
        b"\xff\xd8\xff\xe0\0\6JFIF" + path.read_bytes()[2:]
    ),
    "oversized": lambda path: picture(300, 300).save(path),
}


@pytest.mark.parametrize("options", [{}, {"cache": "1MB"}], ids=str)
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.fork
@pytest.mark.slow
def test_a_bad_file_gives_pillows_error_with_its_path(damage, options, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30_000)
    dataset = folder_of(write_photos(tmp_path))
    DAMAGE[damage](path := tmp_path / "class0" / "4.jpg")
    with pytest.raises((OSError, Image.DecompressionBombError)) as theirs:
        dataset[2]
    with pytest.raises(theirs.type) as ours:
        list(stoker.DataLoader(dataset, 4, num_workers=2, **options))
    assert str(ours.value) == str(theirs.value)
    assert str(path) in ours.value.__notes__[0]
    for lenient in (False, True):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
        for workers in (0, 1):
            arguments = dict(dataset=dataset, batch_size=4, num_workers=workers)
            assert_parity(arguments.copy, **options)


INTACT = encoded(picture(60, 50))


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(INTACT) - 1), st.integers(0, 255)), max_size=2))
def test_a_jpeg_with_wrong_bytes_gives_torchs_pixels_or_error(tmp_path_factory, edits):
    raw = bytearray(INTACT)
    for place, value in edits:
        raw[place] = value
    (folder := tmp_path_factory.getbasetemp() / "edited" / "class").mkdir(
        parents=True, exist_ok=True
    )
    (folder / "photo.jpg").write_bytes(raw)
    assert_parity(lambda: dict(dataset=folder_of(folder.parent, "crop")), level="full")
