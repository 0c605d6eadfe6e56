"""A library function that a plan would bypass is replaced, so the dataset runs as written."""

import functools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFile, JpegImagePlugin
from torch.utils import data
from torchvision import datasets, transforms
from torchvision.transforms import _functional_pil, v2
from torchvision.transforms.v2.functional import _utils

import stoker
from tests.helpers import assert_parity, assert_same, run_script, seed_everything
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import cifar, write_photos

pytestmark = pytest.mark.parity


def steps(library):
    conversion = [transforms.ToTensor()] if library is transforms else [v2.ToImage()]
    geometry = [library.Resize(20), library.RandomCrop(16), library.RandomHorizontalFlip()]
    return library.Compose([*geometry, *conversion])


def own_photos(root):
    files = sorted(root.glob("*/*")) * 3
    body = "return self.transform(Image.open(self.files[i]).convert('RGB'))"
    return define(body, names={"Image": Image}, files=files, transform=steps(transforms))


DATASETS = {
    "folder": lambda root: datasets.ImageFolder(root, steps(transforms)),
    "v2": lambda root: cifar(steps(v2)),
    "cifar": lambda root: data.Subset(cifar(steps(transforms)), range(10)),
    "own photos": own_photos,
    "table": lambda root: data.Subset(data.TensorDataset(torch.arange(24.0)), range(24)),
    "arrays": lambda root: define("return torch.tensor(self.x[i]).float() / 2", x=np.eye(SIZE)),
    "frame": lambda root: define("return self.x.iloc[i].values", x=pd.DataFrame(np.eye(SIZE))),
}


def altered(value):
    """Something of the same form, with other contents."""
    if isinstance(value, Image.Image):
        return value.point(lambda level: 255 - level)
    if isinstance(value, dict):
        return value | {"top": 0}
    if isinstance(value, tuple):
        return (altered(value[0]), *value[1:])
    return value // 2 if isinstance(value, int) else value + 1


def replacement(original, style="plain", result=altered):
    def changed(*arguments, **keywords):
        return result(original(*arguments, **keywords))

    if style == "wraps":
        return functools.wraps(original)(changed)
    if style == "partial":
        return functools.partial(changed)
    if style == "autospec":
        return mock.create_autospec(original, side_effect=changed)
    return mock.Mock(side_effect=changed) if style == "mock" else changed


#: Before torchvision 0.21.
OLD_NAMES = {"make_params": "_get_params", "transform": "_transform"}


def replace(patch, owner, name, style="plain"):
    name = name if hasattr(owner, name) else OLD_NAMES[name]
    changed = replacement(getattr(owner, name), style)
    patch.setattr(owner, name, staticmethod(changed) if name == "get_params" else changed)


TARGETS = [
    ("folder", Image, "open"),
    ("folder", Image.Image, "convert"),
    ("folder", Image.Image, "resize"),
    ("folder", Image.Image, "crop"),
    ("folder", datasets.folder, "pil_loader"),
    ("folder", datasets.DatasetFolder, "__getitem__"),
    ("cifar", Image, "fromarray"),
    ("cifar", transforms.functional, "resize"),
    ("cifar", transforms.functional, "to_tensor"),
    ("cifar", _functional_pil, "hflip"),
    ("cifar", transforms.RandomCrop, "get_params"),
    ("cifar", transforms.Resize, "forward"),
    ("cifar", transforms.Resize, "__call__"),
    ("cifar", transforms.Compose, "__call__"),
    ("v2", v2.RandomCrop, "make_params"),
    ("v2", v2.Resize, "transform"),
    ("v2", _functional_pil, "hflip"),
    ("v2", v2.functional, "to_image"),
    ("own photos", Image, "open"),
    ("own photos", Image.Image, "convert"),
    ("own photos", transforms.functional, "crop"),
    ("table", data.TensorDataset, "__getitem__"),
    ("arrays", torch, "tensor"),
    ("arrays", torch.Tensor, "float"),
    ("arrays", torch.Tensor, "__truediv__"),
    ("frame", type(pd.DataFrame().iloc), "__getitem__"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def explained(dataset):
    return stoker.DataLoader(dataset, 8).explain()


def check(dataset, reason, workers=0):
    assert explained(dataset).level != "full"
    assert reason in str(explained(dataset))
    assert_parity(lambda: dict(dataset=dataset, batch_size=8, num_workers=workers), [None])


@pytest.mark.parametrize(("kind", "owner", "name"), TARGETS)
def test_a_function_replaced_after_a_first_loader(kind, owner, name, root):
    dataset = DATASETS[kind](root)
    assert explained(dataset).level == "full"
    with pytest.MonkeyPatch.context() as patch:
        replace(patch, owner, name)
        if name in ("pil_loader", "__getitem__") and kind != "frame":  # Its source is compiled.
            assert_parity(lambda: dict(dataset=dataset, batch_size=8), [None])
        else:
            check(dataset, f"{name if hasattr(owner, name) else OLD_NAMES[name]} has been replaced")
    assert explained(dataset).level == "full"


@pytest.mark.parametrize(("kind", "owner", "name"), TARGETS)
def test_a_function_replaced_between_batches(kind, owner, name, root):
    def epoch(loader_class):
        seed_everything(0)
        batches = iter(loader_class(dataset, batch_sampler=[range(8)] * 3))
        first = next(batches)
        with pytest.MonkeyPatch.context() as patch:
            replace(patch, owner, name)
            second = next(batches)
        return [first, second, next(batches)]

    dataset = DATASETS[kind](root)
    assert explained(dataset).level == "full"
    assert_same(epoch(stoker.DataLoader), epoch(data.DataLoader))


@pytest.mark.parametrize("style", ["wraps", "partial", "mock", "autospec"])
@pytest.mark.parametrize(
    ("kind", "owner", "name"), [("folder", Image, "open"), ("cifar", _functional_pil, "crop")]
)
def test_every_style_of_replacement(style, kind, owner, name, root, monkeypatch):
    replace(monkeypatch, owner, name, style)
    check(DATASETS[kind](root), f".{name} has been replaced", workers=int(style == "wraps"))


def test_one_library_function_in_the_place_of_another(root, monkeypatch):
    monkeypatch.setattr(transforms.functional, "hflip", transforms.functional.vflip)
    check(DATASETS["cifar"](root), "functional.hflip has been replaced")


def test_a_method_replaced_on_one_transform(root):
    dataset = DATASETS["v2"](root)
    crop = dataset.transform.transforms[1]
    name = "make_params" if hasattr(crop, "make_params") else OLD_NAMES["make_params"]
    setattr(crop, name, replacement(getattr(crop, name)))
    check(dataset, f"its {name} has been replaced")


def test_a_replaced_v2_kernel(root, monkeypatch):
    dataset = DATASETS["v2"](root)
    assert explained(dataset).level == "full"
    kernels = _utils._KERNEL_REGISTRY[v2.functional.resize]
    monkeypatch.setitem(kernels, Image.Image, replacement(kernels[Image.Image]))
    check(dataset, "a kernel of")


def test_a_default_loader_replaced_before_the_dataset_is_made(root, monkeypatch):
    replace(monkeypatch, datasets.folder, "default_loader", "wraps")
    dataset = datasets.ImageFolder(root, steps(transforms), loader=datasets.folder.default_loader)
    check(dataset, "as written")


def test_a_replaced_step_of_decoding(root, monkeypatch):
    load = ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: load(self))
    check(DATASETS["folder"](root), ".load has been replaced")


def test_only_a_plugin_that_takes_jpeg_files_matters(root, monkeypatch):
    dataset = DATASETS["folder"](root)
    monkeypatch.setitem(Image.OPEN, "OTHER", (lambda *_: None, lambda prefix: prefix[:1] == b"?"))
    assert explained(dataset).level == "full"
    factory, accept = Image.OPEN["JPEG"]
    assert factory is JpegImagePlugin.jpeg_factory
    monkeypatch.setitem(Image.OPEN, "JPEG", (replacement(factory), accept))
    check(dataset, "a JPEG plugin that is not Pillow's own")


def test_a_function_replaced_before_stoker_is_imported(tmp_path):
    source = """
        import numpy as np, torch
        from_numpy = torch.from_numpy
        torch.from_numpy = shifted = lambda array: from_numpy(array) + (array.shape == (3,))
        import stoker

        class Own:
            x = np.zeros((16, 3))
            def __len__(self): return 16
            def __getitem__(self, i): return shifted(self.x[i])

        torch.from_numpy = from_numpy
        loader = stoker.DataLoader(Own(), 16)
        theirs = torch.utils.data.DataLoader(Own(), 16)
        print(loader.explain().level, torch.equal(*loader, *theirs))
    """
    assert run_script(tmp_path, source) == "none True\n"
