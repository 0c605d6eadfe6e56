import dataclasses

import numpy as np
import pytest
import torch

import stoker
from stoker.planning.programs import hdf5
from tests.helpers import assert_parity, assert_same
from tests.planning.programs.notebook import SIZE, WORKERS, assert_compiled, define

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::stoker.DataWarning")


@pytest.fixture
def reading(tmp_path):
    numbers = np.random.default_rng(0).normal(0, 9, (SIZE, 4, 3))
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file["x"] = numbers.astype("f4")
        file["group/y"] = numbers[:, 0, 0].astype("i2")
        file.create_dataset("packed", data=numbers, chunks=(5, 2, 3), compression="gzip")
        file["flags"] = numbers > 0
        file["swapped"] = numbers.astype(">f4")
        file["names"] = [f"n{k}" for k in range(SIZE)]
    with h5py.File(path) as file:
        yield lambda body: define(body, names={"h5py": h5py}, path=path, file=file, x=file["x"])


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "body",
    [
        "return torch.from_numpy(self.x[i]).view(-1), self.file['group']['y'][i], self.x[i // 3]",
        "return self.file['packed'][i - 9, 1:3], self.x[i, 2, 0], self.file['flags'][i]",
        "with h5py.File(self.path, 'r') as file:\n    x = file['x'][i]\nreturn x * 2",
        "with h5py.File(self.path, mode='r') as file:\n    return int(file['group/y'][i])",
    ],
)
@pytest.mark.parametrize("min_selected", [1, 64])
def test_rows_are_read_a_batch_at_a_time(reading, body, workers, min_selected, monkeypatch):
    monkeypatch.setattr(hdf5, "_MIN_SELECTED", min_selected)
    assert_compiled(reading(body), workers, shuffle=True)


@pytest.mark.parametrize(
    "body",
    [
        "return self.file['swapped'][i]",
        "return self.file['names'][i]",
        "return self.file['absent'][i]",
        "return self.x[i + 5]",
        "return self.x[i, ::-1]",
        "return self.x[i : i + 1]",
        "with h5py.File(self.path) as file:\n    x = file['x']\nreturn x[i]",
        "with self.file as file:\n    return file['x'][i] if i < 0 else 0",
    ],
)
def test_other_reads_give_torchs_batches_or_errors(reading, body):
    dataset = reading(body)

    def arguments():
        dataset.file = h5py.File(dataset.path)
        return dict(dataset=dataset, batch_size=12)

    assert_parity(arguments, stops=[None])


@dataclasses.dataclass
class Record:
    row: int

    @property
    def next_row(self):
        self.row += 1
        return self.row


def test_a_row_that_a_record_names(reading):
    def with_records(name):
        dataset = reading(f"return self.x[self.records[i].{name}]")
        dataset.records = [Record(k % 5) for k in range(SIZE)]
        return dataset

    assert_compiled(with_records("row"))
    assert_parity(lambda: dict(dataset=with_records("next_row"), batch_size=12), level="none")


@pytest.mark.usefixtures("everything_pays")
@pytest.mark.parametrize(
    "body",
    ["return self.x[i]", "with h5py.File(self.path, 'r') as file:\n    return file['packed'][i]"],
)
def test_a_cache_keeps_the_rows_instead(reading, body):
    loader = stoker.DataLoader(dataset := reading(body), 12, cache="1MB")
    for _ in range(2):
        assert_same(list(loader), list(torch.utils.data.DataLoader(dataset, 12)))
    assert loader.stats().cache_hits == SIZE
