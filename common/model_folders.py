"""Accept or refuse a model by its small files, and make the copy that a refusal asks for."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from common import hub, outputs, paths
from common.errors import InputError
from common.files import json_files
from common.models import configs

__all__ = ["edited_copy", "merge_adapter"]

_EXPORT_KEYS = {"text", "speech", "motion"}  # What our exports add to their configs.
_MAY_NAME_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
_METADATA_BYTES = 256  # A safetensors file has its metadata at its start.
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


def read_config(
    model: str, model_types: Collection[str] = configs.MODEL_TYPES, *, pretrained: bool = True
) -> tuple[Path, Any]:
    """Return a model's folder and its transformers config. No weights are downloaded.

    Args:
        pretrained: Whether its weights are going to be loaded.
    """
    folder = hub.locate(model, with_weights=False)
    if pretrained:
        hub.refuse_peft_adapter(model, folder)
    settings = _as_transformers(path := folder / "config.json")
    if not (model_type := settings.get("model_type")):
        example = "bert" if "bert" in model_types else next(iter(model_types))
        raise InputError(
            f"{path} has no model_type, which says what kind of model it is."
            f"{hub.one_folder_down(folder)} This notebook takes {', '.join(model_types)}. If it is "
            f"one of those, put that in place of {example!r} below. "
            + _how_to_edit(model, {path.name: {"model_type": example}})
        )
    if not isinstance(model_type, str) or model_type not in model_types:
        raise InputError(
            f"{path} describes a {model_type} model (its model_type), but this notebook takes "
            f"{' or '.join(model_types)}. Choose another MODEL."
        )
    import transformers

    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(settings))
    except Exception as error:  # Its validation has a family of errors of its own.
        raise InputError(f"transformers refuses {path} ({error}). Choose another MODEL.") from error
    configs.check(config, path, with_weights=pretrained)
    _refuse_own_code(model, folder, model_type)
    return folder, config


def is_export(folder: Path) -> bool:
    """Return whether one of the notebooks wrote the model in `folder`."""
    if (path := folder / "model.safetensors").is_file():
        with path.open("rb") as file:
            return hub.FORMAT_KEY.encode() in file.read(_METADATA_BYTES)
    path = folder / "config.json"  # The weights may still be on the hub.
    return path.is_file() and bool(json_files.read_object(path).keys() & _EXPORT_KEYS)


def edited_copy(
    model: str, folder: paths.PathLike, changes: Mapping[str, Mapping[str, Any]]
) -> None:
    """Copy a model into a new `folder`, with other settings.

    Args:
        changes: By the name of a JSON file, its new settings. None deletes one.
    """
    with outputs.replacing(_new(folder)) as partial:
        hub.copy_files(model, partial)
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
    read_config(base, pretrained=False)
    source = hub.locate_peft_adapter(adapter)
    recipe = peft.PeftConfig.from_pretrained(str(source))
    if recipe.is_prompt_learning:
        raise InputError(f"{adapter} is a learned prompt, which cannot be merged into weights.")
    tensors = peft.load_peft_weights(str(source), device="cpu")
    with outputs.replacing(_new(folder)) as partial, tempfile.TemporaryDirectory() as scratch:
        hub.copy_files(base, plain := Path(scratch, "base"))
        hub.copy_small_files(source, plain)  # Its tokenizer and labels come before the base's.
        (plain / hub.PEFT_CONFIG).unlink()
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
                f"lacks. Check `base`, and the task_type in {hub.PEFT_CONFIG}."
            )
        partial.mkdir()
        hub.copy_small_files(plain, partial)
        adapted.merge_and_unload().save_pretrained(partial)


def _adapted_class(recipe: Any, config: Any) -> Any:
    """Return the transformers class that a PEFT adapter was trained in."""
    import transformers

    named = _PEFT_CLASSES.get(recipe.task_type) or (recipe.auto_mapping or {}).get(
        "base_model_class"
    )
    return getattr(transformers, named or (config.architectures or [""])[0], transformers.AutoModel)


def _refuse_own_code(model: str, folder: Path, model_type: str) -> None:
    files = [folder / name for name in _MAY_NAME_CODE if (folder / name).is_file()]
    naming = [path for path in files if json_files.read_object(path).get("auto_map")]
    # An export keeps its base's settings, but not the code, and was trained without that.
    if naming and (any(folder.glob("*.py")) or not is_export(folder)):
        raise InputError(
            f"{naming[0]} has an auto_map: the model comes with code of its own, which is never "
            f"run here. Choose another MODEL, unless it is a plain {model_type} all "
            f"the same. {_how_to_edit(model, {path.name: {'auto_map': None} for path in naming})}"
        )


def _how_to_edit(model: str, changes: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the advice that ends an error which an `edited_copy` would settle."""
    call = f"model_folders.edited_copy({model!r}, {hub.COPY!r}, {changes!r})"
    return hub.how_to_copy("from common import model_folders", call)


def _as_transformers(path: Path) -> dict[str, Any]:
    """Return the settings in a `config.json`, which may be timm's."""
    settings = json_files.read_object(path)
    if "model_type" in settings or "architecture" not in settings:
        return settings
    if (architecture := str(settings["architecture"])) not in configs.TIMM:
        raise InputError(
            f"{path} has no model_type, and describes timm's {architecture}. Of timm's models "
            f"only {', '.join(configs.TIMM)} are built. Choose another MODEL."
        )
    changes = {"model_args": settings["model_args"]} if "model_args" in settings else {}
    return {"model_type": "resnet", **configs.TIMM[architecture], **changes}


def _new(folder: paths.PathLike) -> Path:
    if Path(folder).exists():
        raise InputError(f"{folder} exists already. Set MODEL to it, or name another folder.")
    return Path(folder).absolute()
