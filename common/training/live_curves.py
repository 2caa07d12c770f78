"""Draw a run's loss and score as it trains. SVG is text, which any thread can write at once."""

import base64
import html
from collections.abc import Sequence

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 340, 170, 50, 25, 25
_MOST_POINTS = 200


def as_html(rows: Sequence[dict[str, float]], monitor: str, steps: int) -> str:
    """Return a picture of the history so far, on an axis of `steps`."""
    losses = rows[:: len(rows) // _MOST_POINTS + 1]
    panels = [
        _panel(0, "Training loss", [(row["step"], row["loss"]) for row in losses], steps),
        _panel(
            1,
            f"Validation {monitor}",
            [(row["step"], row[monitor]) for row in rows if monitor in row],
            steps,
        ),
    ]
    drawing = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _WIDTH + 10}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(panels)}</svg>"
    )
    encoded = base64.b64encode(drawing.encode()).decode()
    return f'<img alt="The curves so far" src="data:image/svg+xml;base64,{encoded}">'


def _panel(place: int, title: str, points: list[tuple[float, float]], steps: int) -> str:
    width, height = _WIDTH - _LEFT, _HEIGHT - _TOP - _BOTTOM
    points = [point for point in points if np.isfinite(point[1])]
    values = [0.0, *(value for _, value in points)]
    low, high = min(values), max(values) or 1
    line = " ".join(
        f"{width * step / max(steps, 1):.1f},{height * (high - value) / (high - low):.1f}"
        for step, value in points
    )
    dots = ' marker-start="url(#d)" marker-mid="url(#d)" marker-end="url(#d)"' * place
    labels = [
        (width / 2, -9, "middle", html.escape(title)),
        (-5, 8, "end", f"{high:.3g}"),
        (-5, height, "end", f"{low:.3g}"),
        (0, height + 15, "start", "0"),
        (width, height + 15, "end", f"{steps:,} steps"),
    ]
    return (
        f'<g transform="translate({place * _WIDTH + _LEFT},{_TOP})">'
        '<marker id="d" overflow="visible"><circle r="2" fill="#1f77b4"/></marker>'
        f'<rect width="{width}" height="{height}" fill="none" stroke="#999"/>'
        f'<polyline points="{line}" fill="none" stroke="#1f77b4" stroke-width="1.5"{dots}/>'
        + "".join(f'<text x="{x}" y="{y}" text-anchor="{a}">{t}</text>' for x, y, a, t in labels)
        + "</g>"
    )
