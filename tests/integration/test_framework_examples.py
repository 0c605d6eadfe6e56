"""Each adapter's example, on two ranks: killed with SIGKILL, and run again to the same weights."""

import pytest
import torch

from tests.helpers import assert_same
from tests.integration.ranks import torchrun


@pytest.mark.ranks
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_a_killed_run_resumes_to_the_same_weights(framework, tmp_path):
    def run(name, step_to_die_at=0):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        script = f"examples/with_{framework}.py"
        return torchrun("-m", "tests.integration.watched", str(step_to_die_at), script, folder)

    assert "SIGKILL" in run("broken", 13).stderr
    for done in (run("whole"), run("broken")):
        assert done.returncode == 0, done.stderr
    for rank in ("rank0.pt", "rank1.pt"):
        whole, resumed = (torch.load(tmp_path / name / rank) for name in ("whole", "broken"))
        assert_same(resumed["weights"], whole["weights"])
        assert (whole["steps"], resumed["steps"]) == (21, 11)
        assert (whole["batches"], resumed["skip_errors"]) == (21, {3})
        assert resumed["batches"] >= 11
