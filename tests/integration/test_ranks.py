"""Two gloo ranks: killed with SIGKILL and resumed to the same weights, and under `stoker run`."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import stoker
from tests.helpers import assert_same, seed_everything
from tests.integration.ranks import on_two_ranks, torchrun
from tests.resuming import Noisy


def run(folder, seed, last):
    folder.mkdir(exist_ok=True)
    command = [
        sys.executable,
        "-W",
        "error::UserWarning",
        Path(__file__).with_name("train_ranks.py"),
    ]
    ranks = [subprocess.Popen([*command, folder, str(r), str(seed), str(last)]) for r in (0, 1)]
    try:
        return [rank.wait(120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("seed", [None, 5])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, seed):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(whole, seed, 0) == [0, 0]
    assert -signal.SIGKILL in run(broken, seed, 12)
    assert not (broken / "weights0").exists()
    assert run(broken, seed, 0) == [0, 0]
    for name in ("weights0", "weights1"):
        assert_same(torch.load(broken / name), torch.load(whole / name))


def test_stoker_run_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\ntorch.distributed.init_process_group('gloo')\n"
        "sampler = torch.utils.data.DistributedSampler(range(8))\n"
        "list(torch.utils.data.DataLoader(range(8), 2, sampler=sampler))\n"
        "torch.distributed.destroy_process_group()\n"
    )
    done = torchrun("-m", "stoker", "run", script)
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        assert f"stoker, rank {rank}: range, 8 samples" in done.stderr


def checkpoint_and_resume(folder):
    dist.init_process_group("gloo")
    for seed, keys in ((None, 2), (0, 1)):

        def make(seed=seed):
            sampler = stoker.DistributedSampler(dataset := Noisy(24))
            return stoker.DataLoader(dataset, 2, sampler=sampler, num_workers=1, seed=seed)

        seed_everything(dist.get_rank())
        next(batches := iter(loader := make()))
        saved = dcp.save({"loader": loader}, checkpoint_id=folder / str(seed))
        assert sum(".state" in key for key in saved.state_dict_metadata) == keys
        expected = [list(batches), list(loader.set_epoch(1) or loader)]
        seed_everything(9)
        dcp.load({"loader": (resumed := make())}, checkpoint_id=folder / str(seed))
        assert_same([list(resumed), list(resumed.set_epoch(1) or resumed)], expected)
    dist.destroy_process_group()


def test_torchs_distributed_checkpoint_keeps_each_ranks_state(tmp_path):
    on_two_ranks(checkpoint_and_resume, tmp_path)


class Parsed:
    def __len__(self):
        return 8

    @stoker.cached
    def __getitem__(self, index):
        return torch.full((100,), index)


def read_each_others_samples(folder):
    dist.init_process_group("gloo")
    order = [*range(dist.get_rank(), 8, 2)]
    loader = stoker.DataLoader(Parsed(), 2, sampler=order, num_workers=1, cache="10MB")
    list(loader)
    dist.barrier()
    order[:] = range(1 - dist.get_rank(), 8, 2)
    assert torch.cat(list(loader))[:, 0].tolist() == order
    assert (loader.stats().cache_hits, loader.stats().cache_misses) == (4, 0)
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_share_one_cache(tmp_path):
    on_two_ranks(read_each_others_samples, tmp_path)
