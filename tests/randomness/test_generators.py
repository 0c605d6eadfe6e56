"""Reading, restoring and seeding generators, directly and through their own methods."""

import contextlib
import random

import numpy as np
import pytest
import torch

from stoker.randomness import mt19937, torch_adapter
from stoker.randomness.generators import Generators, adapt, state_owner
from stoker.randomness.seeds import Seeds
from tests.sampling.test_permutation import assert_uniform

KINDS = {
    "random": (random.Random, lambda g: g.gauss(0, 1)),
    "RandomState": (np.random.RandomState, lambda g: g.normal()),
    "legacy PCG64": (lambda: np.random.RandomState(np.random.PCG64()), lambda g: g.normal()),
    "PCG64": (np.random.default_rng, lambda g: g.normal()),
    "MT19937": (lambda: np.random.Generator(np.random.MT19937()), lambda g: g.normal()),
    "Philox": (lambda: np.random.Generator(np.random.Philox()), lambda g: g.normal()),
    "torch": (torch.Generator, lambda g: torch.randn((), generator=g).item()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_or_a_seed_decides_all_that_follows(kind):
    make, draw = KINDS[kind]
    one, other = make(), make()
    ones, others = (Generators(g=adapt(state_owner(g))) for g in (one, other))
    draw(one)  # A second normal draw is now left over.
    others.write(ones.read())
    assert [draw(one) for _ in range(700)] == [draw(other) for _ in range(700)]
    draw(one), ones.seed(5), others.seed(5)
    assert [draw(one) for _ in range(700)] == [draw(other) for _ in range(700)]


@pytest.mark.parametrize("kind", ["random", "RandomState"])
def test_direct_access_is_used_and_equals_the_public_methods(kind, monkeypatch):
    make, draw = KINDS[kind]
    one, other = make(), make()
    direct = adapt(one)
    monkeypatch.setattr(mt19937, "is_direct", lambda: False)
    public = adapt(other)
    assert "Direct" in type(direct).__name__
    assert "Direct" not in type(public).__name__
    for twister in (direct, public):
        twister.seeder(Seeds(1, 0, 1).of_samples(3))(2)
    for _ in range(5):
        assert (direct.read(), draw(one)) == (public.read(), draw(other))
        direct.write(public.read())


@pytest.mark.parity
def test_torchs_state_is_read_again_only_once_any_part_of_it_has_changed():
    generator = torch.Generator()
    adapter = adapt(generator)
    state = generator.get_state()
    state[5040] = state[5052] = 1  # A normal draw of each precision is left over.
    for place in range(len(state)):
        generator.set_state(state)
        assert adapter.read() is adapter.read()
        changed = state.clone()
        changed[place] ^= 1
        with contextlib.suppress(RuntimeError):  # The state is not valid.
            generator.set_state(changed)
        assert adapter.read() == generator.get_state().numpy().tobytes()


def test_torchs_state_is_always_read_if_its_layout_is_not_the_known_one(monkeypatch):
    monkeypatch.setattr(torch_adapter, "_STATE_BYTES", 2528)
    monkeypatch.setattr(torch_adapter, "state_offset", torch_adapter.state_offset.__wrapped__)
    generator = torch.Generator()
    adapter = adapt(generator)
    assert adapter.read() is not adapter.read()
    assert adapter.read() == generator.get_state().numpy().tobytes()


@pytest.mark.parametrize("kind", ["random", "RandomState", "PCG64"])
def test_neighbouring_samples_draw_independently(kind):
    generator = KINDS[kind][0]()
    seed, rows = adapt(state_owner(generator)).seeder(Seeds(7, 0, 1).of_samples(8000)), []
    for place in range(8000):
        seed(place)
        rows.append([generator.random() for _ in range(3)])
    draws = np.array(rows)
    for pair in ((draws[:, 0], draws[:, 1]), (draws[:-1, 0], draws[1:, 0]), draws[:, 1:].T):
        assert_uniform(np.histogram2d(*pair, 16, [(0, 1)] * 2)[0])


def test_no_two_samples_of_an_epoch_share_torchs_32_bits():
    seeds = Seeds(2**63 + 12345, 0, 1).of_samples(2_000_000)
    assert len(np.unique(seeds.astype(np.uint32))) == len(seeds)
