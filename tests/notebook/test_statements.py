import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from common.notebook import statements

NAMES = st.sampled_from("abcd")
FORMS = [
    "{0} = {1} + {2}",
    "{0} += {1}",
    "{0}, {1} = {2}, {0}",
    "for {0} in [{1}]:\n    {2} = {0}",
    "if {0}:\n    {1} = {1} + {2}",
    "print(({0} := {1}), {2})",
    "{0} = [{1} for {1} in [{2}]]",
]


class Recording(collections.UserDict):
    """Locals in which every name is 1, and which note the names taken from outside."""

    def __init__(self):
        super().__init__()
        self.taken = set()

    def __missing__(self, name):
        self.taken.add(name)
        return max if name == "print" else 1


@settings(derandomize=True)
@given(st.sampled_from(FORMS), NAMES, NAMES, NAMES)
def test_the_names_are_those_that_python_reads_and_writes(form, first, second, third):
    source = form.format(first, second, third)
    exec(source, {}, namespace := Recording())
    (statement,) = statements.parse(source)
    assert (statement.reads, statement.writes) == (namespace.taken, set(namespace))


def test_a_function_reads_its_defaults_now_and_the_rest_when_called():
    (statement,) = statements.parse("def loss(y, scale=SCALE):\n    z = y\n    return z * weights")
    assert (statement.reads, statement.call_reads) == ({"SCALE"}, {"weights"})


def test_a_cell_that_is_not_python_has_no_statements():
    assert statements.parse("x = (") == statements.parse("return 1") == []
