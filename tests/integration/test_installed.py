"""Real frameworks give the same numbers under `install()`, and Stoker's engine makes them."""

import datasets
import lightning
import pytest
import timm.data
import torch
import torch_geometric
import transformers
import webdataset
from accelerate import Accelerator
from torch.utils.data import DataLoader

import stoker
from stoker.loader.engine import Engine
from tests.helpers import Computed, assert_same, seed_everything
from tests.integration.test_hugging_face import stream
from tests.planning.vision.samples import write_photos

AUGMENTED = Computed(12, lambda index: {"x": torch.randn(3) + index})


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.losses = []

    def forward(self, x):
        loss = self.layers(x).square().mean()
        self.losses.append(loss.item())
        return {"loss": loss}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def loader():
    return DataLoader(AUGMENTED, 4, shuffle=True, num_workers=2)


def train(batches):
    optimiser = (model := Model()).configure_optimizers()
    for batch in (*batches, *batches):
        optimiser.zero_grad()
        model(**batch)["loss"].backward()
        optimiser.step()
    return model.losses


def with_lightning(folder):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(model := Model(), loader())
    return model.losses


def with_trainer(folder):
    options = {"per_device_train_batch_size": 4, "dataloader_num_workers": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, save_strategy="no", report_to=[], **options)
    transformers.Trainer(model := Model(), arguments, train_dataset=AUGMENTED).train()
    return model.losses


def with_timm(folder):
    images = timm.data.ImageDataset(str(write_photos(folder)))
    options = {"is_training": True, "use_prefetcher": False, "use_multi_epochs_loader": True}
    batches = timm.data.create_loader(images, 16, 4, num_workers=2, **options)
    return [*batches, *batches]


def with_pyg(folder):
    graphs = [
        torch_geometric.data.Data(torch.rand(n, 3), torch.randint(n, (2, 5))) for n in range(2, 9)
    ]
    batches = torch_geometric.loader.DataLoader(graphs, 3, True, num_workers=2)
    sampled = torch_geometric.loader.RandomNodeLoader(graphs[-1], 2, shuffle=True)
    return [batch.to_dict() for batch in (*batches, *sampled)]


def with_a_table(folder):
    rows = datasets.table.InMemoryTable.from_pydict({"x": torch.rand(12, 3).tolist()})
    table = datasets.Dataset(rows, fingerprint="rows")
    table.set_format("torch")
    return train(DataLoader(table, 4, True, num_workers=2))


def with_webdataset(folder):
    for shard in range(2):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for row in range(5):
                writer.write({"__key__": f"{shard}{row}", "cls": shard * 5 + row})
    samples = webdataset.WebDataset(str(folder / "{0..1}.tar"), shardshuffle=False).decode()
    return list(webdataset.WebLoader(samples.to_tuple("cls"), batch_size=2, num_workers=2))


RUNS = {
    "Lightning": with_lightning,
    "Fabric": lambda folder: train(lightning.Fabric(accelerator="cpu").setup_dataloaders(loader())),
    "Accelerate": lambda folder: train(Accelerator(cpu=True).prepare(loader())),
    "Trainer": with_trainer,
    "timm": with_timm,
    "PyG": with_pyg,
    "datasets": with_a_table,
    "streaming": lambda folder: list(DataLoader(stream().shuffle(0), 2, num_workers=2)),
    "WebDataset": with_webdataset,
}


@pytest.mark.parametrize("name", RUNS)
def test_the_numbers_are_those_of_a_plain_run(name, tmp_path, monkeypatch):
    seed_everything(0)
    expected, totals = RUNS[name](tmp_path), []
    monkeypatch.setattr(Engine, "on_first_use", lambda explanation: totals)
    seed_everything(0)
    stoker.install()
    try:
        assert_same(RUNS[name](tmp_path), expected)
    finally:
        stoker.uninstall()
    assert sum(each.batches for each in totals) >= len(expected) > 0


def test_lightning_resumes_our_loader_from_the_last_batch_of_an_epoch(tmp_path):
    def fit(**options):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1
        )
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=saver)
        seed_everything(0)
        (model := Model()).layers[0].p = 0
        trainer.fit(model, stoker.DataLoader(AUGMENTED, 4, True, seed=0), **options)
        return model.losses

    assert fit()[3:] == fit(ckpt_path=tmp_path / "step=3.ckpt")
