"""The images of timm, of the `datasets` package and of OpenCV."""

import cv2
import datasets
import pytest
from timm.data import ImageDataset, create_transform
from timm.data.transforms import MaybeToTensor
from torchvision import transforms
from torchvision.datasets import ImageFolder

import stoker
from tests.helpers import assert_parity
from tests.planning.calls.test_calls import pillows_work
from tests.planning.programs.notebook import define
from tests.planning.vision import test_png
from tests.planning.vision.samples import write_photos

TRAINING = dict(is_training=True, auto_augment="rand-m9-n3-mstd0.5-inc1", re_prob=0.5)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"normalize": False}, TRAINING], ids=str)
@pytest.mark.parametrize("kind", [ImageFolder, ImageDataset])
def test_timms_transforms(tmp_path, kind, options, workers):
    transform = create_transform(96, interpolation="bicubic", **options)
    dataset = kind(str(write_photos(tmp_path)), transform=transform)
    level = "full" if kind is ImageFolder and options is not TRAINING else "partial"
    arguments = dict(dataset=dataset, batch_size=4, num_workers=workers)
    assert_parity(arguments.copy, (None,) * 4, level=level, compiled=True)


def test_a_replaced_conversion_of_timms_is_called(tmp_path, monkeypatch):
    convert = MaybeToTensor.__call__
    monkeypatch.setattr(MaybeToTensor, "__call__", lambda *given: convert(*given).flip(2))
    dataset = ImageFolder(write_photos(tmp_path), create_transform(16))
    assert_parity(lambda: dict(dataset=dataset, batch_size=4), level="partial")


class OnColumn:
    def __init__(self):
        self.steps = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])

    def __call__(self, rows):
        return {"pixels": [self.steps(image.convert("RGB")) for image in rows["image"]]}


@pytest.mark.parametrize("workers", [0, 2])
def test_set_transform_reaches_the_kernels(tmp_path, workers):
    files = [
        {"bytes": path.read_bytes(), "path": None} for path in write_photos(tmp_path).glob("*/*")
    ]
    features = datasets.Features(image=datasets.Image())
    dataset = datasets.Dataset.from_dict({"image": files}, features).with_transform(OnColumn())
    arguments = dict(dataset=dataset, batch_size=4, shuffle=True, num_workers=workers)
    assert_parity(arguments.copy, level="partial", compiled=True)
    batches = iter(stoker.DataLoader(dataset, 4))
    next(batches)
    with pillows_work() as calls:
        assert list(batches)
    assert calls == []


def reading(call, paths):
    body = f"path = self.paths[i]\nx = {call}\nreturn 0 if x is None else (repr(x.flags), x)"
    return define(body, names={"cv2": cv2}, paths=paths)


CALLS = [
    "cv2.imread(path)",
    "cv2.imread(path, cv2.IMREAD_UNCHANGED)",
    "cv2.imdecode(np.fromfile(path, np.uint8), 1)",
]


@pytest.mark.parametrize("call", CALLS)
def test_opencv_is_spared_plain_files(tmp_path, call):
    paths = test_png.saved(tmp_path, test_png.PLAIN)
    arguments = dict(dataset=reading(call, paths), sampler=range(len(paths)))
    assert_parity(arguments.copy, level="partial", compiled=True)


@pytest.mark.parametrize(
    "call", [*CALLS, "cv2.imread(path, 0)", "cv2.imread(path, 17)", "cv2.imread(path, 1, 1)"]
)
def test_any_file_gives_opencvs_array_or_none(tmp_path, call):
    exif = b"Exif\0\0II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0\6\0\0\0\0\0\0\0"
    profile = b"Raw profile type exif\0\nexif\n%d\n%s\n" % (len(exif), exif.hex().encode())
    turned = {
        name.decode(): test_png.written(test_png.ROWS, before=test_png.chunk(name, body))
        for name, body in ((b"eXIf", exif[6:]), (b"tEXt", profile))
    }
    paths = test_png.saved(tmp_path, test_png.PLAIN | test_png.ODD | turned)
    paths.append(str(tmp_path / "absent.png"))
    arguments = dict(dataset=reading(call, paths), sampler=range(len(paths)))
    seen = assert_parity(arguments.copy, [None], level="partial")
    assert len(seen) > 2 * len(paths)
