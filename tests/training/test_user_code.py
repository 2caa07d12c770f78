"""A checksum of the user's code changes with what the code does, and with nothing else."""

import functools
import linecache
import os

import keras
import numpy as np
import pytest

from common.speech.augmentation import Augmentation
from common.training import user_code

CELL = """
import functools, keras, numpy as np
WEIGHTS, table, unused = {"a": 1.0}, np.float32([1, 2]), 5
def helper(x):
    return x * table
class Scaled(keras.losses.Loss):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
    def call(self, y, z):
        return self.factor * z
scaled, huber = Scaled(2), keras.losses.Huber(delta=1.5)
def whole(y, z, power=2, *, shift):
    inner = lambda: WEIGHTS["a"] + helper(z).unused
    return inner() ** power + scaled(y, z) + huber(y, z) + shift + whole
loss = functools.partial(whole, shift=7)
"""


def checksum_of(source, *, keeps_text=True):
    name, namespace = f"cell {hash(source)}" if keeps_text else "<string>", {"__name__": "__main__"}
    if keeps_text:  # As IPython does.
        linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), namespace)
    return user_code.checksum(namespace["loss"])


@pytest.mark.parametrize("keeps_text", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        *[('"a": 1.0', '"a": 1.5', True), ("[1, 2]", "[1, 3]", True), ("x * t", "x / t", True)],
        *[("Scaled(2)", "Scaled(3)", True), ("factor * z", "factor + z", True)],
        *[("1.5", "2.5", True), ("power=2", "power=3", True), ("shift=7", "shift=8", True)],
        *[("), 5", "), 6", False), ("x * table", "x*table  # Why.", False)],
        ("def helper", "\n\nother = 1\ndef helper", False),
    ],
)
def test_an_edit(old, new, matters, keeps_text):
    before, after = (checksum_of(c, keeps_text=keeps_text) for c in (CELL, CELL.replace(old, new)))
    assert old in CELL and (before != after) == matters


def test_a_librarys_function_counts_by_name_and_a_variable_not_by_its_changing_value():
    variable = keras.Variable(1.0)
    loss = functools.partial(keras.ops.multiply, variable)
    before = user_code.checksum(loss)
    variable.assign(2.0)
    assert before == user_code.checksum(loss) != user_code.checksum(keras.ops.add)
    assert not user_code.is_users(np.mean) and not user_code.is_users(keras.optimizers.SGD())
    assert not user_code.is_users(Augmentation()) and not user_code.is_users(os.environ)
