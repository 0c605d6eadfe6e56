"""An opened file is decoded by Stoker, a JPEG only where it is used, and no code can tell."""

import copy
import io
import pickle
import random
import textwrap

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin
from torchvision import transforms
from torchvision.transforms import functional

from stoker.planning.vision import jpeg, jpeg_crops, png
from tests.helpers import assert_parity
from tests.planning.programs.notebook import define
from tests.planning.vision.samples import picture

pytestmark = pytest.mark.parity

SIZE = 240, 320
OPENINGS = {
    "converted": "image = Image.open(path).convert('RGB')",
    "from bytes": "image = Image.open(io.BytesIO(path.read_bytes())).convert('RGB')",
    "from a file": "with open(path, 'rb') as file:\n    image = Image.open(file).convert('RGB')",
    "as opened": "image = Image.open(path)",
    "kept": "image = Image.open(path)\nimage.size\nimage = image.convert('RGB')",
    "loaded": "with Image.open(path) as image:\n    image.load()",
}
USES = [
    "x = image",
    "x = image.crop((5, 6, 70, 80)).transpose(0).crop((-3, 2, 40, 90.5))",
    "x = image.crop((5, 6, 70, 80))\nimage.paste((1, 2, 3), (0, 0, 50, 50))",
    "x = image.copy()\nImageDraw.Draw(x).line((0, 0, 99, 99))",
    "x = image.convert('L')",
    "x = image.resize((90, 100))\nx.putalpha(7)",
    "x = self.crop(image)\nself.crop(image).putpixel((0, 0), 9)",
    "x = image.copy()\nx.thumbnail((30, 30))",
    "x = pickle.loads(pickle.dumps(image.copy()))",
    "x = copy.deepcopy(image.copy())",
    "x = ImageOps.exif_transpose(image)",
    "x = Image.new('RGB', (50, 50))\nx.paste(image.crop((9, 9, 30, 30)))",
    "x = Image.fromarray(pixels := np.array(image))\npixels[:] = 0",
    "a = np.asarray(image)\nx = Image.fromarray(a[::2] * a.flags.writeable + a.flags.owndata)",
    "x = Image.fromarray(np.array(image, dtype=np.float32)[..., 0])",
    "x = image.copy()\nx.info['core'] = type(x.im).__name__",
]
SEEN = """
self.tensor(x.convert('RGB'))
return [repr([type(e), sorted(vars(e)), e.mode, e.size, e.info, e.tobytes()]) for e in (x, image)]
"""


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number in range(3):
        picture(*SIZE, number).save(root / f"{number}.jpg", subsampling=number, quality=95)
    return sorted(root.iterdir())


def reading(paths, *lines):
    modules = Image, ImageDraw, ImageOps, copy, io, pickle, random, functional
    names = {module.__name__.rpartition(".")[2]: module for module in modules}
    body = "\n".join(["path = self.paths[i]", "random.random()", *lines])
    crop = transforms.Compose([transforms.RandomResizedCrop(20, (0.05, 0.1))])
    tensor = transforms.Compose([transforms.RandomCrop(20), transforms.ToTensor()])
    dataset = define(body, names=names, paths=paths, crop=crop, tensor=tensor)
    return lambda: dict(dataset=dataset, sampler=range(len(paths)))


@pytest.fixture
def decoded(monkeypatch):
    """The share of a photo's pixels that each decoding made."""
    assert jpeg.agrees_with_pillow()
    assert jpeg_crops.agrees_with_pillow()
    shares, decode = [], jpeg.decode

    def measured(*given):
        shares.append(len(pixels := decode(*given)) / (4 * np.prod(SIZE)))
        return pixels

    monkeypatch.setattr(jpeg, "decode", measured)
    return shares


@pytest.mark.parametrize("cache", [0, pytest.param("9MB", marks=pytest.mark.slow)])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("opening", ["converted", "as opened", "loaded"])
def test_every_use_sees_what_pillow_gives(paths, opening, use, cache):
    seen = assert_parity(reading(paths, OPENINGS[opening], use, SEEN), compiled=True, cache=cache)
    assert not any(isinstance(each, type) for each in seen)


@pytest.mark.parametrize(
    "use",
    [
        "self.tensor(image)",
        "self.tensor(self.crop(image))",
        "functional.to_tensor(functional.hflip(functional.crop(image, 20, 30, 90, 100)))",
        "np.array(image.crop((30, 20, 130, 110)))",
    ],
)
@pytest.mark.parametrize("opening", OPENINGS)
def test_only_the_used_part_is_decoded(paths, opening, use, decoded):
    assert_parity(reading(paths, OPENINGS[opening], f"return {use}"), [None], compiled=True)
    assert len(decoded) == 3
    assert max(decoded) < 0.3


def test_a_file_with_several_views_is_decoded_once(paths, decoded):
    views = "return [self.tensor(image) for _ in range(4)]"
    assert_parity(reading(paths, OPENINGS["converted"], views), [None], compiled=True)
    assert decoded[1:] == [1, 1, 1]  # The first view of all could not know of the others.


@pytest.mark.parametrize("opening", OPENINGS)
def test_the_cache_spares_decoding(paths, opening, decoded):
    arguments = reading(paths, OPENINGS[opening], "return self.tensor(image)")
    assert_parity(arguments, [None] * 3, compiled=True, cache="9MB")
    assert decoded == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("opening", OPENINGS)
def test_a_damaged_file_fails_where_it_does_in_pillow(paths, opening, tmp_path):
    raw = paths[0].read_bytes()
    table = raw.index(b"\xff\xc4") + 5
    contents = [
        raw[:-40],
        raw[:-900] + b"\xff\xd8" + raw[-900:],
        raw[:table] + b"\x03" + raw[table + 1 :],
        raw[:-900] + raw[-2:],
    ]
    damaged = [tmp_path / f"{number}.jpg" for number in range(len(contents))]
    for path, content in zip(damaged, contents, strict=True):
        path.write_bytes(content)
    steps = "\n".join([OPENINGS[opening], "part = image.crop((0, 0, 30, 30))"])
    attempt = "try:\n" + "".join(f"    {line}\n" for line in steps.splitlines())
    lines = attempt, "except OSError as error:\n    return str(error)", "return self.tensor(part)"
    seen = assert_parity(reading(damaged, *lines), [None], level="partial")
    assert "truncated" in seen[1][0]


@pytest.mark.parametrize("cache", [0, "9MB"])
@pytest.mark.parametrize(
    "lines",
    [
        # An image outlives its file's contents.
        """
        if i == 0 and not os.path.exists(own := self.own):
            Path(own).write_bytes(path.read_bytes())
        before = Image.open(self.own).convert('RGB')
        Path(self.own).write_bytes(self.paths[i - 2].read_bytes())
        return self.tensor(Image.open(self.own).convert('RGB')), self.tensor(before)
        """,
        # An edit of one image's `info` is not the file's.
        """
        edited = Image.open(path)
        edited.info['note'] = lambda: None
        return self.tensor(edited.convert('RGB')), repr(Image.open(path).convert('RGB').info)
        """,
        """
        image = Image.open(path).convert('RGB')
        image.info['notes'] = []
        (part := image.crop((0, 0, 90, 90))).info['notes'].append(1)
        return self.tensor(part), len(image.info['notes'])
        """,
        """
        with open(path, 'rb') as file:
            return self.tensor(Image.open(file).convert('RGB')), file.tell()
        """,
    ],
    ids=["rewritten file", "edited info", "list in info", "position"],
)
def test_an_image_is_independent_of_its_file_and_of_other_images(paths, lines, cache, tmp_path):
    arguments = reading(paths, textwrap.dedent(lines))
    arguments()["dataset"].own = str(tmp_path / "own.jpg")
    assert_parity(arguments, [None] * 3, compiled=True, cache=cache)


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    """An RGB and a grey file with text, and one that has its text after its pixels."""
    root = tmp_path_factory.mktemp("pngs")
    (text := PngImagePlugin.PngInfo()).add_text("note", "a text")
    for name, mode in (("a", "RGB"), ("b", "L"), ("c", "RGB")):
        picture(100, 120).convert(mode).save(root / f"{name}.png", pnginfo=text)
    raw = (root / "c.png").read_bytes()
    start, stop = raw.index(b"tEXt") - 4, raw.index(b"IDAT") - 4
    (root / "c.png").write_bytes(raw[:start] + raw[stop:-12] + raw[start:stop] + raw[-12:])
    return sorted(root.iterdir())


@pytest.mark.parametrize("opening", ["as opened", "loaded"])
@pytest.mark.parametrize(
    "use",
    [
        "x = image.crop((5, 6, 70, 80))\nx.putpixel((0, 0), 9)",
        "x = image.resize((90, 100))\nx.info['text'] = image.text",
        "x = self.crop(image)\nimage.paste(1, (0, 0, 50, 50))",
        "x = Image.fromarray(np.array(image))\nimage.seek(0)",
    ],
)
def test_a_png_that_is_not_converted_at_once(pngs, opening, use, monkeypatch):
    heights, decode = [], png.decode
    monkeypatch.setattr(png, "decode", lambda file: heights.append(file.height) or decode(file))
    assert_parity(reading(pngs, OPENINGS[opening], use, SEEN), [None])
    assert heights == [100, 100]
