import gc
import os

import pytest


@pytest.fixture(autouse=True)
def without_pytorch(tmp_path_factory, monkeypatch):
    """Make the kernels that a test starts behave as if PyTorch were not installed."""
    folder = tmp_path_factory.mktemp("hidden")
    (folder / "sitecustomize.py").write_text(
        "from importlib.machinery import PathFinder as Finder\n"
        "find = Finder.find_spec\n"
        "hiding = lambda _, name, *rest: None if name == 'torch' else find(name, *rest)\n"
        "Finder.find_spec = classmethod(hiding)\n"
        f"import gc; gc.set_threshold{gc.get_threshold()}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
