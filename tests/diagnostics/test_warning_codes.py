import pickle
import re
import typing
import warnings
from pathlib import Path

import pytest

import stoker
from stoker.diagnostics.data_warnings import WarningCode

MANUAL = Path(__file__).parents[2] / "docs" / "troubleshooting.md"


def iterate_with_two_unused_options():
    class WholeBatches(list):
        def __getitems__(self, indices):
            return indices

    list(stoker.DataLoader(WholeBatches(range(4)), optimize=False, cache="1MB", concurrency=2))


def test_a_warning_has_its_code_and_points_at_the_users_line():
    with pytest.warns(stoker.DataWarning) as caught:
        iterate_with_two_unused_options()
    assert [each.message.code for each in caught] == ["cache-unused", "concurrency-unused"]
    assert str(caught[0].message).endswith("see explain(). [cache-unused]")
    assert {each.filename for each in caught} == {__file__}
    assert pickle.loads(pickle.dumps(caught[0].message)).code == "cache-unused"


def test_one_code_can_be_filtered_out():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", r"(?s).*\[cache-unused\]", stoker.DataWarning)
        iterate_with_two_unused_options()
    assert [each.message.code for each in caught] == ["concurrency-unused"]


def test_a_users_own_warning_needs_no_code():
    with pytest.warns(stoker.DataWarning, match="^mine$") as caught:
        warnings.warn("mine", stoker.DataWarning, stacklevel=1)
    assert caught[0].message.code is None


def test_the_manual_has_exactly_the_codes():
    listed = re.findall(r"^\| `([a-z-]+)` \|", MANUAL.read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(typing.get_args(WarningCode))
