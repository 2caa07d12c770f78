"""Tokenise a corpus once, into files that are memory-mapped and that a later run finds again.

An entry is named by a digest of the rows, the tokenizer and the limits, so none is ever stale.
`ids` holds each row's input, then -1, then its target and any values. `rows` says where it lies.
"""

import contextlib
import hashlib
import itertools
import json
import shutil
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common import outputs
from common.data import parallel
from common.text.rows import spool
from common.text.tasks import Example, Skipped
from common.text.tokens.padding import Encoded

FORMAT_VERSION = 4  # Raise it whenever the same rows and settings would give other ids.
MAX_BYTES = 10**10  # Past this, the entries that have gone unused for longest are deleted.
ROW = np.dtype([("start", "<i8"), ("tokens", "<i4"), ("targets", "<i4")])
_ID, _CHUNK_ROWS, _SHOWN_IDS, _ABANDONED_SECONDS = np.dtype("<i4"), 1024, 3, 86_400
Encoder = Callable[[Sequence[Example]], list[Encoded]]


@dataclass
class Findings:
    """What tokenising found. See `survey.Survey`."""

    events: dict[str, int] = field(default_factory=dict)
    first_ids: dict[str, list[str]] = field(default_factory=dict)
    first_lines: dict[str, list[int]] = field(default_factory=dict)
    unused: list[tuple[int, str]] = field(default_factory=list)  # Each with its reason.
    flawed: dict[str, int] = field(default_factory=dict)
    checksum: int = 0
    unknown: int = 0
    cut_inputs: dict[str, int] = field(default_factory=dict)  # Rows, by their whole length.
    cut_targets: dict[str, int] = field(default_factory=dict)

    def note(self, event: str, row: Example | Skipped) -> None:
        """Count something that happened to a row."""
        self.events[event] = self.events.get(event, 0) + 1
        shown = self.first_ids.setdefault(event, [])
        if len(shown) < _SHOWN_IDS and row.id not in shown:
            shown.append(row.id)
            self.first_lines.setdefault(event, []).append(row.place[1])


class Tokens:
    """One entry. Its files stay readable for as long as this lives, even if they are deleted."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / "findings.json").read_bytes())
        self.findings = Findings(**stored["findings"])
        self._ids = _mapped(folder / "ids", _ID, stored["ids"])
        self.rows = _mapped(folder / "rows", ROW, stored["rows"])

    def sizes(self) -> Counter[tuple[int, int]]:
        """Return how many rows have each pair of input and target lengths."""
        counts: Counter[tuple[int, int]] = Counter()
        for at in range(0, len(self.rows), 2**16):
            part = self.rows[at : at + 2**16]
            pairs = part["tokens"].astype(np.int64) << 32 | part["targets"]
            for pair, count in np.stack(np.unique(pairs, return_counts=True), 1).tolist():
                counts[divmod(pair, 2**32)] += count
        return counts

    def padded(self, rows: np.ndarray, part: str, width: int) -> np.ndarray:
        """Return the `tokens` or `targets` of some `rows`, of any shape, padded with zeros."""
        offsets = rows["tokens"] + 1 if part == "targets" else 0
        starts = (rows["start"] + offsets).ravel()
        lengths = rows[part].ravel()
        within = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        ids = np.zeros(rows.size * width, np.int32)
        places = np.repeat(np.arange(rows.size) * width, lengths) + within
        ids[places] = self._ids[np.repeat(starts, lengths) + within]
        return ids.reshape(*rows.shape, width)

    def values(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` float32s of some `rows`. One that only fills a batch gets zeros."""
        starts = rows["start"] + rows["tokens"] + 1 + rows["targets"]
        bits = self._ids[starts[..., None] + np.arange(count)] * (rows["targets"] > 0)[..., None]
        return bits.view(np.float32)

    def encoded(self, first: int, count: int) -> list[Encoded]:
        """Return the ids of `count` rows, from the `first` on."""
        return [
            Encoded(self._ids[at : at + n].tolist(), self._ids[at + n + 1 :][:targets].tolist())
            for at, n, targets in self.rows[first : first + count].tolist()
        ]


def open_or_make(
    items: Callable[[], Iterable[Example | Skipped]], digest: bytes, encode: Encoder, training: bool
) -> Tokens:
    """Return the ids of the `items` that have this `digest`.

    Args:
        encode: Unless it has an `identity`, as ours do, its result is not kept for later runs.
        training: Leave out the rows whose answer or target was cut off.
    """
    identity = getattr(encode, "identity", None)
    name = hashlib.sha256(repr((FORMAT_VERSION, digest, identity, training)).encode()).hexdigest()
    with spool.cache_folder() as parent:
        folder = parent / name[:32]
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Absent, or damaged.
            entry = Tokens(folder)
            folder.touch()
            return entry
        _make_room(parent)
        with tempfile.TemporaryDirectory(prefix=".", dir=parent) as holder:
            (partial := Path(holder, "entry")).mkdir()
            _write(partial, items(), encode, training)
            entry = Tokens(partial)
            if identity is not None:
                outputs.flush(partial)
                shutil.rmtree(folder, ignore_errors=True)
                with contextlib.suppress(OSError):  # Another process has just made the same.
                    partial.rename(folder)
    return entry


def _write(
    folder: Path, items: Iterable[Example | Skipped], encode: Encoder, training: bool
) -> None:
    def tokenise(chunk: list[Any]) -> tuple[list[Skipped], list[Example], list[Encoded]]:
        examples = [item for item in chunk if isinstance(item, Example)]
        return [item for item in chunk if isinstance(item, Skipped)], examples, encode(examples)

    findings, counts, numbers = Findings(), {"ids": 0, "rows": 0}, itertools.count()
    # The tokenizer uses every core. A second thread keeps it fed while Python sorts its results.
    chunks = parallel.threaded_map(tokenise, parallel.chunked(items, _CHUNK_ROWS), threads=2)
    with (folder / "ids").open("wb") as ids_file, (folder / "rows").open("wb") as rows_file:
        for skipped, examples, encoded in chunks:
            for item in skipped:
                findings.note(f"skipped: {item.reason}", item)
            flat: list[int] = []
            places = []
            for example, row, number in zip(examples, encoded, numbers, strict=False):
                is_odd = example.flaw or any(row[2:6])
                if is_odd and (reason := _note(findings, example, row, training)):
                    findings.note(f"skipped: {reason}", example)
                    findings.unused.append((number, reason))
                    continue
                places.append((counts["ids"] + len(flat), len(row.tokens), len(row.targets)))
                flat += row.tokens
                flat.append(-1)
                flat += row.targets
                flat += row.values
            ids_file.write(ids := np.fromiter(flat, _ID, len(flat)).data)
            rows_file.write(np.array(places, ROW).data)
            findings.checksum = zlib.crc32(ids, findings.checksum)
            counts = {"ids": counts["ids"] + len(flat), "rows": counts["rows"] + len(places)}
    (folder / "findings.json").write_text(json.dumps({"findings": asdict(findings), **counts}))


def _note(findings: Findings, example: Example, row: Encoded, training: bool) -> str:
    """Count what is odd about a row, and return any reason for not using it."""
    lengths, are_cut = (findings.cut_inputs, findings.cut_targets), (row.input_cut, row.target_cut)
    for counts, length in itertools.compress(zip(lengths, row.uncut, strict=True), are_cut):
        counts[str(length)] = counts.get(str(length), 0) + 1
    if row.answer_lost:
        if training:
            return "answer cut off"
        findings.note("used: answer cut off", example)
    if row.target_cut and training:  # Half a target would teach the model to stop halfway.
        return "target over MAX_TARGET_TOKENS"
    flaws = {"input truncated": row.input_cut, "target over MAX_TARGET_TOKENS": row.target_cut}
    flaws |= {"input has unknown tokens": row.unknown > 0, example.flaw: bool(example.flaw)}
    for flaw in itertools.compress(flaws, flaws.values()):
        findings.note(f"used: {flaw}", example)
    if example.flaw:
        findings.flawed[example.flaw] = findings.flawed.get(example.flaw, 0) + 1
    findings.unknown += row.unknown
    return ""


def _mapped(path: Path, kind: np.dtype[Any], count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, kind, "r", shape=count)) if count else np.zeros(0, kind)


def _make_room(parent: Path) -> None:
    """Delete old entries past the budget, and what a killed run left half made."""
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        total = 0
        for entry in sorted(parent.iterdir(), key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.glob("*"))
            is_old = entry.stat().st_mtime < time.time() - _ABANDONED_SECONDS
            if is_old if entry.name.startswith(".") else total > MAX_BYTES:
                shutil.rmtree(entry, ignore_errors=True)
