"""Images that travel as bytes, and are converted where they arrive."""

import pytest
import torch
from torch.utils import data

from stoker.delivery.transfer import ConvertingTransfer
from stoker.planning import patches
from stoker.transport import unconverted
from stoker.transport.pool import Pool
from tests.delivery.pretend_cuda import PretendCuda
from tests.helpers import assert_parity, assert_same

transforms = pytest.importorskip("torchvision.transforms")

from tests.planning.vision.samples import cifar, write_photos  # noqa: E402
from tests.planning.vision.test_own_classes import photos  # noqa: E402
from tests.planning.vision.test_transforms import meddle, training  # noqa: E402


def ending(*steps):
    return cifar(transforms.Compose([transforms.RandomCrop(8), *steps]))


#: With how many of two batches travel as bytes.
DATASETS = {
    "whole batches": (lambda root: cifar(training()), 2),
    "grey": (lambda root: cifar(training(transforms.Grayscale())), 2),
    "own transform": (lambda root: cifar(training(meddle)), 2),
    "own class": (lambda root: data.Subset(photos(write_photos(root)), [*range(5)] * 2), 2),
    "halves": (
        lambda root: ending(transforms.PILToTensor(), transforms.ConvertImageDtype(torch.bfloat16)),
        2,
    ),
    "two tables": (
        lambda root: (
            cifar(training(), count=7)
            + cifar(transforms.Compose([transforms.CenterCrop(10), transforms.ToTensor()]), count=3)
        ),
        1,
    ),
    "bytes already": (lambda root: ending(transforms.PILToTensor()), 0),
    "erased": (lambda root: ending(transforms.ToTensor(), transforms.RandomErasing()), 0),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_a_device_is_sent_bytes(name, workers, tmp_path, monkeypatch):
    make, count = DATASETS[name]
    cuda, arrived, convert = PretendCuda(monkeypatch), [], ConvertingTransfer._converted

    def on_arrival(transfer, batch):
        cuda.synchronize()  # A real stream runs the conversion after the copy.
        if type(batch) is unconverted.Unconverted:
            arrived.append(cuda.is_safe(batch.pixels) and cuda.is_safe(batch.table))
        return convert(transfer, batch)

    monkeypatch.setattr(ConvertingTransfer, "_converted", on_arrival)
    # The stand-in replaces `Tensor.to`, for which a plan would leave `ToTensor` as written.
    monkeypatch.setattr(patches, "is_original_at", lambda owner, name: True)
    arguments = dict(dataset=make(tmp_path), batch_size=5, num_workers=workers)
    assert_parity(arguments.copy, [None], compiled=True, device="cuda")
    assert arrived == [True] * count


@pytest.mark.parametrize("shape", [(3, 5, 7, 3), (2, 1, 1, 1), (70, 32, 32, 3), (2, 300, 300, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_both_conversions_look_each_byte_up(shape, dtype):
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    table = (torch.randn(shape[3], 256) * 99).to(dtype)
    expected = torch.stack([row[pixels[..., c].long()] for c, row in enumerate(table)], 1)
    batch = unconverted.Unconverted({"x": [pixels], "y": "label"}, pixels, table)
    assert_same(batch.converted(Pool()), {"x": [expected], "y": "label"})
    assert_same(unconverted._with_torch(pixels.permute(0, 3, 1, 2), table), expected)
