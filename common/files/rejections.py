"""Stop a run that would lose many of a table's rows."""

from collections import Counter
from collections.abc import Mapping

from common import parameters
from common.errors import InputError

NAME = "rejected.csv"
MAX_REJECTED = 0.1
_FEW_ROWS = 20  # A small table may always lose this many.
_REASONS_SHOWN = 3


def check(
    source: object,
    losses: Mapping[str, int],
    total: int,
    max_rejected: float,
    advice: str = "",
    margin: float = 0,
) -> None:
    """Raise an error if over `max_rejected` of the rows are lost, and more than 20.

    Args:
        losses: The number of rows that are lost for each reason.
        total: The rows that were meant to be used. Those that the user left out, such as
            excluded or unlabelled ones, count neither here nor as losses.
        advice: A sentence on where the lost rows are, or how to mend them.
        margin: The share that may yet be lost, which the printed limit allows for.
    """
    parameters.chance(MAX_REJECTED=max_rejected)
    lost = sum(losses.values())
    if lost <= _FEW_ROWS or lost / total <= max_rejected:
        return
    commonest = Counter(losses).most_common(_REASONS_SHOWN)
    reasons = "; ".join(f"{reason} ({count:,})" for reason, count in commonest)
    share = min(-(-100 * (lost + round(margin * total)) // total) / 100, 1)
    raise InputError(
        f"{lost:,} of the {total:,} rows of {source} cannot be used: {reasons}. {advice}".strip()
        + f" To go on without them, set\nMAX_REJECTED = {share:g}"
    )
