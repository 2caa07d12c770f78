"""Let a score say whether it rises or falls as a model improves. It stays an ordinary number."""

__all__ = ["higher", "lower"]


class HigherIsBetter(float):
    """A score such as accuracy."""


class LowerIsBetter(float):
    """A score such as an error rate."""


def higher(**scores: float) -> dict[str, float]:
    """Return the scores, marked as better when they are higher.

    Example:
        >>> scores = higher(accuracy=0.9) | lower(error=0.1) | {"rows": 10}
        >>> scores["accuracy"], directions(scores)
        (0.9, {'accuracy': True, 'error': False})
    """
    return {name: HigherIsBetter(value) for name, value in scores.items()}


def lower(**scores: float) -> dict[str, float]:
    """Return the scores, marked as better when they are lower."""
    return {name: LowerIsBetter(value) for name, value in scores.items()}


def directions(scores: dict[str, float]) -> dict[str, bool]:
    """Return whether higher is better, for each score that says."""
    return {
        name: isinstance(value, HigherIsBetter)
        for name, value in scores.items()
        if isinstance(value, HigherIsBetter | LowerIsBetter)
    }
