"""The error raised for input that the user can correct."""

from common.notebook import credentials

__all__ = ["InputError"]


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the parameter to change."""

    def __str__(self) -> str:
        return credentials.redact(super().__str__())

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: our stack frames would only push the advice off the screen.
        return [f"InputError: {self}"]


class DamagedShardError(InputError):
    """A shard that is cut, empty, missing or corrupt, and that the user may choose to skip."""
