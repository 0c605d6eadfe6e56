"""What the adapters stored in format 1, put into a new checkpoint, resumes to the same weights."""

from pathlib import Path

import pytest
import torch

from tests.helpers import assert_same
from tests.integration import test_accelerate, test_lightning, test_transformers
from tests.integration.toys import KEPT, shuffled

FORMAT_1 = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=True)


@pytest.fixture(autouse=True)
def dropout_draws_for_each_element(monkeypatch):
    """So it did when the generators were stored. Some builds of torch draw one seed for MKL."""

    def dropout(x, p, training, inplace):
        return x * (torch.rand(x.shape, dtype=torch.float64) < 1 - p) / (1 - p) if training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)


def loader():
    """Never change this, or the runs below: the stored parts were saved from them."""
    return shuffled(num_workers=1)


def test_lightning_s(tmp_path):
    saver = test_lightning.saver(tmp_path, saved := [], ["on_train_batch_end"])
    expected = test_lightning.fit(loader, 0, [saver])[1]
    checkpoint = torch.load(path := saved[5], weights_only=True)
    torch.save(checkpoint | {"stoker": FORMAT_1["lightning"]}, path)
    assert_same(test_lightning.fit(loader, 1, checkpoint=path)[1], expected)


def test_accelerate_s(tmp_path):
    expected = (run := test_accelerate.Run(loader, 0, checker=KEPT)).train(tmp_path)
    torch.save(FORMAT_1["accelerate"], run.saved[6][0] / "stoker_0.pt")
    resumed = test_accelerate.Run(loader, 1, checker=KEPT)
    assert_same(resumed.train(checkpoint=run.saved[6]), expected)


def test_the_trainer_s(tmp_path, monkeypatch):
    test_transformers.trust_own_checkpoints(monkeypatch)
    options = test_transformers.EACH_STEP | {"dataloader_num_workers": 1}
    expected = test_transformers.train(tmp_path, **options)[1]
    torch.save(FORMAT_1["transformers"], (path := tmp_path / "checkpoint-6") / "stoker_0.pt")
    assert_same(test_transformers.train(tmp_path / "again", path, **options)[1], expected)
