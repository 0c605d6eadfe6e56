"""The rules for datasets and transformers, against torch's loader."""

import copy
import functools
import itertools
import os
import random
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

import stoker
from stoker.planning.programs import race
from tests.helpers import assert_parity, assert_same
from tests.planning.programs.notebook import SIZE, define

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::stoker.DataWarning")

WORDS = ["[PAD]", "[UNK]", "[MASK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(60))]
_draw = random.Random(0)
TEXTS = [" ".join(_draw.choices(WORDS[5:], k=_draw.randint(1, 14))) for _ in range(SIZE)]
Padding = transformers.DataCollatorWithPadding
Masking = transformers.DataCollatorForLanguageModeling
Seq2Seq = transformers.DataCollatorForSeq2Seq


def new_tokenizer(**options):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    special = {f"{word[1:-1].lower()}_token": word for word in WORDS[:5]}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    options = {"model_input_names": names, **special, **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def encoded(**options):
    return dict(new_tokenizer()(TEXTS, **options))


def table_of(columns, **features):
    """In several chunks, some of which begin inside their buffers."""
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict(columns)
    for name, make in features.items():
        table = table.cast_column(name, make(datasets))
    return datasets.concatenate_datasets([table.select(range(a, a + 8)) for a in (8, 0, 16)])


def stored_as(form, columns):
    if form == "list":
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return table_of(columns).with_format(None if form == "python" else form)


def loading(dataset, collate=None, **options):
    options = {"batch_size": 8, "shuffle": True, **options}
    return lambda: {"dataset": dataset, "collate_fn": copy.deepcopy(collate), **options}


NUMBERS = {
    "label": [n % 3 for n in range(SIZE)],
    "weight": [n / 7 for n in range(SIZE)],
    "flag": [n % 2 == 0 for n in range(SIZE)],
}
FIXED = {"ids": [[n, n + 1, 5] for n in range(SIZE)], "x": [[n / 3] * 2 for n in range(SIZE)]}
FORMS = ["list", "python", "torch", "numpy"]


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize(
    "view",
    [
        lambda table: table,
        lambda table: table.shuffle(seed=1).select([3, 3, *range(5, 21)]),
        lambda table: Subset(Subset(table, range(2, 22)), [7, *range(15)]),
        lambda table: table.with_format(table.format["type"], ["label", "ids"]),
        lambda table: table.with_format(table.format["type"], ["x"], output_all_columns=True),
    ],
)
def test_a_table_is_read_by_columns(form, view):
    table = table_of(
        NUMBERS | FIXED | ({} if form == "numpy" else {"text": TEXTS}),
        ids=lambda datasets: datasets.Sequence(datasets.Value("uint16"), 3),
        x=lambda datasets: getattr(datasets, "LargeList", datasets.Sequence)(
            datasets.Value("float32")
        ),
        label=lambda datasets: datasets.ClassLabel(3),
    )
    assert_parity(loading(view(table.with_format(form))), level="full", compiled=True)


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize(
    "column",
    [
        [None if n == 9 else n for n in range(SIZE)],
        [[n, None if n == 9 else 1] for n in range(SIZE)],
        [[1] * (2 + (n == 9)) for n in range(SIZE)],
        [[] for _ in range(SIZE)],
        ["a\0" if n == 9 else "b" for n in range(SIZE)],
        [1e300 if n == 9 else 0.5 for n in range(SIZE)],
        [[[n, 1], [2, 3]] for n in range(SIZE)],
        [{"a": n} for n in range(SIZE)],
        [None if n == 9 else [{"a": "b" * n, "c": None}] * (1 + n // 20) for n in range(SIZE)],
        [[True, False]] * SIZE,
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_odd_columns_give_torchs_batches_or_errors(form, column):
    assert_parity(loading(table_of({"odd": column}).with_format(form)), (None,))


@pytest.mark.parametrize("indices", [[0, -1], [0, SIZE], [0, "a"]])
def test_bad_indices_give_torchs_batches_or_errors(indices):
    table = table_of(NUMBERS)
    for dataset in (table, table.shuffle(seed=0)):
        assert_parity(lambda d=dataset: {"dataset": d, "batch_sampler": [indices]}, (None,))


def test_a_format_that_changes_between_batches_shows():
    def change(loader, epoch, step):
        if step == 2:
            loader.dataset.set_transform(lambda rows: {"n": rows["label"]})
        else:
            loader.dataset.set_format(["torch", None][step % 2], ["ids", "label"][: step + 1])

    assert_parity(lambda: {"dataset": table_of(NUMBERS | FIXED), "batch_size": 6}, between=change)


def test_a_replaced_formatter_is_called(monkeypatch):
    table = table_of(NUMBERS).with_format("torch")
    formatter = pytest.importorskip("datasets.formatting.torch_formatter").TorchFormatter
    monkeypatch.setattr(formatter, "_tensorize", lambda self, value: torch.tensor(value) * 2)
    assert_parity(loading(table), level="none")


def with_labels(cut):
    columns = encoded()
    return columns | {"labels": [ids[cut] for ids in columns["input_ids"]]}


class Shifting:
    def prepare_decoder_input_ids_from_labels(self, labels):
        return labels.roll(1, 1) + random.randrange(9)


def padded_by_the_tokenizer(tokenizer):
    return lambda rows: tokenizer.pad(rows, padding="longest", return_tensors="pt")


COLLATORS = {
    "default": (lambda _: transformers.default_data_collator, lambda: NUMBERS | FIXED),
    "default object": (lambda _: transformers.DefaultDataCollator(), lambda: FIXED),
    "padding": (Padding, lambda: encoded(return_special_tokens_mask=True) | NUMBERS),
    "only ids": (Padding, lambda: {"input_ids": encoded()["input_ids"], "x": FIXED["x"]}),
    "to a length": (
        functools.partial(Padding, padding="max_length", max_length=17, pad_to_multiple_of=8),
        encoded,
    ),
    "no padding": (functools.partial(Padding, padding=False), lambda: encoded(padding=True)),
    "tokenizer.pad": (padded_by_the_tokenizer, encoded),
    "seq2seq": (
        functools.partial(Seq2Seq, pad_to_multiple_of=4, label_pad_token_id=-1),
        lambda: with_labels(slice(None, None, 3)),
    ),
    "seq2seq with a model": (
        functools.partial(Seq2Seq, model=Shifting(), padding="max_length", max_length=16),
        lambda: with_labels(slice(2)),
    ),
    "tokens": (transformers.DataCollatorForTokenClassification, lambda: with_labels(slice(None))),
    "causal": (functools.partial(Masking, mlm=False, pad_to_multiple_of=8), encoded),
    "masked": (Masking, encoded),
    "masked with a seed": (
        functools.partial(Masking, seed=5, mlm_probability=0.5),
        lambda: encoded(return_special_tokens_mask=True),
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_runs_a_batch_at_a_time(name, form):
    make, columns = COLLATORS[name]
    columns = columns()
    if form == "numpy":
        columns = {key: column for key, column in columns.items() if key not in NUMBERS}
    collator = make(new_tokenizer(padding_side="left" if form == "python" else "right"))
    level = "partial" if name.startswith("masked") or name.endswith("model") else "full"
    assert_parity(loading(stored_as(form, columns), collator), level=level, compiled=True)


@pytest.mark.fork
@pytest.mark.parametrize("seed", [None, 5])
def test_masks_are_drawn_alike_in_workers(seed):
    collator = Masking(new_tokenizer(), seed=seed)
    arguments = loading(stored_as("python", encoded()), collator, num_workers=2, batch_size=4)
    assert_parity(arguments, (None,), compiled=True)


@pytest.mark.parametrize("seed", [None, 5])
def test_masks_under_a_seed_are_those_of_the_plain_path(seed):
    warnings.filterwarnings("ignore", "The generator collate_fn.generator was made")
    arguments = loading(stored_as("list", encoded()), Masking(new_tokenizer(), seed=seed))
    plain, compiled = (stoker.DataLoader(**arguments(), seed=3, optimize=o) for o in (False, True))
    assert_same([*compiled, *compiled], [*plain, *plain])
    assert compiled.stats().compiled_batches == 3


class Doubling(Padding):
    def __call__(self, features):
        return super().__call__(features + features)


class Unmasked(Masking):
    def torch_mask_tokens(self, inputs, **options):
        return inputs, inputs + 1


@pytest.mark.parametrize("form", ["list", "python", "torch"])
@pytest.mark.parametrize(
    ("make", "extra"),
    [
        (Doubling, {}),
        (Unmasked, {}),
        (functools.partial(Padding, return_tensors="np"), {}),
        (functools.partial(Padding, padding="max_length", max_length=9), {}),
        (functools.partial(Padding, padding=False), {}),
        (lambda _: Padding(new_tokenizer(pad_token=None)), {}),
        (Padding, {"text": TEXTS}),
        (Padding, {"labels": [[1] * (n % 3) for n in range(SIZE)]}),
        (Padding, {"attention_mask": [[1]] * SIZE}),
        (Seq2Seq, {}),
        (Seq2Seq, {"labels": [[0.5]] * SIZE}),
        (lambda _: transformers.default_data_collator, {}),
    ],
)
def test_other_collators_give_torchs_batches_or_errors(make, extra, form):
    assert_parity(loading(stored_as(form, encoded() | extra), make(new_tokenizer())), (None,))


def test_a_collator_that_changes_between_batches_shows():
    def change(loader, epoch, step):
        loader.collate_fn.pad_to_multiple_of = step + 1
        loader.collate_fn.mlm = step == 1
        loader.collate_fn.tokenizer.padding_side = ["left", "right"][step % 2]
        if epoch:
            loader.collate_fn.tokenizer.pad_token = "[UNK]"

    collator = Masking(new_tokenizer(), mlm=False)
    assert_parity(loading(stored_as("list", encoded()), collator), between=change)


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_replaced_pad_is_called(where, monkeypatch):
    tokenizer = new_tokenizer()
    owner = type(tokenizer) if where == "class" else tokenizer
    monkeypatch.setattr(owner, "pad", lambda *arguments, **options: {"n": 1})
    arguments = {"dataset": stored_as("list", encoded()), "collate_fn": Padding(tokenizer)}
    assert_parity(lambda: arguments | {"batch_size": 8}, level="none")


def in_place(rows):
    random.shuffle(rows)
    for row in rows:
        row["input_ids"][0] = random.randrange(9)
    return rows


def own_padding(rows):
    ids = [torch.as_tensor(row.pop("input_ids")) for row in rows]
    return pad_sequence(ids, batch_first=True), torch.tensor([row["label"] for row in rows])


def tokenizing(tokenizer):
    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return batch, torch.tensor([row["label"] for row in rows])

    return collate


@pytest.mark.parametrize("form", ["python", "torch"])
@pytest.mark.parametrize(
    ("collate", "level"),
    [
        (in_place, "partial"),
        (own_padding, "full"),
        (tokenizing(new_tokenizer()), "full"),
        (stoker.PadCollate(lengths=True), "full"),
    ],
)
def test_a_table_is_read_by_columns_for_any_collate(collate, level, form):
    table = stored_as(form, encoded() | NUMBERS | {"text": TEXTS})
    assert_parity(loading(table, collate), level=level, compiled=True)


def with_texts(body, tokenizer=None, **attributes):
    seconds = [text if n % 5 else "" for n, text in enumerate(reversed(TEXTS))]
    tokenizer = new_tokenizer() if tokenizer is None else tokenizer
    options = {"max_length": 12, "padding": "max_length", "truncation": True}
    return define(body, texts=TEXTS, seconds=seconds, tok=tokenizer, options=options, **attributes)


FIXED_LENGTH = "e = self.tok(self.texts[i], return_tensors='pt', **self.options)\n"


@pytest.mark.parametrize(
    ("body", "collator"),
    [
        (FIXED_LENGTH + "return e['input_ids'].flatten(), e.attention_mask[0], i", None),
        (FIXED_LENGTH + "return {**{k: v.squeeze() for k, v in e.items()}, 'n': i}", None),
        (FIXED_LENGTH + "e['n'] = torch.tensor(i)\nreturn e", None),
        (
            FIXED_LENGTH + "labels = e['input_ids'].clone()\n"
            "labels[labels == self.tok.pad_token_id] = -100\nreturn labels.squeeze(0)",
            None,
        ),
        (
            "e = self.tok(self.texts[i], self.seconds[i], **self.options)\n"
            "return {key: torch.tensor(value) for key, value in e.items()}",
            None,
        ),
        ("return self.tok(self.texts[i], return_tensors='np', **self.options)['input_ids']", None),
        ("return self.tok(self.texts[i], padding=True, return_special_tokens_mask=True)", Padding),
        ("return {'input_ids': self.tok.encode(self.texts[i], add_special_tokens=False)}", Masking),
        (
            "e = self.tok(text=self.texts[i].upper().lower(), return_tensors='pt')\n"
            "ids = e['input_ids'].squeeze(0)\nreturn {'input_ids': ids, 'labels': ids[1:]}",
            Seq2Seq,
        ),
    ],
)
def test_a_tokenizer_is_called_once_for_a_batch(body, collator):
    dataset = with_texts(body)
    assert_parity(loading(dataset, collator and collator(dataset.tok)), compiled=True)


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        ("item = {k: torch.tensor(v[i]) for k, v in self.all.items()}\nreturn item", None),
        ("return self.all['input_ids'][i], {k: self.all[k][i] for k in self.all.keys()}", "pt"),
    ],
)
def test_a_users_class_reads_a_stored_encoding(body, tensors):
    dataset = define(body, all=new_tokenizer()(TEXTS, padding=True, return_tensors=tensors))
    assert_parity(loading(dataset), level="full", compiled=True)


@pytest.mark.parametrize("form", ["python", "torch"])
def test_a_users_class_reads_a_table(form):
    body = (
        "row = self.table[i]\ne = self.tok(row['text'], return_tensors='pt', **self.options)\n"
        "return e['input_ids'][0], row['label'], torch.as_tensor(row['x'])"
    )
    table = stored_as(form, NUMBERS | FIXED | {"text": TEXTS}).shuffle(seed=0)
    assert_parity(loading(with_texts(body, table=table)), level="full", compiled=True)


@pytest.mark.parametrize(
    "body",
    [
        "return self.tok(self.texts[i], return_tensors='pt')",
        "return self.tok(self.texts[i].split(), is_split_into_words=True, **self.options)",
        "return self.tok(self.texts[i], return_offsets_mapping=True, **self.options)",
        "return self.tok(self.texts[i], padding=True, pad_to_multiple_of=16)['input_ids']",
        "return self.tok(self.texts[i], max_length=i % 2 + 3, truncation=True)['input_ids'][:3]",
        "return self.tok(self.seconds[i + 1], add_special_tokens=False, return_tensors='pt')",
        "return self.tok(i)",
        "return self.tok(self.texts[i], **self.options).word_ids()[1]",
    ],
)
def test_other_calls_of_a_tokenizer_give_torchs_batches_or_errors(body):
    assert_parity(loading(with_texts(body)), (None,))


@pytest.mark.parametrize("result", ["e", "{'e': e}, i"])
def test_an_encoding_of_pairs_passes_the_plans_check(result):
    body = f"e = self.tok(self.texts[i], self.texts[i], **self.options)\nreturn {result}"
    for _ in range(4):  # The pickles of two such encodings are sometimes equal.
        assert_parity(loading(with_texts(body)), (None,), level="full")


@pytest.mark.parametrize(("size", "level"), [(2, "none"), (16, "full")])
def test_a_collator_is_timed_for_small_batches(size, level, monkeypatch):
    monkeypatch.setattr(race, "perf_counter", itertools.count().__next__)
    table = stored_as("python", encoded())
    loader = stoker.DataLoader(
        table, batch_sampler=[[*range(size)]] * 30, collate_fn=Padding(new_tokenizer())
    )
    list(loader)
    assert loader.explain().level == level


def test_a_tokenizer_with_a_step_in_python_runs_as_written():
    class Noisy:
        def normalize(self, text):
            random.random()

    dataset = with_texts(FIXED_LENGTH + "return e['input_ids']")
    dataset.tok.backend_tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(Noisy())
    assert_parity(loading(dataset), level="none")


@pytest.mark.fork
def test_planning_leaves_the_tokenizer_as_it_was(monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    dataset = with_texts(FIXED_LENGTH + "return e['input_ids']")
    assert_parity(loading(dataset, num_workers=2), (None,), level="full", compiled=True)
    backend = dataset.tok.backend_tokenizer
    assert (backend.padding, backend.truncation) == (None, None)
    assert "TOKENIZERS_PARALLELISM" not in os.environ


def test_a_rule_that_differs_from_the_library_is_dropped_with_a_warning(monkeypatch):
    from stoker.planning.text import libraries, padding

    monkeypatch.setattr(libraries, "_verdicts", {})
    monkeypatch.setattr(padding, "rounded_up", lambda length, multiple: length + 1)
    with pytest.warns(stoker.DataWarning, match="tokenizer.pad gives other values"):
        assert_parity(loading(stored_as("list", encoded()), Padding(new_tokenizer())), level="none")
