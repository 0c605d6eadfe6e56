"""`cache=` keeps each text's tokens, where a tokenizer is given another list in every call."""

import functools
import json
import random
import traceback

import pytest
import torch

import stoker
from stoker.fetching.numbers import read_numbers
from stoker.planning.text import token_cache
from tests.helpers import assert_parity
from tests.integration.test_text import TEXTS, new_tokenizer, tokenizers
from tests.planning.programs.notebook import WORKERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::stoker.DataWarning")
DISTINCT = list(dict.fromkeys(TEXTS))


@pytest.fixture(autouse=True)
def short_texts_are_kept(monkeypatch):
    monkeypatch.setattr(token_cache, "_MIN_CHARACTERS", 0)


class Encode:
    """A `collate_fn` that also gives all that the backend's encodings hold."""

    def __init__(self, call, **options):
        self.tokenizer = new_tokenizer(**options)
        self.call = call

    def __call__(self, texts):
        made = self.call(self.tokenizer, texts)
        states = [json.loads(each.__getstate__()) for each in getattr(made, "encodings", ())]
        return made, json.dumps(states, sort_keys=True), self.tokenizer.backend_tokenizer.padding


def uses(make_arguments, change=None):
    """Checks three epochs against torch's, and returns the hits and the misses of each."""
    counts = []

    def between(loader, epoch, step):
        if step == len(loader):
            if isinstance(loader, stoker.DataLoader):
                counts.append((loader.stats().cache_hits, loader.stats().cache_misses))
            if change and epoch == 1:
                change(loader.collate_fn.tokenizer)

    assert_parity(make_arguments, (None,) * 3, between, cache="8MB")
    return counts


def loading(call, workers=0, texts=DISTINCT, **options):
    batching = {"batch_size": 8, "shuffle": True, "num_workers": workers}
    return lambda: {"dataset": texts, "collate_fn": Encode(call, **options), **batching}


def padded(tokenizer, texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


CALLS = {
    "padded": padded,
    "lists": lambda t, texts: t(texts),
    "arrays": lambda t, texts: t(texts, padding=True, pad_to_multiple_of=5, return_tensors="np"),
    "one length": lambda t, texts: t(
        texts, padding="max_length", max_length=9, truncation=True, return_tensors="pt"
    ),
    "too short a length": lambda t, texts: t(texts, padding="max_length", max_length=6),
    "pairs": lambda t, texts: t(
        texts, [x[3:] for x in texts], padding=True, truncation=True, max_length=12
    ),
    "offsets": lambda t, texts: t(
        texts, padding=True, return_offsets_mapping=True, return_tensors="pt"
    ),
    "overflow": lambda t, texts: t(
        texts, padding=True, truncation=True, max_length=8, stride=2, return_overflowing_tokens=True
    ),
    "words": lambda t, texts: t([x.split() for x in texts], is_split_into_words=True, padding=True),
    "bare": lambda t, texts: t(texts, add_special_tokens=False, return_special_tokens_mask=True),
    "one by one": lambda t, texts: [t.encode(text) for text in texts],
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", CALLS)
def test_each_text_is_tokenized_once(name, side):
    counts = uses(loading(CALLS[name], padding_side=side))
    assert counts == [(0, len(DISTINCT)), (len(DISTINCT), 0), (len(DISTINCT), 0)]


@pytest.mark.parametrize("workers", WORKERS)
def test_workers_share_the_tokens(workers):
    assert uses(loading(padded, workers))[-1] == (len(DISTINCT), 0)


def test_a_collate_fn_that_could_be_batched_is_cached_instead():
    tokenizer = new_tokenizer()

    def collate(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    options = {"dataset": DISTINCT, "batch_size": 8, "shuffle": True, "collate_fn": collate}
    assert uses(lambda: options)[-1] == (len(DISTINCT), 0)
    loader = stoker.DataLoader(**options, cache="8MB")
    list(loader)
    assert "the tokens of each text" in str(loader.explain())


def test_tensors_are_made_without_torch_reading_lists(monkeypatch):
    read = []
    monkeypatch.setattr(
        token_cache, "read_numbers", lambda rows: read.append(read_numbers(rows)) or read[-1]
    )
    uses(loading(padded))
    assert read
    assert all(numbers is not None for numbers in read)


def test_the_tokenizer_itself_as_the_collate_fn():
    collate = functools.partial(new_tokenizer(), padding=True, return_tensors="pt")
    options = {"dataset": DISTINCT, "batch_size": 8, "shuffle": True, "collate_fn": collate}
    assert uses(lambda: options)[-1] == (len(DISTINCT), 0)


def test_a_text_has_an_entry_for_each_post_processor():
    def call(tokenizer, texts):
        made = []
        for ending in (("[SEP]", 4), ("[MASK]", 2)):
            processor = tokenizers.processors.BertProcessing(ending, ("[CLS]", 3))
            tokenizer.backend_tokenizer.post_processor = processor
            made.append(tokenizer(texts))
        return made

    assert uses(loading(call))[-1] == (2 * len(DISTINCT), 0)


def test_calls_with_other_options_have_their_own_entries():
    def call(tokenizer, texts):
        bare = tokenizer(texts, add_special_tokens=False)
        return tokenizer(texts), bare, tokenizer(texts, truncation=True, max_length=4)

    assert uses(loading(call))[-1] == (3 * len(DISTINCT), 0)


CHANGES = {
    "added tokens": lambda t: t.add_tokens(["w1 w2", "3 w"]),
    "normalizer": lambda t: setattr(
        t.backend_tokenizer, "normalizer", tokenizers.normalizers.Replace("1", "2")
    ),
    "special tokens": lambda t: setattr(t, "split_special_tokens", True),
    "model": lambda t: setattr(t.backend_tokenizer.model, "unk_token", "[MASK]"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_tokenizer_is_noticed(name):
    texts = [f"{text} other[SEP]w1" for text in DISTINCT]
    assert uses(loading(padded, texts=texts), CHANGES[name])[1:] == [
        (len(texts), 0),
        (0, len(texts)),
    ]


@pytest.mark.parametrize("name", ["model", "added token"])
def test_a_change_that_is_undone_within_an_epoch_leaves_no_wrong_tokens(name):
    def between(loader, epoch, step):
        tokenizer = loader.collate_fn.tokenizer
        is_changed = (epoch, step) == (0, 1)
        if name == "model":
            tokenizer.backend_tokenizer.model.unk_token = "[MASK]" if is_changed else "[UNK]"
        else:
            tokenizer.add_tokens([tokenizers.AddedToken("the", single_word=is_changed)])

    texts = [f"{text} other" for text in DISTINCT]
    assert_parity(loading(padded, texts=texts), (None,) * 2, between, cache="8MB")


class Captions:
    def __init__(self):
        self.tokenizer = new_tokenizer()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        caption = random.choice(DISTINCT[:4])
        return torch.tensor(self.tokenizer(caption, padding="max_length", max_length=20).input_ids)


def test_a_text_that_was_chosen_at_random_is_kept():
    assert uses(lambda: {"dataset": Captions(), "batch_size": 8})[-1] == (40, 0)


@pytest.mark.parametrize(
    "call",
    [lambda t, texts: t(texts, return_tensors="pt"), lambda t, texts: t([*texts, None])],
    ids=["uneven rows", "no text"],
)
def test_errors_are_the_librarys(call):
    errors = []
    for kind, own in ((torch.utils.data.DataLoader, {}), (stoker.DataLoader, {"cache": "8MB"})):
        with pytest.raises((TypeError, ValueError)) as raised:
            list(kind(**loading(call)(), **own))
        errors.append((raised.type, raised.value.args[0]))
    assert errors[0] == errors[1]
    assert "token_cache.py" in "".join(traceback.format_tb(raised.tb))
