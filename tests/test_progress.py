import base64
import threading
import xml.etree.ElementTree

import pytest

from common import progress
from common.training import live_curves


def test_the_time_left_leaves_out_the_wait_for_the_first_unit(monkeypatch):
    now, done = [0], [10]
    monkeypatch.setattr(progress.Activity, "seconds", property(lambda _: now[0]))
    task = progress.Activity("<b>", 111, "steps", lambda: done[0])
    for now[0], done[0] in [(0, 10), (300, 11), (320, 21)]:
        line = task.line()
    assert line == "<b>: 21 of 111 steps, 5 min, about 3 min left"  # 90 steps, at 2 s each.
    assert 'value="21" max="111"></progress> &lt;b&gt;: 21' in task.as_html()


def test_a_log_gets_a_plain_line_for_slow_work_and_none_for_quick(monkeypatch):
    lines, printed = [], threading.Event()
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(
        "builtins.print", lambda text, **_: lines.append(text) or printed.set(), raising=False
    )
    assert list(progress.track("abc", "Quick")) == ["a", "b", "c"] and not lines
    for number in progress.track(range(3), "Slow", "rows"):
        if number == 2:
            monkeypatch.setattr(progress, "_LINE_AFTER_SECONDS", 0)
            assert printed.wait(60)
    assert lines[0].startswith("... Slow: 2 of 3 rows, ") and "\r" not in lines[0]


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_the_live_curves_are_a_small_picture_at_any_length(count):
    rows = [{"step": step, "loss": 4 / step if step else float("nan")} for step in range(count)]
    for row in rows[::2500]:
        row["a<b"] = 1 - row["step"] / 5000
    encoded = live_curves.as_html(rows, "a<b", 5000).partition("base64,")[2][:-2]
    drawing = xml.etree.ElementTree.fromstring(base64.b64decode(encoded))
    losses, scores = (line.get("points").split() for line in drawing.findall(".//{*}polyline"))
    assert len(losses) <= 200 and scores == ["0.0,0.0", "145.0,60.0"][:count]
