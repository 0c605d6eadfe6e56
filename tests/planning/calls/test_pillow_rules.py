"""Each rule for one of Pillow's functions, against that function."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from stoker.planning.calls import pillow_rules
from stoker.planning.calls.dispatch import DECLINED
from stoker.planning.calls.pillow_rules import DEFINITIONS, PillowRule
from stoker.planning.refusals import NoPlan
from stoker.planning.vision import rounding
from stoker.planning.vision.images import Images
from tests.helpers import assert_parity
from tests.planning.calls.test_calls import own
from tests.planning.vision.samples import noise

pytestmark = pytest.mark.parity

RULES = {definition.name: definition for definition in DEFINITIONS}
SIDES = st.integers(1, 12) | st.integers(1, 90)
SIZES = st.tuples(SIDES, SIDES)
METHODS = st.sampled_from([Image.BILINEAR, Image.BICUBIC, 2])
NUMBERS = st.sampled_from([0, 1, -1, 0.5, 3]) | st.floats(-2, 2) | st.floats(-40, 40)
FILLS = st.none() | st.tuples(*[st.integers(0, 255)] * 3)

#: One line for each rule: the arguments after the image, for which it must not decline.
ARGUMENTS = {
    "copy": {},
    "convert": dict(mode=st.sampled_from(["RGB", "L"])),
    "crop": dict(box=st.tuples(*[st.floats(-9, 0.4)] * 2, SIDES, SIDES.map(np.int64))),
    "transpose": dict(method=st.sampled_from([0, 1, Image.ROTATE_180])),
    "resize": dict(
        size=st.tuples(st.integers(91, 200), SIDES), resample=METHODS | st.just(Image.LANCZOS)
    ),
    "transform": dict(
        size=SIZES,
        method=st.just(Image.AFFINE),
        data=st.tuples(*[NUMBERS] * 6),
        resample=METHODS,
        fillcolor=FILLS,
    ),
    "rotate": dict(
        angle=st.sampled_from([0, 90, 180, -90, 45]) | st.floats(-400, 400),
        resample=METHODS,
        expand=st.booleans(),
        center=st.none() | st.tuples(NUMBERS, NUMBERS),
        fillcolor=FILLS,
    ),
    "filter": dict(filter=(st.floats(0.01, 2) | st.floats(2, 16)).map(ImageFilter.GaussianBlur)),
    "blend": dict(alpha=st.sampled_from([0, 1]) | st.floats(-1, 3)),
    "autocontrast": {},
    "equalize": {},
    "adjust_hue": dict(hue_factor=st.floats(-0.5, 0.5)),
}


def waiting(image):
    images = Images.of_pillow(image)
    images.writable()
    return images.to_deferred()


def test_every_rule_has_its_line():
    assert RULES.keys() == ARGUMENTS.keys()


@pytest.mark.skipif(rounding.of_pillow() != "separate", reason="some rules decline here")
@pytest.mark.parametrize("name", ARGUMENTS)
@settings(max_examples=150)
@given(st.data(), SIZES, st.sampled_from([1, 3, 8]))
def test_a_rule_gives_pillows_image(name, source, size, bits):
    arguments = source.draw(st.fixed_dictionaries(ARGUMENTS[name]))
    image, other = (Image.fromarray(noise(*size, 3, seed=n) >> 8 - bits) for n in range(2))
    image.info["dpi"] = 3
    arguments |= {"im2": other} if name == "blend" else {}
    rule, before = PillowRule(RULES[name]), (image.copy(), other.copy())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pillow_rules, "MIN_PIXELS", 0)
        ours = rule(waiting(image) if RULES[name].is_window else image, **arguments)
    assert ours is not DECLINED
    assert ours == rule.original(image, **arguments)
    assert (image, other) == before


@pytest.mark.parametrize(
    "call",
    [
        "image.convert('L').resize((150, 160))",
        "image.convert('L').rotate(9, 3, fillcolor=7)",
        "image.rotate(9, 2, translate=(1, 2))",
        "image.rotate(9, 2, fillcolor='red')",
        "image.rotate(9, 2, fillcolor=200)",
        "image.rotate(9, 2, fillcolor=[1, 2, 3])",
        "image.rotate(float('nan'), 2)",
        "image.rotate('9', 2)",
        "image.transform((9, 9), Image.AFFINE, (1, 0, 0), 2)",
        "image.transform((9, 9), Image.AFFINE, (1, 0, 1e300, 0, 1, 0), 3)",
        "image.transform((9, 9), Image.AFFINE, (1, 0, 0, 0, 1, 0), 2, 0)",
        "image.filter(ImageFilter.GaussianBlur((1, 2)))",
        "image.filter(ImageFilter.GaussianBlur(0))",
        "image.filter(ImageFilter.GaussianBlur(-1))",
        "image.filter(ImageFilter.GaussianBlur)",
        "ImageOps.autocontrast(image, 2)",
        "ImageOps.equalize(image.convert('L'))",
        "ImageEnhance.Color(image).enhance(1.3)",
        "ImageEnhance.Contrast(image.convert('RGBA')).enhance(0.3)",
        "Image.blend(image, image.resize((9, 9)), 0.5) or ImageEnhance",
    ],
)
def test_other_arguments_give_pillows_image_or_error(call):
    body = f"""
image.info['dpi'] = 3
x = {call}
return repr([x.mode, x.info]), np.array(x), self.transform(image)"""
    assert_parity(lambda: dict(dataset=own(body), sampler=range(2)), [None], level="partial")


def test_a_rule_that_disagrees_is_not_used():
    wrong = dataclasses.replace(RULES["autocontrast"], function=pillow_rules.equalize)
    with pytest.raises(NoPlan, match="autocontrast is not the one"):
        PillowRule(wrong)
