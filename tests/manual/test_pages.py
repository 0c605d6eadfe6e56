"""The code blocks of the quick pages run. `tests/integration/test_manual.py` has the others."""

import pytest

from tests.manual.pages import Page, pages


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("page", pages(slow=False), ids=str)
def test_the_blocks_of_a_page_run(page, tmp_path, monkeypatch):
    page.run(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\nloader.absent()", "absent"),
        ("sh\ntrue\nexit 3", "exit 3"),
        ("sh\nmake absent", "absent"),
        ('sh\npip install ".[vision,absent]"', "no extra absent"),
        ('diff title="train.py"\n-absent', "not in train.py"),
        ("pyhton\npass", "cannot run"),
    ],
)
def test_a_wrong_block_fails(block, error, tmp_path, monkeypatch):
    (path := tmp_path / "page.md").write_text(f"# Page\n\n```{block}\n```\n")
    with pytest.raises((AssertionError, AttributeError), match=error):
        Page(path).run(tmp_path, monkeypatch)
