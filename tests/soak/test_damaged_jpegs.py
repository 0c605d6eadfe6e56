"""Many more damaged files than `make test` gives to the JPEG splicer and its index."""

import random

import pytest

from tests.planning.vision.samples import picture
from tests.planning.vision.test_files import encoded
from tests.planning.vision.test_jpeg_crops import any_crop_pays, check_damaged  # noqa: F401

pytestmark = [pytest.mark.timeout(1800), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.usefixtures("any_crop_pays")
@pytest.mark.parametrize("seed", range(20))
def test_a_thousand_damaged_files_give_torchs_pixels_or_error(tmp_path, seed):
    choose = random.Random(seed)
    image = picture(choose.randint(40, 120), choose.randint(40, 160), seed)
    intact = encoded(image, optimize=seed % 2, subsampling=seed % 3, quality=choose.randint(30, 99))
    for _ in range(1000):
        limits = [choose.choice([min(700, len(intact)), len(intact)]) for _ in range(3)]
        edits = [(choose.randrange(limit), choose.randrange(256)) for limit in limits]
        end = choose.choice([None, None, None, -1, -2, -40])
        check_damaged(tmp_path, intact, edits[: choose.randint(1, 3)], end)
