"""A program written against a release keeps working."""

import copy
import json

import pytest

from tests import support
from tests.releases import pin, surface

# Defaults that gave a wrong result. With `bn`, other languages' text went through Bengali's rules.
CORRECTIONS = {
    "ab351d8": ["/notebooks/01_speech_records/LANGUAGE was \"str = 'bn'\" and is \"str = 'auto'\""]
}


@pytest.fixture(scope="module")
def today():
    return surface.describe(support.ROOT)


@pytest.mark.parametrize("release", sorted(pin.STORED.iterdir()), ids=lambda path: path.name)
def test_nothing_released_has_gone_or_changed(release, today):
    released = json.loads((release / "surface.json").read_text())
    assert all(released.values())
    assert list(surface.breaks(released, today)) == CORRECTIONS.get(release.name, [])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, d=3, c=2, *, e=4: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, d=3, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b is now KEYWORD_ONLY"),
        (lambda a, b, *, c=2: 0, "the default of b was 1 and is required"),
        (lambda a, b=1, *, c=3: 0, "the default of c was 2 and is 3"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and has no default"),
    ],
)
def test_a_signature_may_only_grow(changed, message):
    old, new = ({"signature": surface.signature(f)} for f in (lambda a, b=1, *, c=2: 0, changed))
    assert list(surface.breaks(old, new, "f")) == ([f"f: {message}"] if message else [])


@pytest.mark.parametrize(
    "place",
    [
        ["names", "common.runtime.setup"],
        ["names", "common.callbacks.Tracker", "members", "best_step"],
        ["names", "common.outputs.TRAINING_OUTPUTS", "value", 0],
        ["notebooks", "02_wav2vec2_ctc", "STEPS"],
        ["commands", "kaggle", "--accelerator", "choices", 0],
        ["variables", "XLS-R", 0],
    ],
)
def test_a_loss_is_noticed_in_each_part(today, place):
    holder = changed = copy.deepcopy(today)
    for key in place[:-1]:
        holder = holder[key]
    del holder[place[-1]]
    (found,) = surface.breaks(today, changed)
    assert place[1] in found and not list(surface.breaks(changed, today))
