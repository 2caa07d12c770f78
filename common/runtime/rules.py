"""Which rules turn a run's data into labels and token ids.

A checkpoint goes on under the rules that it began with, or its ids would change their meaning
in the middle of the run. `checkpoints.check_places` chooses them, before any data is read.

Attributes:
    version: 1 is that of release 0.1. docs/formats.md lists what 2 does differently.
    samples_are_remade: This run's records are the samples, whose bytes differ from 0.1's.
"""

LATEST = 2

version = LATEST
samples_are_remade = False


def use(chosen: int) -> None:
    """Follow the rules of version `chosen` from now on."""
    global version, samples_are_remade
    version, samples_are_remade = chosen, False


def are_first() -> bool:
    """Return whether the rules are those of release 0.1."""
    return version == 1
