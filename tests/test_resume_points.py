"""What the adapters need of a device. The rest of their tests need frameworks: see integration/."""

import pytest
import torch

from stoker.integrations import resume_points
from tests.resuming import stored


def assert_draws_again(device, draw):
    generators = resume_points.generators([], device)
    saved, first = stored(generators.read()), draw()
    assert not torch.equal(draw(), first)
    generators.write(saved)
    assert torch.equal(draw(), first)


def test_a_device_s_generator_is_restored(monkeypatch):
    held = {torch.device("cuda", 1): (generator := torch.Generator())}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: held[device].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, device: held[device].set_state(s))
    assert_draws_again(torch.device("cuda", 1), lambda: torch.rand(4, generator=generator))


@pytest.mark.gpu
def test_a_real_one():
    assert_draws_again(torch.device("cuda"), lambda: torch.rand(4, device="cuda"))
