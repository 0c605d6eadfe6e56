import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import stoker
from stoker import PadCollate
from stoker.fetching.numbers import read_numbers
from tests.helpers import assert_same

pytestmark = pytest.mark.parity

SEQUENCES = [
    lambda n: torch.randint(9, (n,)),
    lambda n: torch.rand(n, 3).bfloat16(),
    lambda n: torch.rand(3, n).T,
    lambda n: torch.rand(n, 3000),
    lambda n: torch.rand(n, requires_grad=True),
    lambda n: torch.rand(n, 3000, requires_grad=True),
    lambda n: np.arange(n, dtype=np.int16),
    lambda n: list(range(n)),
    lambda n: [2**40] * n,
    lambda n: [0.25] * n,
]


def padded_by_torch(tensors, value, side):
    if side == "right":
        return pad_sequence(tensors, True, value)
    return pad_sequence([tensor.flip(0) for tensor in tensors], True, value).flip(1)


@given(
    st.sampled_from(SEQUENCES),
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.sampled_from(["left", "right"]),
)
def test_it_equals_pad_sequence(make, sizes, side):
    batch = [make(size) for size in sizes]
    tensors = [torch.as_tensor(sample) for sample in batch]
    padded, lengths, mask = PadCollate(-1, side=side, lengths=True, masks=True)(batch)
    assert_same(padded, padded_by_torch(tensors, -1, side))
    assert_same(lengths, torch.tensor(sizes))
    assert_same(mask, padded_by_torch([torch.ones(n, dtype=torch.bool) for n in sizes], 0, side))


def test_fields_anywhere_with_their_own_values():
    Pair = collections.namedtuple("Pair", "ids tags")
    batch = [
        {"text": Pair([5] * n, [7] * n), "more": (torch.ones(n), n, "name"), "words": ["a"] * n}
        for n in (1, 3, 0)
    ]
    result = PadCollate({"tags": -100, ("more", 0): 0.5}, multiple_of=4)(batch)
    assert result["text"].ids.tolist() == [[5, 0, 0, 0], [5, 5, 5, 0], [0] * 4]
    assert result["text"].tags[0].tolist() == [7, -100, -100, -100]
    assert_same(result["more"][1:], [torch.tensor([1, 3, 0]), ("name",) * 3])
    assert result["more"][0][0].tolist() == [1, 0.5, 0.5, 0.5]
    assert result["words"] == [["a"], ["a"] * 3, []]


@pytest.mark.parametrize("make", [torch.tensor, np.array, list])
def test_an_empty_sample_does_not_choose_the_dtype(make):
    assert_same(PadCollate()([make([]), make([2**24 + 1])]), torch.tensor([[0], [2**24 + 1]]))


def test_in_a_loader_ready_for_packing():
    dataset = [(torch.ones(3, 2, 2), torch.arange(n)) for n in (2, 5, 3)]
    collate = PadCollate(multiple_of=2, fields=[1], lengths=True)
    ((images, (tokens, lengths)),) = stoker.DataLoader(
        dataset, 3, collate_fn=collate, num_workers=1
    )
    assert (images.shape, tokens.shape) == ((3, 3, 2, 2), (3, 6))
    assert len(pack_padded_sequence(tokens, lengths, True, enforce_sorted=False).data) == 10


@pytest.mark.parametrize(
    ("make", "batch", "text"),
    [
        (lambda: PadCollate(multiple_of=0), [], "multiple_of should be"),
        (lambda: PadCollate(side="top"), [], "side should be"),
        (lambda: PadCollate(fields="ids"), [], "such as"),
        (lambda: PadCollate({"lables": 1}), [{"labels": [1]}], "no field 'lables'.*labels"),
        (
            lambda: PadCollate(-100),
            [{"m": torch.ones(2, dtype=torch.uint8)}],
            "'m'.*uint8 with -100",
        ),
        (
            PadCollate,
            [{"x": torch.ones(1, 2)}, {"x": torch.ones(1, 3)}],
            r"'x'.*sample 1.*\(1, 3\)",
        ),
        (lambda: PadCollate(-1e9), [torch.ones(1).half()], "float16 with -1000000000"),
        (PadCollate, [{"x": [1]}, {"y": [1]}], "keys differ"),
        (PadCollate, [[[1]], [[1], [2]]], "differ in length"),
    ],
)
def test_bad_input_is_named(make, batch, text):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=text):
        make()(batch)


ITEMS = (
    st.integers(-(2**33), 2**33)
    | st.floats(allow_nan=False)
    | st.sampled_from([True, None, "i", b"", [1], np.int64(1), np.float64(1)])
)


@given(
    st.lists(st.lists(ITEMS, max_size=4) | st.lists(st.integers(-9, 9)) | st.lists(st.floats(0, 1)))
)
def test_lists_are_read_only_if_all_of_one_exact_type(rows):
    items = [item for row in rows for item in row]
    kinds, numbers = set(map(type, items)), read_numbers(rows)
    if kinds == {float} or (kinds == {int} and all(-(2**31) <= item < 2**31 for item in items)):
        assert repr(numbers.tolist()) == repr(items)
    else:
        assert numbers is None
