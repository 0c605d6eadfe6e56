"""Reading and writing Pillow's images in place, and by a copy where their rows are apart."""

import pytest
from PIL import Image
from torchvision import transforms

from stoker.planning.vision import pillow_memory
from stoker.planning.vision.images import Images
from tests.helpers import assert_parity
from tests.planning.vision.samples import cifar, noise

pytestmark = pytest.mark.parity


@pytest.fixture(params=["in place", "padded rows", "several blocks", "unknown structure"])
def layout(request, monkeypatch):
    before = Image.core.get_alignment(), Image.core.get_block_size()
    if request.param == "padded rows":
        Image.core.set_alignment(64)
    elif request.param == "several blocks":
        Image.core.set_block_size(4096)
    elif request.param == "unknown structure":
        monkeypatch.setattr(pillow_memory, "table_offset", lambda: None)
    yield request.param
    Image.core.set_alignment(before[0])
    Image.core.set_block_size(before[1])


@pytest.mark.parametrize("shape", [(90, 70, 3), (90, 70)])
def test_a_window_comes_back_as_pillows_own_crop(layout, shape):
    image = Image.fromarray(noise(*shape) // 100).copy()
    assert (pillow_memory.pixels_of(image) is not None) == (layout == "in place")
    images = Images.of_pillow(image)
    images.crop(3, 5, 80, 61)
    images.flip_horizontally(True)
    ours = images.to_pillow()
    theirs = image.crop((5, 3, 66, 83)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert ours == theirs
    assert sorted(ours.getcolors()) == sorted(theirs.getcolors())


def test_pixels_are_the_images_own_and_outlive_it():
    image = Image.new("L", (300, 200))
    pixels = pillow_memory.pixels_of(image)
    image.putpixel((1, 2), 9)
    image.close()
    assert pixels.nonzero()[0].tolist() == [601]


def test_images_between_the_users_steps_equal_torchs(layout):
    def stain(image):
        image.putpixel((0, 0), (1, 2, 3))
        return image

    steps = [stain, transforms.Resize((50, 60)), stain, transforms.ToTensor()]
    dataset = cifar(transforms.Compose(steps), size=(40, 41))
    assert_parity(lambda: dict(dataset=dataset, batch_size=4), level="partial", compiled=True)
