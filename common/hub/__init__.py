"""Find a Hugging Face model folder, on disk or on the hub."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from common import paths
from common.errors import InputError
from common.files import fingerprints, json_files
from common.hub import advice, downloads, tensor_files

__all__ = ["fingerprint"]

CHECKPOINT_PATTERN = "step-" + "[0-9]" * 9 + ".safetensors"
LANGUAGE_MODEL = "language_model"  # The folder in a speech model's that holds one.
ADAPTER = "adapter.{}.safetensors"  # What transformers' `load_adapter` reads for a language.
_SMALL_FILES = ("*.json", "*.model", "merges.txt", "vocab.txt", "bpe.codes")
_TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_DEEPEST = 4  # An attached notebook's output holds its OUTPUT_DIR a few folders down.


def locate(model: str, *, with_weights: bool = True, parameter: str = "MODEL") -> Path:
    """Return the folder of `model`, downloading only what is needed if it is a hub name.

    An attached offline kit comes before the hub. For a checkpoint it is the run's `model/`, or
    else a stand-in whose config says nothing: `warm_start` finds the rest.
    """
    if saved := checkpoint_file(model):
        return export_beside(saved) or _stand_in(saved)
    folder = paths.local(model, parameter)
    if model and folder.is_dir():
        return _within(model, folder, parameter)
    if not model or folder.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise InputError(
            f"{parameter}={model!r} is not a folder. Set it to the folder that holds "
            "config.json, to a run's checkpoints/step-….safetensors, to an attached Kaggle model, "
            "or to a hub name of the form owner/model."
        )
    if packed := downloads.in_kit(model):
        return packed
    folder = downloads.download(model, _SMALL_FILES, parameter)
    if parameter == "MODEL" and not (folder / "config.json").is_file():
        advice.refuse_peft_adapter(model, folder)
        raise _no_model_on_hub(model)
    if with_weights:
        for name in tensor_files.NAMES:
            # It or its shards, and not its likes, such as DeBERTa's pytorch_model.generator.bin.
            shards = name.replace(".", "-*."), f"{name}-*"
            folder = downloads.download(model, (name, *shards), parameter)
            if tensor_files.find(folder):
                break
    return folder


def locate_peft_adapter(adapter: str) -> Path:
    """Return the folder of a PEFT adapter, which needs no config. A hub name is downloaded."""
    folder = paths.local(adapter, "MODEL")
    return (
        folder
        if folder.is_dir()
        else downloads.download(adapter, (*_SMALL_FILES, advice.PEFT_WEIGHTS), "MODEL")
    )


def adapter_file(model: str, folder: Path, language: str) -> Path | None:
    """Return the file with one language's layers of an MMS model, from `folder` or the hub."""
    is_cached = folder.parent.name == "snapshots" and not paths.local(model, "MODEL").exists()
    for name in (ADAPTER.format(language), f"adapter.{language}.bin"):
        if is_cached and not (folder / name).is_file():
            folder = downloads.download(model, (name,), "MODEL")
        if (folder / name).is_file():
            return folder / name
    return None


def checkpoint_file(model: str) -> Path | None:
    """Return the checkpoint that `model` is, or the latest if it is a run's `checkpoints/`."""
    if model in ("", "tiny"):
        return None
    path = paths.local(model, "MODEL")
    if path.is_file() and path.match(CHECKPOINT_PATTERN):
        return path
    return max(path.glob(CHECKPOINT_PATTERN), default=None)


def export_beside(checkpoint: Path) -> Path | None:
    """Return the `model/` beside a checkpoint, or beside the `checkpoints/` that it lies in."""
    folder = checkpoint.absolute().parent
    export = (folder.parent if folder.name == "checkpoints" else folder) / "model"
    return export if (export / "config.json").is_file() else None


def copy_small_files(source: Path, folder: Path) -> None:
    """Copy a model's configs and tokenizer into a folder that exists."""
    for path in (path for pattern in _SMALL_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)


def fingerprint(model: str, *, pretrained: bool = True) -> fingerprints.Fingerprint:
    """Return what identifies a `MODEL`: its config and the weights that a run starts from."""
    if model == "tiny":
        return fingerprints.of_values(model, [model])
    if saved := checkpoint_file(model):
        return fingerprints.of_files(model, [saved])
    folder = locate(model, with_weights=pretrained)
    files = [folder / "config.json", *(tensor_files.find(folder) if pretrained else [])]
    return fingerprints.of_files(model if pretrained else f"{model} with random weights", files)


def read_tokenizer(folder: Path, kind: Any, **options: Any) -> Any:
    """Return the transformers tokenizer of class `kind` in `folder`, with remote code off."""
    stored = {n: json_files.read_object(folder / n) for n in _TOKEN_FILES if (folder / n).is_file()}
    marked = {
        name: {key: _marked(value, key, name) for key, value in settings.items()}
        for name, settings in stored.items()
    }
    if marked != stored:  # The folder may be read-only, so transformers is shown a mended copy.
        copy_small_files(folder, copy_of := _temporary_folder())
        for name, settings in marked.items():
            (copy_of / name).write_text(json.dumps(settings))
        folder = copy_of
    return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **options)


def _marked(value: Any, key: str, name: str) -> Any:
    """Give a token that an older file stores as a plain object the type that transformers needs."""
    if isinstance(value, list) and key != "extra_special_tokens":
        return [_marked(item, "", "") for item in value]
    # It does read the objects that stand alone in the map.
    is_token = isinstance(value, dict) and "content" in value and name != _TOKEN_FILES[1]
    return {**value, "__type": "AddedToken"} if is_token else value


def _within(model: str, folder: Path, parameter: str) -> Path:
    """Return the one model in `folder`: Kaggle puts it under a framework, variation and version."""
    models = [path.parent for path in paths.nearest(folder, "config.json")]
    if parameter == "MODEL" and models != [folder]:
        # An adapter that lies above the model, or has none, is what the folder is for.
        for adapter in reversed(paths.nearest(folder, advice.PEFT_CONFIG)):
            if not models or adapter.parent in models[0].parents:
                advice.refuse_peft_adapter(model, adapter.parent)
    if len(models) > 1:
        raise InputError(
            f"{folder} holds several models, such as {models[0]} and {models[1]}. Set "
            f"{parameter} to one."
        )
    if not models and parameter == "MODEL":  # A vocabulary's folder needs no config.
        raise _no_model(folder)
    return models[0] if models else folder


def _no_model(folder: Path) -> InputError:
    """Return the error for a folder with no model, which names what else a run has left there."""

    def latest(pattern: str) -> Path | None:
        matches = [
            path for depth in range(_DEEPEST) for path in folder.glob("*/" * depth + pattern)
        ]
        kept = [path for path in matches if paths.PREVIOUS not in path.relative_to(folder).parts]
        return max(kept or matches, key=lambda path: (len(str(path)), path), default=None)

    choices = ["a folder that holds one"]
    if saved := latest(f"checkpoints/{CHECKPOINT_PATTERN}"):
        choices.append(f"the checkpoint {saved}")
    if discarded := latest(f"{paths.PREVIOUS}/*/model"):
        choices.append(f"{discarded}, the model of a run that was set aside")
    return InputError(
        f"MODEL: {folder} holds no model, since there is no config.json. Set MODEL to "
        f"{', or to '.join(choices)}."
    )


def _no_model_on_hub(model: str) -> InputError:
    """Return the error for a repository with no config at its top, which names those below."""
    snapshot = downloads.download(model, ("*/config.json", f"*/{advice.PEFT_CONFIG}"), "MODEL")
    inner = sorted(
        {path.parent.relative_to(snapshot) for path in snapshot.glob("*/**/*config.json")}
    )
    if not inner:
        return InputError(f"{model} on the hub has no config.json. Choose another MODEL.")
    pattern = f"{inner[0]}/*"
    options = f"allow_patterns={pattern!r}, local_dir={advice.COPY!r}"
    return InputError(
        f"{model} on the hub has no config.json at its top, but has one in each of these folders: "
        f"{', '.join(map(str, inner[:8]))}. "
        + advice.how_to_copy(
            "from huggingface_hub import snapshot_download",
            f"snapshot_download({model!r}, {options})",
            folder=f"{advice.COPY}/{inner[0]}",
        )
    )


@functools.cache
def _stand_in(checkpoint: Path) -> Path:
    folder = _temporary_folder()
    (folder / "config.json").write_text(json.dumps({"_name_or_path": str(checkpoint)}))
    return folder


def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
