"""The names and files that the manual's code blocks take for granted.

Every page gets `common()`. For more, decorate a function with `@page("NAME")`, where `NAME.md` is
the page. It runs in the page's own empty folder, and returns the names to add.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import stoker

PAGES = {}
#: Pages to run with the integration tests, besides those that start programs or use an adapter.
SLOW = {"text"}

_TRAINING_SCRIPT = """
import torch
from torch.utils.data import DataLoader

def make_loader():
    return DataLoader(torch.rand(64, 2), batch_size=8)

if __name__ == "__main__":
    weights = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for batch in make_loader():
        (batch @ weights).sum().backward()
        optimizer.step()
"""


def page(name):
    return lambda function: PAGES.setdefault(name, function)


def common():
    """Stoker's public names, a small dataset and loader, a model, and `train.py`."""
    Path("train.py").write_text(_TRAINING_SCRIPT)
    dataset = stoker.TensorDataset(torch.rand(16, 2), torch.arange(16) % 2)
    return {
        **{name: getattr(stoker, name) for name in stoker.__all__},
        "stoker": stoker,
        "torch": torch,
        "np": np,
        "dataset": dataset,
        "loader": stoker.DataLoader(dataset, batch_size=8, shuffle=True),
        "model": torch.nn.Linear(2, 2),
        "train": lambda batch: None,
        "epochs": 2,
    }


def write_images(folder):
    """Writes an `ImageFolder` of four small JPEGs."""
    image = pytest.importorskip("PIL.Image").new("RGB", (40, 30), "teal")
    for number in range(4):
        Path(folder, str(number % 2)).mkdir(parents=True, exist_ok=True)
        image.save(Path(folder, str(number % 2), f"{number}.jpg"))


@page("images")
def images():
    vision = pytest.importorskip("torchvision")
    write_images("train")
    return {
        **{name: getattr(vision.transforms, name) for name in vision.transforms.transforms.__all__},
        "ImageFolder": vision.datasets.ImageFolder,
        "AddNoise": lambda: lambda image: image,
    }


@page("corpora")
def corpora():
    pytest.importorskip("pyarrow")
    pytest.importorskip("fsspec")
    from tests.files import corpora as files

    pytest.importorskip("torchvision")
    files.corpus(Path("web"), "parquet", longest=1000)
    files.corpus(Path("code"), "jsonl", longest=1000)
    write_images("photos")
    photo = Path("photos/0/0.jpg").read_bytes()
    members = [("a.jpg", photo), ("a.cls", b"0"), ("b.jpg", photo), ("b.cls", b"1")]
    for name in ("0000.tar", "0001.tar"):
        files.write_tar(Path("photos", name), members)
    return {}


@page("text")
def text():
    import datasets
    import transformers

    from tests.integration.test_text import encoded, new_tokenizer

    return {
        "table": datasets.Dataset.from_dict(encoded()),
        "tokenizer": new_tokenizer(),
        "DataCollatorForLanguageModeling": transformers.DataCollatorForLanguageModeling,
    }


@page("sequences")
def sequences():
    return {"token_lists": [list(range(1, length)) for length in range(2, 20)]}


@page("frameworks")
def frameworks():
    import accelerate
    import lightning
    import transformers

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def forward(self, x):
            return {"loss": self.layer(x).square().mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    Path("package").mkdir()
    Path("package/train.py").write_text(_TRAINING_SCRIPT)
    model = Module()
    dataset = stoker.StackDataset(x=torch.rand(16, 2))
    return {
        "model": model,
        "dataset": dataset,
        "loader": stoker.DataLoader(dataset, batch_size=8),
        "optimizer": model.configure_optimizers(),
        "arguments": transformers.TrainingArguments("runs", use_cpu=True, report_to=[]),
        "accelerator": accelerate.Accelerator(cpu=True),
    }
