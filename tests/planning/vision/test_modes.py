"""Files that are converted to grey, or go to the transform in the mode that they were saved in."""

import pytest
import torch
from PIL import Image
from torchvision import io
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker.planning.vision import decoding, openers, steps
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, assert_compiled, define
from tests.planning.vision.samples import picture
from tests.planning.vision.test_files import assorted, encoded  # noqa: F401

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:The image decoding")]

UNCONVERTED = "return self.transform(Image.open(self.paths[i])), i"
GREY = "return self.transform(Image.open(self.paths[i]).convert('L')), i"
PIPELINES = {
    "training": [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor()],
    "evaluation": [T.Resize(30), T.CenterCrop(24), T.ToTensor(), T.Normalize([0.5], [0.2])],
}
READ = "return self.transform(io.read_image(str(self.paths[i]))), i"
READ_RGB = "return self.transform(io.read_image(str(self.paths[i]), mode=io.ImageReadMode.RGB)), i"
OF_TENSORS = {
    "v2": [v2.RandomCrop(24, pad_if_needed=True), v2.ToDtype(torch.float32, scale=True)],
    "through Pillow": [T.ToPILImage(), *PIPELINES["evaluation"]],
}


def opens(paths, body=UNCONVERTED, pipeline="training"):
    transform = T.Compose((PIPELINES | OF_TENSORS)[pipeline])
    paths = (paths * SIZE)[:SIZE]
    return define(body, names={"Image": Image, "io": io}, paths=paths, transform=transform)


def saved(folder, mode, suffix, count=4):
    paths = [folder / f"{mode}{number}.{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        picture(60 + number, 50, number).convert(mode).save(path)
    return paths


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("body", [UNCONVERTED, GREY], ids=["unconverted", "grey"])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_plain_files_are_not_decoded_by_pillow(tmp_path, mode, suffix, body, workers, monkeypatch):
    monkeypatch.setattr(decoding.Decoder, "with_pillow", None)
    monkeypatch.setattr(steps.Fused, "_as_written", None)
    assert_compiled(opens(saved(tmp_path, mode, suffix), body), workers, shuffle=True)


@pytest.mark.parametrize("options", [{}, {"cache": "1MB"}], ids=str)
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    ("body", "first"), [(UNCONVERTED, "0.jpg"), (UNCONVERTED, "L.png"), (GREY, "0.jpg")]
)
def test_each_kind_of_file_gives_torchs_pixels(assorted, body, first, pipeline, options):  # noqa: F811
    paths = sorted(assorted.glob("*/*"), key=lambda path: (path.name != first, path))
    for part in (paths[:SIZE], paths[:1] + paths[SIZE:]):
        arguments = dict(dataset=opens(part, body, pipeline), batch_size=1)
        assert_parity(arguments.copy, level="full", **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_other_modes_and_damaged_files_fail_as_in_torch(tmp_path, workers):
    paths = saved(tmp_path, "RGB", "jpg", SIZE)
    paths[3] = saved(tmp_path, "L", "jpg")[0]
    paths[6].write_bytes(encoded(picture(60, 50))[:-200])
    paths[10].write_bytes(encoded(picture(60, 50), "PNG")[:-200])
    paths[13].write_bytes(b"")
    paths[17].unlink()
    dataset = opens(paths)
    seen = assert_parity(lambda: dict(dataset=dataset, batch_size=4, num_workers=workers))
    assert RuntimeError in seen
    assert stoker.DataLoader(dataset, 4).explain().level == "full"


def test_a_cache_keeps_the_modes_apart(tmp_path):
    paths = saved(tmp_path, "RGB", "jpg")

    def between(loader, epoch, step):
        loader.dataset.mode = "L" if epoch else "RGB"

    def make():
        dataset = opens(paths, GREY.replace("'L'", "self.mode"))
        dataset.mode = "RGB"
        return dict(dataset=dataset, batch_size=6)

    assert_parity(make, (None,) * 3, between, level="full", cache="1MB")


@pytest.mark.parametrize(
    "body",
    [
        "with Image.open(self.paths[i]) as image:\n    pass\nreturn self.transform(image)",
        "image = Image.open(self.paths[i])\nimage.convert('RGB')\nreturn self.transform(image)",
        "return self.transform.transforms[1](Image.open(self.paths[i]))",
        "return self.transform(Image.open(self.paths[i]).convert('L').convert('RGB'))",
    ],
)
def test_other_uses_are_not_batched(tmp_path, body):
    dataset = opens(saved(tmp_path, "RGB", "jpg"), body)
    assert_parity(lambda: dict(dataset=dataset, batch_size=6), level="partial")


def test_files_that_need_pillow_are_left_to_the_plan_for_calls(tmp_path):
    dataset = opens(saved(tmp_path, "RGB", "bmp"))
    assert_parity(lambda: dict(dataset=dataset, batch_size=6), level="partial")
    assert "is not converted" in str(stoker.DataLoader(dataset, 6).explain())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pipeline", OF_TENSORS)
@pytest.mark.parametrize(("body", "mode"), [(READ, "L"), (READ, "RGB"), (READ_RGB, "RGB")])
def test_torchvisions_reader_is_not_called(tmp_path, body, mode, pipeline, workers, monkeypatch):
    monkeypatch.setattr(openers.Opener, "open", None)
    assert_compiled(opens(saved(tmp_path, mode, "jpg"), body, pipeline), workers, shuffle=True)


@pytest.mark.parametrize("options", [{}, {"cache": "1MB"}], ids=str)
@pytest.mark.parametrize("pipeline", OF_TENSORS)
@pytest.mark.parametrize("body", [READ, READ_RGB], ids=["unchanged", "RGB"])
def test_each_kind_of_file_gives_torchvisions_pixels(assorted, body, pipeline, options):  # noqa: F811
    # For a PNG of fewer than 8 bits, torchvision leaves a part of its result unwritten.
    paths = sorted(path for path in assorted.glob("*/*") if "bits" not in path.name)
    for part in (paths[:SIZE], paths[:1] + paths[SIZE:]):
        arguments = dict(dataset=opens(part, body, pipeline), batch_size=1)
        assert_parity(arguments.copy, level="full", **options)


@pytest.mark.parametrize("pipeline", OF_TENSORS)
def test_damaged_files_give_what_torchvision_gives(tmp_path, pipeline):
    paths = saved(tmp_path, "RGB", "jpg", SIZE)
    for number, path in enumerate(paths[1:], 1):
        raw = bytearray(path.read_bytes())
        at = len(raw) * number // SIZE
        raw[at : at + 3] = [b"", b"\x7f\x00\xfe", raw[at - 30 : at + 3]][number % 3]
        path.write_bytes(raw if number % 7 else raw[:at])
    paths[4].unlink()
    assert_parity(lambda: dict(dataset=opens(paths, READ, pipeline), batch_size=1), level="full")


def test_a_replaced_step_of_torchvisions_reader_is_called(tmp_path, monkeypatch):
    paths, read_file = saved(tmp_path, "RGB", "jpg"), io.image.read_file
    monkeypatch.setattr(io.image, "read_file", lambda path: read_file(str(paths[0])))
    arguments = dict(dataset=opens(paths, READ, "v2"), batch_size=6)
    assert_parity(arguments.copy)
    assert "read_file has been replaced" in str(stoker.DataLoader(**arguments).explain())


@pytest.mark.fork
def test_a_file_of_another_mode_warns_of_a_default_dtype_that_its_thread_sees(tmp_path, request):
    paths = saved(tmp_path, "L", "png", SIZE - 2) + saved(tmp_path, "P", "png", 2)
    batches = iter(stoker.DataLoader(opens(paths), 2, num_workers=2))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with pytest.warns(stoker.DataWarning, match="late-change"):
        list(batches)
