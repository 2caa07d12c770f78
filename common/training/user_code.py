"""Take a checksum of the user's own code, such as a loss, with the values that it reads.

It goes by source text, so it is the same in every Python. A library's code counts by its name
alone, so upgrading one changes nothing.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import os
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import keras
import numpy as np

from common.files import fingerprints

_LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", sysconfig.get_path("stdlib"), "<frozen")


def checksum(value: Any) -> str:
    """Return a checksum of a function, an object or plain data.

    Example:
        >>> def scaled(factor):
        ...     return functools.partial(np.multiply, factor)
        >>> checksum(scaled(2)) == checksum(scaled(2.0)) != checksum(scaled(3))
        True
    """
    return f"{fingerprints.of_values('', _parts(value, {})).checksum:08x}"


def is_users(value: Any) -> bool:
    """Return whether a function or method, or some method of an object, is the user's own."""
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        return bool(_users_methods(value))
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    is_generated = code.co_qualname.startswith("__create_fn__")  # A method of a dataclass.
    is_installed = code.co_filename.startswith(_LIBRARIES) or "-packages" in code.co_filename
    return not (is_generated or is_installed)


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[object]:
    if value is None or isinstance(value, str | bytes | bool):
        yield value
    elif isinstance(value, int | float | np.number):
        yield f"{value:.6g}"
    elif id(value) not in seen:
        seen[id(value)] = value  # Kept alive, so that no other object gets its id.
        for part in _contents(value):
            yield from _parts(part, seen)


def _contents(value: Any) -> list[Any]:
    """Return what tells `value` from another of its kind."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(checksum, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        function = inspect.unwrap(value)
        if isinstance(function, FunctionType) and is_users(function):
            defaults = function.__defaults__, function.__kwdefaults__
            return [_source(function), defaults, _outer_values(function)]
        return [getattr(function, "__name__", "")]
    if hasattr(type(value), "__array__") and not isinstance(value, keras.Variable):
        array = np.asarray(value)
        return [array.astype(np.float32).tobytes()] if array.dtype.kind in "biuf" else []

    methods = _users_methods(value)
    names = {name for method in methods for code in _codes(method) for name in code.co_names}
    if dataclasses.is_dataclass(value):
        names |= {field.name for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    config = value.get_config() | {"name": ""} if isinstance(value, keras.losses.Loss) else {}
    read = {name: attributes[name] for name in sorted(names) if name in attributes}
    return [type(value).__name__, methods, read, config]


def _users_methods(value: Any) -> list[FunctionType]:
    bases = (value if isinstance(value, type) else type(value)).__mro__
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if isinstance(member, FunctionType) and is_users(member)]


def _source(function: FunctionType) -> str:
    """Return a function's text, without comments or layout."""
    try:
        lines = inspect.getsource(function).splitlines()
    except OSError:  # It came from `exec`, which keeps no text.
        return str([(code.co_code, code.co_names, _literals(code)) for code in _codes(function)])
    return "".join(word for line in lines for word in line.partition("#")[0].split())


def _outer_values(function: FunctionType) -> Mapping[str, Any]:
    """Return the global and enclosing variables that a function reads."""
    steps = (step for code in _codes(function) for step in dis.get_instructions(code))
    names = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
    values = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def _codes(function: FunctionType) -> list[CodeType]:
    """Return a function's code, and that of the functions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _literals(code: CodeType) -> list[Any]:
    return [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
