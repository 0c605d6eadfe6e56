"""Text pipelines as they are usually written, on torch's loader and Stoker's, with no workers."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import box
from rich.table import Table
from torch.nn.utils.rnn import pad_sequence

import stoker
from benchmarks.race import fingerprint, seconds
from benchmarks.sequences import line_lengths

WORDS = 5000
_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "mask_token": "<mask>"}
_BATCH = 32

#: A name, a dataset and a `collate_fn`.
Recipe = tuple[str, Any, Any]


class Sentences(torch.utils.data.Dataset[Any]):
    """Lists of token ids, made tensors one by one."""

    def __init__(self, documents: list[list[int]]) -> None:
        self.documents = documents

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Any:
        return torch.tensor(self.documents[index], dtype=torch.long), torch.tensor(index % 2)


class Questions(Sentences):
    """Pairs of texts, tokenized one by one."""

    def __init__(self, texts: list[Any], tokenizer: Any) -> None:
        super().__init__(texts)
        self.tokenizer = tokenizer

    def __getitem__(self, index: int) -> Any:
        pair = self.documents[index], self.documents[index // 2]
        options = {"padding": "max_length", "truncation": True, "max_length": 192}
        encoding = self.tokenizer(*pair, return_tensors="pt", **options)
        return {name: row.squeeze(0) for name, row in encoding.items()}


class Windows(torch.utils.data.Dataset[Any]):
    """Overlapping windows of a file of tokens, which is mapped anew for each."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size

    def __len__(self) -> int:
        return (self.size - 513) // 64

    def __getitem__(self, index: int) -> Any:
        tokens = np.load(self.path, mmap_mode="r")
        start = 64 * index
        return torch.tensor(tokens[start : start + 512].astype(np.int64))


def pad_tensors(batch: list[Any]) -> Any:
    ids, labels = zip(*batch, strict=True)
    padded = pad_sequence(list(ids), batch_first=True)
    return padded, padded != 0, torch.stack(labels)


def pad_records(batch: list[Any]) -> Any:
    width = max(len(record["ids"]) for record in batch)
    ids = []
    masks = []
    for record in batch:
        missing = width - len(record["ids"])
        ids.append(record["ids"] + [0] * missing)
        masks.append([1] * len(record["ids"]) + [0] * missing)
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(masks)}


def own_recipes(documents: list[list[int]], folder: Path) -> Iterator[Recipe]:
    yield "A class of lists, with pad_sequence", Sentences(documents), pad_tensors
    yield "A list of dicts, padded as lists", [{"ids": ids} for ids in documents], pad_records
    tokens = np.concatenate(documents).astype(np.uint16)
    np.save(path := folder / "tokens.npy", tokens)
    yield "Windows of a reopened .npy file", Windows(path, len(tokens)), None


def library_recipes(documents: list[list[int]], folder: Path) -> Iterator[Recipe]:
    try:
        import datasets
        import tokenizers
        import transformers
    except ImportError:
        return
    datasets.disable_progress_bars()
    words = [*_SPECIAL.values(), *(f"w{number}" for number in range(3, WORDS))]
    vocabulary = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **_SPECIAL)
    texts = [" ".join(words[number] for number in ids) for ids in documents]
    yield "A tokenizer in __getitem__", Questions(texts, tokenizer), None
    columns = {"input_ids": documents, "labels": [ids[:20] for ids in documents]}
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "table")
    table = datasets.load_from_disk(folder / "table").shuffle(seed=0)
    inputs = table.remove_columns("labels")
    padding = transformers.DataCollatorWithPadding(tokenizer)
    yield "Arrow in torch's format, padded", inputs.with_format("torch"), padding
    yield "Arrow, masked", inputs, transformers.DataCollatorForLanguageModeling(tokenizer)
    yield "Arrow, sequence to sequence", table, transformers.DataCollatorForSeq2Seq(tokenizer)


def measure(data: Path | None, rounds: int) -> Table:
    numbers = np.random.default_rng(0)
    documents = [numbers.integers(3, WORDS, n).tolist() for n in line_lengths(data).clip(1, 512)]
    table = Table(
        *("Pipeline", "torch, µs", "Stoker, µs", "Ratio"),
        title=f"A sample, in batches of {_BATCH}",
        box=box.MARKDOWN,
        title_justify="left",
    )
    with tempfile.TemporaryDirectory() as folder:
        recipes = *own_recipes(documents, Path(folder)), *library_recipes(documents, Path(folder))
        for name, dataset, collate in recipes:
            loaders = [
                kind(dataset, _BATCH, shuffle=True, collate_fn=collate)
                for kind in (torch.utils.data.DataLoader, stoker.DataLoader)
            ]
            if _epoch(loaders[0]) != _epoch(loaders[1]):
                raise SystemExit(f"{name}: Stoker's batches differ from torch's")
            turns = [list(map(seconds, loaders)) for _ in range(rounds)]
            times = zip(*turns, strict=True)
            theirs, ours = (statistics.median(each) / len(dataset) * 1e6 for each in times)
            table.add_row(name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}×")
    return table


def _epoch(loader: Any) -> list[Any]:
    torch.manual_seed(0)
    return [fingerprint(batch) for batch in loader]
