"""The code blocks of the pages that start programs or import a framework."""

import re

import pytest

from tests.manual.pages import pages


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", pages(slow=True), ids=str)
def test_the_blocks_of_a_page_run(page, tmp_path, monkeypatch):
    # The kernels that users get, which are likely to be in Numba's cache.
    monkeypatch.delenv("NUMBA_BOUNDSCHECK")
    printed = page.run(tmp_path, monkeypatch)
    if str(page) == "tutorial.md":
        with_torch, with_stoker, resumed = re.findall("checksum of the weights: (.*)", printed)
        assert with_torch == with_stoker == resumed
        for claim in ("Batches are identical", "fully compiled", "it died", "after step 50"):
            assert claim in printed
