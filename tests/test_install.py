import importlib.metadata
import sys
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


@pytest.mark.parametrize("minor", [9, sys.version_info.minor])
def test_wheels_that_do_not_fit_are_explained(tmp_path, monkeypatch, minor):
    for tags in (f"cp3{minor}-cp3{minor}-linux_x86_64", "cp38-abi3-linux_x86_64", "py3-none-any"):
        (tmp_path / f"some-1-{tags}.whl").touch()
    present = {name: version for name, version in install._installed().items() if name != "soxr"}
    monkeypatch.setattr(install, "_installed", lambda: present)

    def pip(arguments, pins):
        said = "No soxr" if "--no-index" in arguments else "No network"
        return types.SimpleNamespace(returncode=1, stderr=said)

    monkeypatch.setattr(install, "_pip", pip)
    here = f"3.{sys.version_info.minor}"
    cause = f"are for Python 3.9, and this is Python {here}." if minor == 9 else "lack a library"
    with pytest.raises(InputError, match=f"No soxr\\n.* {cause}.*08_offline_kit.*--python {here}"):
        install.missing(str(tmp_path))
