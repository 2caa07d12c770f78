"""Find the wanted columns in a header, by name in any letter case and spacing, or by number."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from common import parameters
from common.errors import InputError

# Each field that the caller wants, with the headers that may hold it, best first.
Columns = Mapping[str, Sequence[str]]


class MissingColumnError(InputError):
    """A required column is not in the header."""


def plain(name: str) -> str:
    """Return a column's name as it is compared."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def is_number(name: str) -> bool:
    """Return whether a column parameter gives a place, counting from 1."""
    return bool(re.fullmatch(r"[1-9][0-9]{0,8}", name.strip()))


def numbered(width: int) -> list[str]:
    """Return the header of a table that has none."""
    return [str(number) for number in range(1, width + 1)]


def shown(cells: Sequence[str]) -> str:
    """Return the start of a line, for a message."""
    return ", ".join(repr(cell[:40]) for cell in cells[:20])


def find(
    source: object, header: Sequence[str], required: Columns, optional: Columns, parameter: str
) -> dict[str, int]:
    """Return each field's place in `header`.

    A field in capitals is a notebook's parameter, in which a number is a place, even if another
    column has that number for its name. A number past the last column can only be a name.
    """
    by_name = defaultdict(list)
    for place, name in enumerate(header):
        by_name[plain(name)].append(place)
    places = {}
    for field, names in {**required, **optional}.items():
        remedy = f"Set {field} to {{}}, or check" if field.isupper() else "Check"
        if field.isupper() and is_number(names[0]) and int(names[0]) <= len(header):
            matches = [int(names[0]) - 1]
        else:
            matches = next(filter(None, (by_name.get(plain(name)) for name in names)), [])
        if len(matches) > 1:
            numbers = " or ".join(str(place + 1) for place in matches)
            raise InputError(
                f"{source} has two columns called {header[matches[0]]!r}. "
                f"{remedy.format(f'its number, {numbers}')} {parameter}."
            )
        if matches:
            places[field] = matches[0]
        elif field in required:
            if list(header) == numbered(len(header)):
                present = f"It has no header, so its columns are called {shown(header)}"
            else:
                present = f"Its header is {shown(header)}"
            raise MissingColumnError(
                f"{source} has no column {' or '.join(map(repr, names[:4]))}."
                f"{parameters.suggest(names[0], header)} {present}. "
                f"{remedy.format('one of those')} {parameter}."
            )
    return places
