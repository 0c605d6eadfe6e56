"""Two gloo ranks are killed with SIGKILL, and resumed to the same weights."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_same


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
