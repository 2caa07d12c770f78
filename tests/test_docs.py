"""The reference follows the docstrings, and the manual's links lead somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest

from scripts import write_reference

ROOT = write_reference.ROOT
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def prose(page: Path) -> str:
    """Return a page without its fenced code."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    slugs = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def broken_links(page: Path) -> list[str]:
    """Return the relative links of a page whose file or heading does not exist."""
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# What's `new`?\n"
        "[a](#whats-new) [`b`](a.md#whats-new) [c](https://example.com) `[d](code)`\n"
        "[`e`](b.md) [f](a.md#old) [g](#comment)\n"
        "```sh\n# comment\n```\n"
    )
    assert broken_links(page) == ["b.md", "a.md#old", "#comment"]


def test_the_reference_is_up_to_date():
    is_current = write_reference.PAGE.read_text(encoding="utf-8") == write_reference.render()
    assert is_current, "docs/reference.md is stale. Run `make reference`."


def test_the_reference_follows_a_renamed_import_to_its_definition():
    (line,) = write_reference.entry(write_reference.source_of("common.speech.model"), "ctc_loss")
    assert line.startswith(
        "- [`ctc_loss`](../common/speech/model/ctc.py)"
        "`(logits, num_frames, labels, num_labels, *, blank_id)`: Return "
    )
