"""Every code block of `docs/corpora.md` runs, given the files that it names."""

import io
import re
from pathlib import Path

import pytest

from tests.files.corpora import corpus, write_tar

PAGE = Path(__file__).parents[2] / "docs" / "corpora.md"
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("number", range(3))
def test_a_block_runs(tmp_path, monkeypatch, number):
    assert len(BLOCKS) == 3
    monkeypatch.chdir(tmp_path)
    if "photos/" in BLOCKS[number]:
        pytest.importorskip("torchvision")
        pytest.importorskip("PIL.Image").new("RGB", (40, 30)).save(photo := io.BytesIO(), "JPEG")
        members = [("a.jpg", photo.getvalue()), ("a.cls", b"0")]
        members += [("b.jpg", photo.getvalue()), ("b.cls", b"1")]
        (tmp_path / "photos").mkdir()
        for name in ("0000.tar", "0001.tar"):
            write_tar(tmp_path / "photos" / name, members)
    else:
        corpus(tmp_path / "web", "parquet", longest=1000)
        corpus(tmp_path / "code", "jsonl", longest=1000)
    names = {}
    exec(BLOCKS[number], names)
    names["loader"].close()
