"""Copy a model into a new folder: as it is, with other settings, or with an adapter merged in."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import hub, outputs, paths
from common.errors import InputError
from common.files import json_files
from common.hub import advice, downloads, fold_runs, tensor_files

__all__ = ["edited_copy", "merge_adapter"]

_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".ot")
_PEFT_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# The last layer of each kind of head, and the setting that is its size.
_HEAD_SIZES = {
    "base_model.model.classifier.bias": "num_labels",
    "base_model.model.classifier.out_proj.bias": "num_labels",
    "base_model.model.lm_head.bias": "vocab_size",
}


def edited_copy(
    model: str, folder: paths.PathLike, changes: Mapping[str, Mapping[str, Any]]
) -> None:
    """Copy a model into a new `folder`, with other settings.

    Args:
        changes: By the name of a JSON file, its new settings. None deletes one.
    """
    with outputs.replacing(_new(folder)) as partial:
        copy_files(model, partial)
        for file, new in changes.items():
            settings = json_files.read_object(partial / file) | dict(new)
            deleted = [name for name, value in new.items() if value is None]
            outputs.write_json(
                partial / file, {n: settings[n] for n in settings if n not in deleted}
            )


def merge_adapter(adapter: str, folder: paths.PathLike, base: str) -> None:
    """Write a PEFT adapter and its `base` into a new `folder`, as one model. It needs peft."""
    import peft
    import transformers

    if not base:
        raise InputError(f"Set `base` to the hub name or folder that {adapter} was trained from.")
    source = hub.locate_peft_adapter(adapter)
    recipe = peft.PeftConfig.from_pretrained(str(source))
    if recipe.is_prompt_learning:
        raise InputError(f"{adapter} is a learned prompt, which cannot be merged into weights.")
    tensors = peft.load_peft_weights(str(source), device="cpu")
    with outputs.replacing(_new(folder)) as partial, tempfile.TemporaryDirectory() as scratch:
        copy_files(base, plain := Path(scratch, "base"))
        hub.copy_small_files(source, plain)  # Its tokenizer and labels come before the base's.
        (plain / advice.PEFT_CONFIG).unlink()
        config = transformers.AutoConfig.from_pretrained(plain, trust_remote_code=False)
        for name in tensors.keys() & _HEAD_SIZES.keys():
            setattr(config, _HEAD_SIZES[name], len(tensors[name]))
        model = _adapted_class(recipe, config).from_pretrained(
            plain,
            config=config,
            dtype="float32",
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
        recipe.base_model_name_or_path = None  # Or peft warns that the copy has another name.
        adapted = peft.get_peft_model(model, recipe)
        if unused := peft.set_peft_model_state_dict(adapted, tensors).unexpected_keys:
            raise InputError(
                f"{adapter} has {unused[0]}, which a {type(model).__name__} made from {base} "
                f"lacks. Check `base`, and the task_type in {advice.PEFT_CONFIG}."
            )
        partial.mkdir()
        hub.copy_small_files(plain, partial)
        adapted.merge_and_unload().save_pretrained(partial)


def copy_files(model: str, folder: Path, *, with_weights: bool = True) -> None:
    """Copy a model's files into a new folder. It needs none of the folders beside them."""
    if folds := fold_runs.of_model(model):
        for member in fold_runs.members(model):
            copy_files(member, folder / Path(member).relative_to(folds))
        shutil.copyfile(folds / fold_runs.NAME, folder / fold_runs.NAME)
        return
    if saved := hub.checkpoint_file(model):
        folder.mkdir(parents=True)
        shutil.copyfile(saved, folder / saved.name)
        if export := hub.export_beside(saved):
            # Only a checkpoint that leaves out frozen weights is smaller than the export.
            size = sum(path.stat().st_size for path in tensor_files.find(export))
            copy_files(str(export), folder / export.name, with_weights=saved.stat().st_size < size)
        return
    source = hub.locate(model, with_weights=with_weights)
    is_name = not paths.local(model, "MODEL").exists()
    if (source / "alphabet.json").is_file() and source.parent.name == "snapshots" and is_name:
        downloads.download(
            model, (f"{hub.LANGUAGE_MODEL}/*",), "MODEL"
        )  # Notebook 03 offers it as `LM`.
    folder.mkdir(parents=True)
    read = [*tensor_files.find(source), *source.glob("adapter*")] if with_weights else []
    for path in source.iterdir():
        is_wanted = path in read or path.suffix not in _TENSOR_SUFFIXES
        if path.is_file() and not path.name.startswith(".") and is_wanted:
            shutil.copyfile(path, folder / path.name)
    if (source / hub.LANGUAGE_MODEL).is_dir():
        shutil.copytree(source / hub.LANGUAGE_MODEL, folder / hub.LANGUAGE_MODEL)


def _adapted_class(recipe: Any, config: Any) -> Any:
    """Return the transformers class that a PEFT adapter was trained in."""
    import transformers

    named = _PEFT_CLASSES.get(recipe.task_type) or (recipe.auto_mapping or {}).get(
        "base_model_class"
    )
    return getattr(transformers, named or (config.architectures or [""])[0], transformers.AutoModel)


def _new(folder: paths.PathLike) -> Path:
    if Path(folder).exists():
        raise InputError(f"{folder} exists already. Set MODEL to it, or name another folder.")
    return Path(folder).absolute()
