import importlib.metadata
import types

import pytest

from common import install
from common.cli import wheels
from common.errors import InputError


def test_only_what_is_missing_is_installed_and_the_image_is_pinned(tmp_path, monkeypatch):
    calls, present = [], install._installed()
    monkeypatch.setattr(
        install, "_pip", lambda *call: calls.append(call) or types.SimpleNamespace(returncode=0)
    )
    install.missing()
    assert not calls

    del present["uv"], present["jiwer"], present["tensorflow-cpu"]
    present["libtpu"] = "0.0.17"
    monkeypatch.setattr(install, "_installed", lambda: present)
    monkeypatch.setattr(install, "_MODULES", install._MODULES | {"tensorflow-cpu": "absent"})
    wheels.write_own(tmp_path)
    install.missing(str(tmp_path))
    ((arguments, pins),) = calls
    assert arguments == [
        f"--find-links={tmp_path}",
        "--no-index",
        "jiwer>=4",
        "tensorflow-cpu>=2.20",
    ]
    assert all(pins[name] == importlib.metadata.version(name) for name in ("jax", "numpy"))
    assert pins["libtpu"] == "0.0.17"

    present["numpy"] = "1.26.4"
    with pytest.raises(InputError, match=r"has numpy 1\.26\.4.*could break the TPU"):
        install.missing()


def test_an_old_chardet_that_the_kernel_has_loaded_gives_way_to_the_new_one(monkeypatch):
    present = install._installed() | {"chardet": "5.2.0"}
    monkeypatch.setattr(install, "_installed", lambda: present)
    monkeypatch.setattr(install, "_pip", lambda *call: types.SimpleNamespace(returncode=0))
    loaded = dict.fromkeys(("chardet", "chardet.enums", "requests"))
    monkeypatch.setattr(install, "sys", types.SimpleNamespace(modules=loaded))
    install.missing()
    assert list(loaded) == ["requests"]
