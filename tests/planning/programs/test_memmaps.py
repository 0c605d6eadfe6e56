import numpy as np
import pytest

from tests.helpers import assert_parity
from tests.planning.programs.notebook import WORKERS, assert_compiled, define

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::stoker.DataWarning")


@pytest.fixture
def reading(tmp_path):
    tokens = np.arange(240, dtype=np.uint16)
    shards = [str(tmp_path / f"{n}.bin") for n in range(2)]
    for number, shard in enumerate(shards):
        (tokens + number).tofile(shard)
    np.save(saved := tmp_path / "rows.npy", tokens.reshape(24, 10).astype("f4"))
    return lambda body: define(body, path=shards[0], shards=shards, saved=saved)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "body",
    [
        "data = np.memmap(self.path, dtype=np.uint16, mode='r')\n"
        "x = torch.from_numpy(data[i : i + 8].astype(np.int64))\n"
        "return x, torch.from_numpy(data[i + 1 : i + 9].astype(np.int64)), len(data)",
        "return np.array(np.memmap(self.path, 'i2', 'r', offset=4, shape=(30, 5))[i])",
        "return torch.tensor(np.load(self.saved, mmap_mode='r')[i, 2:])",
        "data = np.memmap(self.shards[i // 12], dtype='uint16', mode='r')\n"
        "return data[i % 12 * 4 : i % 12 * 4 + 4].astype(np.int32)",
    ],
)
def test_a_file_is_mapped_once_for_a_batch(reading, body, workers):
    assert_compiled(reading(body), workers, shuffle=True)


@pytest.mark.parametrize(
    "body",
    [
        "return np.memmap(self.path, dtype='i2')[i]",
        "return np.memmap(self.path + 'x', dtype='i2', mode='r')[i]",
        "return np.array(np.memmap(self.path, dtype='i2', mode='r')[i * 10 : i * 10 + 12])",
        "return np.array(np.memmap(self.path, dtype='i2', mode='r', offset=2 * i, shape=(3,)))",
        "return np.load(self.path, mmap_mode='r')[i]",
    ],
)
def test_other_maps_give_torchs_batches_or_errors(reading, body):
    assert_parity(lambda: {"dataset": reading(body), "batch_size": 12})


def test_a_file_that_is_written_between_batches_is_read_anew(reading):
    dataset = reading("return np.memmap(self.path, dtype='i2', mode='r')[i]")

    def write(loader, epoch, step):
        np.full(30, step, "i2").tofile(dataset.path)

    assert_parity(lambda: {"dataset": dataset, "batch_size": 8}, between=write, compiled=True)
