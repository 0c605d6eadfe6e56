"""An opened image gives its pixels to its conversion, if and only if nothing else can reach it."""

import contextlib
import gc
import weakref

import pytest
from PIL import Image
from torchvision import transforms
from torchvision.datasets.folder import pil_loader

import stoker
from stoker.planning.vision import jpeg, pillow_memory, png
from tests.helpers import assert_parity
from tests.planning.programs.notebook import define
from tests.planning.vision.samples import picture

pytestmark = pytest.mark.parity

MEMBERS = """
def keep(self, image):
    self.kept = image
    return image

def open(self, path):
    return self.keep(Image.open(path))

def fail(self, image):
    self.result = image
    raise KeyError
"""
# Bodies of a method that returns an RGB image, and may leave the opened one in `self.kept`.
MOVED = {
    "chained": "return Image.open(path).convert('RGB')",
    "named": "image = Image.open(path)\nrgb = image.convert('RGB')\nreturn rgb",
    "rebound": "image = Image.open(path)\nimage = image.convert('RGB')\nreturn image",
    "with": "with Image.open(path) as image:\n    return image.convert('RGB')",
    "torchvision's": "return pil_loader(path)",
}
COPIED = {
    "kept": "self.kept = image = Image.open(path)\nreturn image.convert('RGB')",
    "passed on": "return self.keep(Image.open(path)).convert('RGB')",
    "own open": "return self.open(path).convert('RGB')",
    "used before": "image = Image.open(path)\nself.keep(image)\nreturn image.convert('RGB')",
    "used after": "image = Image.open(path)\nx = image.convert('RGB')\nself.keep(image)\nreturn x",
    "used beside": "image = Image.open(path)\nreturn [image.convert('RGB'), self.keep(image)][0]",
    "repeated": "image = Image.open(path)\n"
    "x, self.kept = [image.convert('RGB') for _ in 'ab']\nreturn x",
    "loop": "image = Image.open(path)\nfor _ in 'ab':\n"
    "    self.kept, x = self.result, image.convert('RGB')\n    self.result = x\nreturn x",
    "global": "global image\nimage = Image.open(path)\nx = image.convert('RGB')\n"
    "self.kept = globals()['image']\nreturn x",
    "locals": "image = Image.open(path)\nx = image.convert('RGB')\n"
    "self.kept = locals()['image']\nreturn x",
    "finally": "try:\n    image = Image.open(path)\n    return image.convert('RGB')\n"
    "finally:\n    self.kept = image",
    "suppressed": "with contextlib.suppress(KeyError):\n    image = Image.open(path)\n"
    "    image = self.fail(image.convert('RGB'))\nself.kept = image\nreturn self.result",
}
GETITEM = """
self.kept = self.result = None
image = self.read(self.paths[i])
image.putpixel((0, 0), (1, 2, 3))
seen = repr([type(image), sorted(vars(image)), image.info, self.kept and self.kept.tobytes()])
return self.transform(image), seen
"""


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    paths = [root / name for name in ("a.jpg", "b.png", "grey.jpg", "c.bmp", "d.jpg", "cut.jpg")]
    for number, path in enumerate(paths):
        picture(20, 30, number).convert("L" if path.stem == "grey" else "RGB").save(path)
    picture(20, 30).save(paths[-2], progressive=True)
    paths[-1].write_bytes(paths[-1].read_bytes()[:700])
    return paths


def reading(body, paths):
    read = "def read(self, path):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    names = {"Image": Image, "pil_loader": pil_loader, "contextlib": contextlib}
    transform = transforms.Compose([transforms.Resize((9, 9)), transforms.ToTensor()])
    return define(GETITEM, MEMBERS + read, names=names, paths=paths, transform=transform)


def noting(notes, note, function):
    return lambda *given: notes.append(note) or function(*given)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", MOVED | COPIED)
def test_pixels_are_moved_only_where_that_cannot_show(name, paths, monkeypatch):
    moves, move = [], pillow_memory.moved
    monkeypatch.setattr(
        pillow_memory, "moved", lambda image: moves.append(image.format) or move(image)
    )
    assert jpeg.agrees_with_pillow()
    for module, note in ((jpeg, "decoded"), (png, "unfiltered")):
        monkeypatch.setattr(module, "decode", noting(moves, note, module.decode))

    def arguments():
        return dict(dataset=reading((MOVED | COPIED)[name], paths), sampler=range(len(paths)))

    seen = assert_parity(arguments, [None], level="partial")
    assert [each for each in seen if isinstance(each, type)] == [OSError]
    if name in MOVED:
        assert moves == ["decoded", "unfiltered", "decoded", "JPEG", "decoded"]
    else:  # Pillow has opened each file, and loads all but a plain JPEG or PNG.
        assert {"decoded"} <= set(moves) <= {"decoded", "unfiltered"}


def test_a_replaced_convert_is_given_an_ordinary_image(paths, monkeypatch):
    def convert(image, mode):
        image.copy().putpixel((1, 1), 0)
        return image.copy()

    def replace(loader, epoch, step):
        monkeypatch.undo()
        if step == 1:
            monkeypatch.setattr(Image.Image, "convert", convert)

    def arguments():
        return dict(dataset=reading(MOVED["chained"], paths), sampler=[0, 1])

    assert_parity(arguments, [None], replace, level="partial")


def test_the_opened_image_needs_no_collector(paths, monkeypatch):
    opened, move = [], pillow_memory.moved
    monkeypatch.setattr(
        pillow_memory,
        "moved",
        lambda image: opened.append(weakref.ref(image.load.__self__)) or move(image),
    )
    gc.disable()
    try:
        list(stoker.DataLoader(reading(MOVED["chained"], paths), sampler=[4]))
        assert [image() for image in opened] == [None]
    finally:
        gc.enable()
