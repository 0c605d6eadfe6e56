"""Transforms that are given arrays or tensors in the place of Pillow's images."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, assert_compiled, define
from tests.planning.vision.samples import cifar, noise, resizes_bytes

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:The transform `ToTensor")]

BODY = "return self.transform(self.x[i]), i"
ARRAYS = {
    "RGB": noise(SIZE, 12, 10, 3),
    "planes": noise(SIZE, 3, 12, 10).transpose(0, 2, 3, 1),
    "grey": noise(SIZE, 12, 10),
    "one channel": noise(SIZE, 12, 10, 1),
    "large": noise(SIZE, 100, 99, 3),
    "list": [*noise(SIZE, 12, 10, 3)],
    "list of sizes": [noise(10 + n, 120 - n, 3, seed=n) for n in range(SIZE)],
}
OTHERS = {
    "float32": noise(SIZE, 12, 10, 3).astype(np.float32) / 255,
    "float64": noise(SIZE, 12, 10) / 255,
    "tensors": torch.from_numpy(noise(SIZE, 3, 12, 10)),
    "grey tensors": torch.from_numpy(noise(SIZE, 12, 10)),
    "float tensors": torch.from_numpy(noise(SIZE, 1, 12, 10)) / 255,
    "list of tensors": [*torch.from_numpy(noise(SIZE, 3, 12, 10)) / 255],
}


def through_pillow(library=T, *more):
    steps = [library.RandomCrop(9, padding=2), library.RandomHorizontalFlip(), library.ToTensor()]
    return library.Compose([library.ToPILImage(), *steps, *more])


def on_tensors(library=T):
    steps = [library.ToTensor(), library.RandomCrop(9), library.Normalize([0.4], [0.3])]
    return library.Compose(steps)


def strides(samples):
    return [(image, image.stride()) for image, _ in samples]


@pytest.mark.parametrize("library", [T, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ARRAYS | OTHERS)
def test_to_pil_image(name, library):
    x = (ARRAYS | OTHERS)[name]
    assert_compiled(define(BODY, x=x, transform=through_pillow(library)), shuffle=True)


@pytest.mark.parametrize("library", [T, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ARRAYS)
def test_to_tensor(name, library):
    assert_compiled(define(BODY, x=ARRAYS[name], transform=on_tensors(library)), shuffle=True)


@pytest.mark.parametrize("library", [T, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("is_normalised_first", [False, True])
def test_padding_floats(library, is_normalised_first):
    steps = [library.Pad(1), library.RandomCrop(12, 3), library.CenterCrop(15)]
    steps.insert(0 if is_normalised_first else 3, library.Normalize([0.4], [0.3]))
    dataset = define(BODY, x=ARRAYS["RGB"], transform=library.Compose([library.ToTensor(), *steps]))
    level = "partial" if is_normalised_first else "full"
    assert_parity(lambda: dict(dataset=dataset, batch_size=6), level=level, compiled=True)


@resizes_bytes
@pytest.mark.parametrize("shape", [(3, 12, 10), (1, 12, 10), (3, 100, 120)])
def test_tensors_of_bytes(shape):
    steps = [v2.RandomResizedCrop(9), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)]
    x = torch.from_numpy(noise(SIZE, *shape))
    assert_compiled(define(BODY, x=x, transform=v2.Compose(steps)), shuffle=True)
    assert_compiled(define(BODY, x=x, transform=T.RandomCrop(9, padding=2)), shuffle=True)


def test_in_a_concatenation_with_workers():
    parts = [define(BODY, x=ARRAYS[name], transform=on_tensors()) for name in ("RGB", "planes")]
    assert_compiled(data.ConcatDataset(parts), 2, shuffle=True)


def test_pixels_in_the_columns_of_a_table():
    body = "return self.transform(self.x.iloc[i, 1:].values.astype(np.uint8).reshape((9, 9, 1)))"
    table = pd.DataFrame(noise(SIZE, 82).astype(np.int64))
    assert_compiled(define(body, x=table, transform=through_pillow()))


def test_a_grey_array_that_is_converted_to_rgb():
    body = "return self.transform(Image.fromarray(self.x[i]).convert('RGB'))"
    transform = T.Compose([T.RandomRotation(20), T.ToTensor(), T.Normalize([0, 1, 2], [1, 2, 3])])
    assert_compiled(define(body, names={"Image": Image}, x=ARRAYS["grey"], transform=transform))


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("transform", [T.ToTensor(), through_pillow()], ids=["alone", "Pillow"])
def test_a_collate_fn_sees_torchs_strides(name, transform):
    dataset = define(BODY, x=ARRAYS[name], transform=transform)
    assert_parity(lambda: dict(dataset=dataset, batch_size=6, collate_fn=strides))


@pytest.mark.parametrize(
    ("x", "transform"),
    [
        (OTHERS["float32"], on_tensors()),
        (OTHERS["tensors"], on_tensors()),
        (OTHERS["float32"] * 2 - 1, through_pillow()),
        (ARRAYS["RGB"], T.Compose([T.ToPILImage("YCbCr"), T.Grayscale(), T.ToTensor()])),
        (ARRAYS["RGB"], T.Compose([T.RandomCrop(4), T.ToTensor()])),
        (ARRAYS["RGB"], T.ToPILImage()),
        (ARRAYS["RGB"], T.Compose([T.ToTensor(), T.Pad(1, fill=-0.0)])),
        (ARRAYS["RGB"][..., ::-1], on_tensors()),
        ([each[::-1] for each in ARRAYS["list"]], on_tensors()),
        (noise(SIZE, 12, 10, 4), through_pillow()),
    ],
)
def test_anything_else_is_not_batched(x, transform):
    dataset = define(BODY, x=x, transform=transform)
    assert_parity(lambda: dict(dataset=dataset, batch_size=6))
    assert stoker.DataLoader(dataset, 6).explain().level != "full"


def test_a_mode_that_is_set_between_batches():
    def make():
        steps = T.Compose([T.ToPILImage(), T.Grayscale(), T.ToTensor()])
        return dict(dataset=define(BODY, x=ARRAYS["RGB"], transform=steps), batch_size=6)

    def between(loader, epoch, step):
        loader.dataset.transform.transforms[0].mode = "YCbCr" if step % 2 else None

    assert_parity(make, between=between, level="full")


@pytest.mark.parametrize("view", ["x", "x[2:, ::2]", "np.asfortranarray(x)", "x[::-1]", "x[:1]"])
def test_to_tensor_of_an_array_in_code_that_runs_for_each_sample(view):
    body = f"x = self.x[random.randrange(5)]\nreturn self.transform({view}), i"
    transform = T.Compose([T.ToTensor(), T.Normalize([0.4] * 3, [0.3] * 3)])
    options = dict(dataset=define(body, x=ARRAYS["large"], transform=transform), batch_size=6)
    is_fused = view not in ("x[::-1]", "x[:1]")
    assert_parity(lambda: options | {"collate_fn": strides}, level="partial", compiled=is_fused)


def test_to_tensor_of_an_array_that_the_users_step_makes_of_a_tensor():
    steps = [T.PILToTensor(), lambda x: x.permute(1, 2, 0).numpy(), v2.ToTensor(), T.CenterCrop(8)]
    assert_parity(lambda: dict(dataset=cifar(T.Compose(steps)), batch_size=5))
