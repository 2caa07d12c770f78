"""Where a notebook's set-up cell enters the project, from an installation, a folder or a ZIP.

The cell looks for this file, whose name is ours alone: anyone may have a module called `common`.
It imports only the standard library until it has put our own `common` first.
"""

import hashlib
import importlib.machinery
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["start"]


def start(namespace: dict[str, Any]) -> Mapping[str, Any]:
    """Install what the machine lacks, check the notebook's parameters, and watch its cells.

    Args:
        namespace: The notebook's `globals()`.

    Returns:
        The parameters, from `common.kernel.watch`.
    """
    root = _unpacked(Path(__file__).absolute().parent)
    if not (root / "common").is_dir():  # The copy of this file that lies among a kit's wheels.
        root = _unpacked(max(root.glob("tpu_notebooks-*.whl")))
    _put_first(root)
    from common import install

    install.missing(str(namespace.get("INSTALL_FROM") or ""))
    from common import kernel

    return kernel.watch(namespace)


def _unpacked(root: Path) -> Path:
    """Return the project as a real folder: its samples cannot be read inside an archive."""
    if not (archive := next(filter(Path.is_file, [root, *root.parents]), None)):
        return root
    inner = root.relative_to(archive)
    with zipfile.ZipFile(archive) as packed:  # A run's output may hold gigabytes besides.
        ours = [each for each in packed.infolist() if Path(each.filename).is_relative_to(inner)]
        checksum = hashlib.sha256(str([(each.filename, each.CRC) for each in ours]).encode())
        folder = Path("~/.cache/tpu-notebooks/unpacked", checksum.hexdigest()[:16]).expanduser()
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            packed.extractall(partial := tempfile.mkdtemp(dir=folder.parent), ours)
            Path(partial).rename(folder)
    return folder / inner


def _put_first(root: Path) -> None:
    ours = str(root / "common" / "__init__.py")
    found = importlib.machinery.PathFinder.find_spec("common")
    if not (found and found.origin == ours):
        sys.path.insert(0, str(root))  # Worker processes get this path too.
    loaded = sys.modules.get("common")
    if loaded and (other := getattr(loaded, "__file__", None)) != ours:
        print(f"`common` was {other or 'another package'}. From here on it is this project's.")
        for name in [name for name in sys.modules if name.partition(".")[0] == "common"]:
            del sys.modules[name]
