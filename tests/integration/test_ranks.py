"""Two gloo ranks: killed with SIGKILL and resumed to the same weights, and under `stoker run`."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_same
from tests.integration.ranks import torchrun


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
