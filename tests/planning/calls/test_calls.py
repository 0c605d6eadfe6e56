"""Code that runs as written, with kernels for the transforms and the Pillow calls that it makes."""

import contextlib
import functools
import pickle
import random
import sys
import threading
import traceback

import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.utils import data
from torchvision import datasets, models, transforms
from torchvision.transforms import functional, v2

import stoker
from stoker.planning.calls import dispatch
from tests.helpers import assert_parity, assert_same
from tests.planning.calls import generated
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import picture

pytestmark = [
    pytest.mark.parity,
    pytest.mark.filterwarnings("ignore::UserWarning:torchvision", "error::stoker.DataWarning"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    (root / "class").mkdir()
    for number in range(6):
        picture(170 + 9 * number, 210, number).save(root / "class" / f"{number}.jpg")
    return root


def steps(library=transforms):
    crop = [library.RandomResizedCrop(16), library.RandomHorizontalFlip()]
    return library.Compose([*crop, library.PILToTensor()])


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image) for _ in range(2)]


class AsModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.views = torch.nn.ModuleList([steps(v2), steps(v2)])

    def forward(self, image):
        return [view(image) for view in self.views]


class Noisy(data.Dataset):
    def __init__(self, inner, transform):
        self.inner, self.transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        image, label = self.inner[index]
        return self.transform(image), label + random.random()


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class ByHand(datasets.ImageFolder):
    def __getitem__(self, index):
        with Image.open(self.samples[index][0]) as image:
            image = image.resize((random.randint(170, 179), 180), resample=Image.BILINEAR)
        return functional.to_tensor(functional.center_crop(image, 160))


def apply(transform, image, *, times):
    return [transform(image) for _ in range(times)]


def jittered():
    jitter = transforms.RandomOrder([transforms.ColorJitter(0.4, 0.4)])
    return transforms.Compose([transforms.Resize((9, 9)), jitter, transforms.ToTensor()])


DATASETS = {
    "two views": lambda root: datasets.ImageFolder(root, TwoViews(steps())),
    "module": lambda root: datasets.ImageFolder(root, AsModule()),
    "partial": lambda root: datasets.ImageFolder(root, functools.partial(apply, steps(), times=2)),
    "weights": lambda root: datasets.ImageFolder(
        root, TwoViews(models.AlexNet_Weights.DEFAULT.transforms())
    ),
    "wrapper": lambda root: Noisy(data.Subset(datasets.ImageFolder(root), [5, 0, 3]), steps()),
    "concatenated": lambda root: (
        Noisy(datasets.ImageFolder(root), steps()) + DATASETS["wrapper"](root)
    ),
    "stacked": lambda root: data.StackDataset(ByHand(root), ByHand(root)),
    "__getitems__": lambda root: Batched(datasets.ImageFolder(root), steps(v2)),
    "by hand": ByHand,
    "not converted": lambda root: datasets.ImageFolder(root, jittered(), loader=Image.open),
    "inside a transform": lambda root: datasets.ImageFolder(root, jittered()),
}


@contextlib.contextmanager
def pillows_work():
    """Lists the calls of the libraries' own functions that have kernels."""
    calls, codes = [], [f.__code__ for f in (Image.Image.resize, Image.blend, functional.to_tensor)]
    sys.setprofile(lambda frame, *_: frame.f_code in codes and calls.append(frame.f_code.co_name))
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_usual_code_is_exact(root, name, workers):
    def arguments():
        return dict(dataset=DATASETS[name](root), batch_size=3, shuffle=True, num_workers=workers)

    assert_parity(arguments, level="partial", compiled=True)


@pytest.mark.parametrize("name", DATASETS)
def test_usual_code_reaches_the_kernels(root, name):
    batches = iter(stoker.DataLoader(DATASETS[name](root), 2))
    next(batches)  # Probes and tables call the libraries.
    with pillows_work() as calls:
        assert list(batches)
    assert calls == []


@pytest.mark.parametrize("seed", range(140))
def test_generated_programs_equal_torch(seed):
    generated.check(seed, workers=0)


@pytest.mark.fork
@pytest.mark.parametrize("seed", range(140, 150))
def test_generated_programs_equal_torch_in_workers(seed):
    generated.check(seed, workers=1)


MODULES = Image, ImageEnhance, ImageFilter, ImageOps, sys, pickle, threading


def own(body, members="", **fields):
    names = {module.__name__.rpartition(".")[2]: module for module in MODULES}
    body = f"image = self.image.copy()\n{body}"
    fields = {"image": picture(170, 160), "transform": steps(), **fields}
    flip = transforms.RandomHorizontalFlip()
    fields["cropping"] = transforms.Compose([transforms.RandomCrop(9), flip, transforms.ToTensor()])
    return define(body, members, names=names, **fields)


SEMANTICS = {
    "locals": ("x = self.transform(image)\nreturn x, sorted(locals())", ""),
    "frame": ("return self.transform(image), sys._getframe().f_lineno", ""),
    "closure": (
        "def count():\n    nonlocal i\n    i += 1\n    return self.transform(image)\n"
        "return count(), i, count.__qualname__",
        "",
    ),
    "defaults": (
        "type(self).get.__defaults__ = (i,)\nreturn self.get(image)",
        "def get(self, image, n=0, *, m=2): return self.transform(image), n, m",
    ),
    "generator": (
        "return list(self.views(image))",
        "def views(self, image):\n    yield self.transform(image)\n    yield torch.rand(1)",
    ),
    "wrong arguments": (
        "try:\n    self.get()\nexcept TypeError as e:\n    return self.get(image), str(e)",
        "def get(self, image): return self.transform(image)",
    ),
    "chain": (
        "try:\n    (image\n     .copy()\n     .convert('nope')\n     .copy())\n"
        "except ValueError as e:\n    return self.transform(image), e.__traceback__.tb_lineno",
        "",
    ),
    "closed": (
        "closed = image.copy()\nclosed.close()\ntry:\n    self.cropping(closed)\n"
        "except ValueError:\n    return self.transform(image)",
        "",
    ),
    "own class": ("return self.transform(image), super().__eq__(self), __class__.__name__", ""),
    "thread": (
        "t = threading.Thread(target=self.transform, args=[image])\nt.start(), t.join()\n"
        "return self.transform(image)",
        "",
    ),
}


@pytest.mark.parametrize("name", SEMANTICS)
def test_rewritten_code_means_what_it_did(name):
    batches = assert_parity(
        lambda: dict(dataset=own(*SEMANTICS[name]), batch_size=12), level="partial", compiled=True
    )
    assert not isinstance(batches[1], type)


@pytest.mark.parametrize(
    "call",
    [
        "resize((150, 160))",
        "resize([150, 160], 2)",
        "resize(size=(200, 30), resample=Image.Resampling.BILINEAR)",
        "resize((160, 170))",
        "resize((90, 90), Image.HAMMING)",
        "resize((90, 90), 2, (1, 1, 50, 50))",
        "resize((40, 40), reducing_gap=2.0)",
        "resize((90, 90), True)",
        "resize((90, 90), size=(9, 9))",
        "resize((90.0, 90))",
        "resize((0, 90))",
        "resize(90)",
        "resize()",
        "convert('RGBA').resize((150, 160))",
        "convert('P').resize((150, 160))",
    ],
)
def test_resize_gives_pillows_image_or_error(call):
    body = f"image.info['dpi'] = 3\nx = image.{call}\nreturn repr([x.mode, x.info]), np.array(x)"
    assert_parity(lambda: dict(dataset=own(body), sampler=range(2)), [None], level="partial")


def patch_resize(patch, dataset):
    original = Image.Image.resize
    patch.setattr(Image.Image, "resize", lambda *given, **more: original(*given).rotate(9))


CHANGES = {
    "resize": patch_resize,
    "functional": lambda patch, _: patch.setattr(functional, "hflip", functional.vflip),
    "fromarray": lambda patch, _: patch.setattr(Image, "fromarray", lambda *_: None),
    "option": lambda _, dataset: setattr(dataset.transform.transforms[1], "p", 1),
    "hook": lambda _, dataset: dataset.module.register_forward_hook(lambda *_: torch.ones(1)),
    "forward": lambda _, dataset: setattr(dataset.module, "forward", lambda image: 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_calls_is_seen(name):
    body = """
with self.patching() as patch:
    before = self.transform(image), self.module(image)
    if i == 1:
        self.change(patch, self)
    resized = np.array(image.resize((150, 150)))
    return before, self.transform(image), self.module(image), resized"""

    def arguments():
        fields = dict(module=AsModule(), change=CHANGES[name], patching=pytest.MonkeyPatch.context)
        return dict(dataset=own(body, **fields), sampler=range(4))

    assert_parity(arguments, [None], level="partial", compiled=True)


def test_an_error_shows_the_users_line_and_names_the_sample():
    dataset = own(
        "x = self.transform(image)\nreturn self.check(i)", "def check(self, i): 1 / (i - 2)"
    )
    with pytest.raises(ZeroDivisionError) as raised:
        list(stoker.DataLoader(dataset, 4))
    lines = [frame.line for frame in traceback.extract_tb(raised.tb)[-2:]]
    assert lines == ["return self.check(i)", "def check(self, i): 1 / (i - 2)"]
    assert "2" in "".join(raised.value.__notes__)
    assert dispatch.ACTIVE.get() is None


@pytest.mark.parametrize("side", [160, 16])
@pytest.mark.parametrize("first", ["RandomResizedCrop", "Resize", "RandomCrop", "CenterCrop"])
def test_a_file_that_is_not_converted_fails_after_torchs_draws(tmp_path, first, side):
    paths = [tmp_path / f"{number}.jpg" for number in range(6)]
    for number, path in enumerate(paths):
        picture(160, 160, number).convert("L" if number == 4 else "RGB").save(path)
    paths[1].write_bytes(paths[1].read_bytes()[:2000])
    flip = transforms.RandomHorizontalFlip()
    compose = transforms.Compose([getattr(transforms, first)(side), flip, transforms.ToTensor()])
    dataset = own(
        "return self.transform(Image.open(self.paths[i]))", transform=compose, paths=paths
    )
    batches = assert_parity(lambda: dict(dataset=dataset, sampler=range(6)), level="partial")
    assert batches[3] is OSError


def without_options():
    vars(resize := transforms.Resize(4)).pop("max_size")
    return resize


def long_chain():
    branches = "".join(f"\n    elif i == {n}: return {n}" for n in range(200))
    return define("return self.f(i)", f"def f(self, i):\n    if i: pass{branches}")


ODD = {
    "no module": lambda: type("Proxy", (), {"__module__": property(), "__call__": print})(),
    "old transform": without_options,
    "meta tensor": lambda: transforms.Normalize(torch.zeros(3, device="meta"), [1] * 3),
    "deep syntax": long_chain,
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_object_that_is_never_used_does_no_harm(name):
    dataset = own("return self.transform(image)", unused=ODD[name]())
    assert_parity(lambda: dict(dataset=dataset, batch_size=12), level="partial", compiled=True)


def test_seeded_samples_do_not_depend_on_the_plan(root):
    def epoch(**options):
        return list(stoker.DataLoader(DATASETS["wrapper"](root), 2, seed=3, **options))

    assert_same(epoch(num_workers=2), epoch(optimize=False))


def test_code_that_reaches_no_rule_is_soon_left_alone():
    body = "return self.transform(image), self.is_original()"
    members = "def is_original(self): return sys._getframe().f_code is Own.is_original.__code__"
    (batch,) = stoker.DataLoader(own(body, members), SIZE)
    assert batch[1].tolist() == [False] * 12 + [True] * (SIZE - 12)


def test_stats_say_when_no_call_was_compiled():
    loader = stoker.DataLoader(own("return np.array(image.resize((8, 8), 0))"), 12)
    list(loader)
    assert loader.stats().compiled_batches == 0
    assert loader.stats().fallbacks == {"none of its calls was compiled or cached": 2}


def test_explain_names_the_line_and_the_fused_steps(root):
    text = str(stoker.DataLoader(DATASETS["wrapper"](root), 2).explain())
    assert "`random.random()`: Stoker has no batched version of this function" in text
    assert "RandomResizedCrop + RandomHorizontalFlip + PILToTensor   fused where" in text


def test_transforms_of_tensors_are_not_claimed():
    body = "return self.transform(torch.rand(3, 9, 9))"
    dataset = define(body, transform=transforms.Compose([transforms.Resize(4)]))
    assert_parity(lambda: dict(dataset=dataset, batch_size=12), level="none")
