import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import LengthBatchSampler

LIMITS = [
    {"max_tokens": 60},
    {"max_tokens": np.int64(500)},
    {"batch_size": 4},
    {"max_tokens": 90, "batch_size": 3},
]


@given(
    st.lists(st.integers(0, 60), max_size=80),
    st.sampled_from(LIMITS),
    st.integers(1, 5),
    st.booleans(),
)
def test_ranks_share_every_sample_within_the_limits(lengths, limits, ranks, shuffle):
    samplers = [
        LengthBatchSampler(lengths, **limits, shuffle=shuffle, num_replicas=ranks, rank=rank)
        for rank in range(ranks)
    ]
    for _ in range(2):
        shares = [list(sampler) for sampler in samplers]
        assert {len(share) for share in shares} == {len(samplers[0])}
        batches = [batch for share in shares for batch in share]
        seen = sorted(index for batch in batches for index in batch)
        assert set(seen) == set(range(len(lengths)))
        assert len(seen) == max(len(lengths), len(batches))
        for batch in batches:
            assert 0 < len(batch) <= limits.get("batch_size", 99)
            assert len(batch) * max(lengths[i] for i in batch) <= limits.get("max_tokens", 9999)


LENGTHS = np.random.default_rng(0).permutation(np.arange(1000, 3000))


@pytest.mark.parametrize("workers", [0, 2])
def test_epochs_differ_by_themselves_and_set_epoch_repeats_one(workers):
    sampler = LengthBatchSampler(LENGTHS, max_tokens=30_000)
    loader = stoker.DataLoader(range(2000), batch_sampler=sampler, num_workers=workers)
    first, second = ([tuple(sorted(batch.tolist())) for batch in loader] for _ in range(2))
    assert len(set(first) & set(second)) < len(first) / 10
    sampler.set_epoch(1)
    assert [tuple(sorted(batch)) for batch in sampler] == second


def test_little_is_padding():
    batches = LengthBatchSampler(LENGTHS, max_tokens=30_000)
    assert sum(len(batch) * LENGTHS[batch].max() for batch in batches) < 1.03 * LENGTHS.sum()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (dict(lengths=[3, 11, 12], max_tokens=10), r"sample 1 has length 11.*=10 \(2 in all"),
        (dict(lengths=[3]), "needs max_tokens or batch_size"),
        (dict(lengths=[3], batch_size=0), "batch_size should be"),
        (dict(lengths=[1.5], batch_size=1), "lengths should be"),
        (dict(lengths=[3], batch_size=1, num_replicas=2), "rank is needed"),
        (dict(lengths=[3], batch_size=1, num_replicas=2, rank=2), "rank should be"),
    ],
)
def test_bad_input_is_named(arguments, text):
    with pytest.raises(ValueError, match=text):
        LengthBatchSampler(**arguments)
