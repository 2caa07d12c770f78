from collections.abc import Callable
from pathlib import Path
from typing import Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import parameters
from common.errors import InputError


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        ("false", bool, False),
        ("TRUE", bool, True),
        (0, bool, False),
        ("5e-5", float, 5e-5),
        ("1e3", int, 1000),
        (2024, str, "2024"),
        (None, str, ""),
        ("a=b", str, "a=b"),
        ("a", object, "a"),
        (["a"], object, "a"),
        ('["a", 2]', object, ["a", "2"]),
        (None, Optional[int], None),  # noqa: UP045
        ("None", Optional[str], None),  # noqa: UP045
        ("", Optional[str], ""),  # noqa: UP045
        ("256", int | None, 256),
        ("", list[str], []),
        ("a, b.csv", list[str], ["a, b.csv"]),
        ('["a", "b"]', list[str], ["a", "b"]),
        ("[ab]*.tfrecord", list[str], ["[ab]*.tfrecord"]),
    ],
)
def test_values_mean_what_was_typed(value, kind, expected):
    converted = parameters.convert("NAME", value, kind)
    assert converted == expected
    assert type(converted) is type(expected)


@pytest.mark.parametrize(
    ("value", "kind"),
    [("maybe", bool), (2.5, int), (True, int), ("nan", float), (None, int), (["a"], str)],
)
def test_other_values_are_refused_by_name(value, kind):
    with pytest.raises(InputError, match="NAME must be"):
        parameters.convert("NAME", value, kind)


@pytest.mark.parametrize(
    "kind",
    [dict, dict[str, float], tuple, Path, Callable, list, list[dict], int | str, object, "a", [1]],
)
@pytest.mark.parametrize("name", ["CLASS_WEIGHTS", "DROPOUT"])
def test_a_value_of_the_users_own_kind_is_left_as_it_is(name, kind):
    value = {"spam": 2.0}
    assert parameters.check({"__annotations__": {name: kind}, name: value})[name] is value


def test_an_optional_parameter_has_its_range_once_it_is_set():
    declared = {"LM_WEIGHT": float | None}
    assert parameters.checked({"LM_WEIGHT": None}, declared) == {"LM_WEIGHT": None}
    with pytest.raises(InputError, match=r"LM_WEIGHT=-1\.0 is too small"):
        parameters.checked({"LM_WEIGHT": "-1"}, declared)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_survives_being_text(number):
    assert parameters.convert("NAME", repr(number), float) == number


@pytest.mark.parametrize("name", ["STEP", "steps"])
def test_an_unknown_name_gets_the_nearest(name):
    cells = ["", "STEPS: int = 3", f"# Parameters\n{name} = 1\n"]
    with pytest.raises(InputError, match=f"no parameter {name}. Did you mean STEPS"):
        parameters.check({"__annotations__": {"STEPS": int}, "STEPS": 3, "In": cells})
