"""Refuse what is not a plain model's folder, with the cell that makes one of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import paths
from common.errors import InputError
from common.files import json_files
from common.hub import tensor_files

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.*"
_MAY_NAME_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
COPY = "my-model"  # The folder that an error's advice writes.


def refuse_peft_adapter(model: str, folder: Path) -> None:
    """Refuse a model's `folder` if transformers would apply a PEFT adapter that lies in it."""
    settings = json_files.read_object(path) if (path := folder / PEFT_CONFIG).is_file() else {}
    is_local = paths.local(model, "MODEL").exists()
    if "peft_type" not in settings or (is_local and not list(folder.glob(PEFT_WEIGHTS))):
        return
    adapter = str(folder) if is_local else model
    base = settings.get("base_model_name_or_path")
    if (folder / "config.json").is_file() and (tensor_files.find(folder) if is_local else not base):
        base = adapter
    raise InputError(
        f"{path} describes a PEFT adapter ({settings['peft_type']}), which must first be merged "
        "into the model that it was trained from, by peft's merge_and_unload. Check that `base` "
        "below is that model. "
        + how_to_copy(
            "%pip install peft",
            "from common import model_folders",
            f"model_folders.merge_adapter({adapter!r}, {COPY!r}, base={base or ''!r})",
        )
    )


def how_to_copy(*lines: str, folder: str = COPY) -> str:
    """Return the advice to run `lines`, which write a model into `folder`."""
    return "\n    ".join([f"Run this in a new cell, and then set MODEL={folder!r}:", *lines])


def refuse_own_code(model: str, folder: Path, model_type: str) -> None:
    """Refuse a model that transformers would run with code from its folder."""
    files = [folder / name for name in _MAY_NAME_CODE if (folder / name).is_file()]
    naming = [path for path in files if json_files.read_object(path).get("auto_map")]
    # An export keeps its base's settings, but not the code, and was trained without that.
    if naming and (any(folder.glob("*.py")) or not tensor_files.is_export(folder)):
        raise InputError(
            f"{naming[0]} has an auto_map: the model comes with code of its own, which is never "
            f"run here. Choose another MODEL, unless it is a plain {model_type} all "
            f"the same. {how_to_edit(model, {path.name: {'auto_map': None} for path in naming})}"
        )


def how_to_edit(model: str, changes: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the advice that ends an error which an `edited_copy` would settle."""
    call = f"model_folders.edited_copy({model!r}, {COPY!r}, {changes!r})"
    return how_to_copy("from common import model_folders", call)
