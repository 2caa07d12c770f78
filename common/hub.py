"""Find a Hugging Face model folder, on disk or on the hub, and read its files."""

import atexit
import contextlib
import copy
import functools
import json
import os
import shutil
import tempfile
from http import HTTPStatus
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that some checkpoints use)
import numpy as np
import safetensors

from common import paths, progress
from common.errors import InputError
from common.files import claims, fingerprints, fold_runs, json_files, kaggle_mounts

__all__ = ["fingerprint"]

FORMAT_KEY = "tpu_notebooks_format_version"
FORMAT_VERSION = 1
KIT, KIT_MODELS, KIT_VERSION = "offline_kit.json", "models", 1
CHECKPOINT_PATTERN = "step-" + "[0-9]" * 9 + ".safetensors"
LANGUAGE_MODEL = "language_model"  # The folder in a speech model's that holds one.
ADAPTER = "adapter.{}.safetensors"  # What transformers' `load_adapter` reads for a language.
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.*"
COPY = "my-model"  # The folder that an error's advice writes.
_SMALL_FILES = ("*.json", "*.model", "merges.txt", "vocab.txt", "bpe.codes")
_TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_DEEPEST = 4  # An attached notebook's output holds its OUTPUT_DIR a few folders down.
_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".ot")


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
    if packed := _in_kit(model):
        return packed
    folder = _download(model, _SMALL_FILES, parameter)
    if parameter == "MODEL" and not (folder / "config.json").is_file():
        refuse_peft_adapter(model, folder)
        raise _no_model_on_hub(model)
    if with_weights:
        for name in _WEIGHT_FILES:
            # It or its shards, and not its likes, such as DeBERTa's pytorch_model.generator.bin.
            shards = name.replace(".", "-*."), f"{name}-*"
            folder = _download(model, (name, *shards), parameter)
            if weight_files(folder):
                break
    return folder


def locate_peft_adapter(adapter: str) -> Path:
    """Return the folder of a PEFT adapter, which needs no config. A hub name is downloaded."""
    folder = paths.local(adapter, "MODEL")
    return folder if folder.is_dir() else _download(adapter, (*_SMALL_FILES, PEFT_WEIGHTS), "MODEL")


def refuse_peft_adapter(model: str, folder: Path) -> None:
    """Refuse a model's `folder` if transformers would apply a PEFT adapter that lies in it."""
    settings = json_files.read_object(path) if (path := folder / PEFT_CONFIG).is_file() else {}
    is_local = paths.local(model, "MODEL").exists()
    if "peft_type" not in settings or (is_local and not list(folder.glob(PEFT_WEIGHTS))):
        return
    adapter = str(folder) if is_local else model
    base = settings.get("base_model_name_or_path")
    if (folder / "config.json").is_file() and (weight_files(folder) if is_local else not base):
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


def one_folder_down(folder: Path) -> str:
    """Return the sentence that names a model in a subfolder, if there is one."""
    inner = [path.parent for path in sorted(folder.glob("*/config.json"))]
    return next((f" There is a model in {path}." for path in inner if weight_files(path)), "")


def download_part(name: str, part: str, parameter: str) -> Path:
    """Return the folder called `part` of a model in an attached kit, or on the hub."""
    if (packed := _in_kit(name)) and (packed / part).is_dir():
        return packed / part
    if not (folder := _download(name, (f"{part}/*",), parameter) / part).is_dir():
        raise InputError(f"{name} on the hub has no {part} folder. Check {parameter}.")
    return folder


def adapter_file(model: str, folder: Path, language: str) -> Path | None:
    """Return the file with one language's layers of an MMS model, from `folder` or the hub."""
    is_cached = folder.parent.name == "snapshots" and not paths.local(model, "MODEL").exists()
    for name in (ADAPTER.format(language), f"adapter.{language}.bin"):
        if is_cached and not (folder / name).is_file():
            folder = _download(model, (name,), "MODEL")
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


def members(model: str) -> list[str]:
    """Return the models of a cross-validation's folder, or else `model` alone."""
    if not (folder := _folds_in(model)):
        return [model]
    found = fold_runs.read(folder, "MODEL")
    models = [str(folder / f"{number}/model") for number in found["finished"]]
    if len(models) < found["folds"]:
        raise InputError(
            f"{folder.parent} has finished {len(models)} of its {found['folds']} folds. Run it to "
            "its end" + f", or to use only those, set MODEL to {models}" * bool(models) + "."
        )
    return models


def kit_name(model: str) -> str:
    """Return the folder that a hub name has in an offline kit. The hub ignores letter case."""
    return model.lower().replace("/", "--")


def copy_files(model: str, folder: Path, *, with_weights: bool = True) -> None:
    """Copy a model's files into a new folder. It needs none of the folders beside them."""
    if folds := _folds_in(model):
        for member in members(model):
            copy_files(member, folder / Path(member).relative_to(folds))
        shutil.copyfile(folds / fold_runs.NAME, folder / fold_runs.NAME)
        return
    if saved := checkpoint_file(model):
        folder.mkdir(parents=True)
        shutil.copyfile(saved, folder / saved.name)
        if export := export_beside(saved):
            # Only a checkpoint that leaves out frozen weights is smaller than the export.
            size = sum(path.stat().st_size for path in weight_files(export))
            copy_files(str(export), folder / export.name, with_weights=saved.stat().st_size < size)
        return
    source = locate(model, with_weights=with_weights)
    is_name = not paths.local(model, "MODEL").exists()
    if (source / "alphabet.json").is_file() and source.parent.name == "snapshots" and is_name:
        _download(model, (f"{LANGUAGE_MODEL}/*",), "MODEL")  # Notebook 03 offers it as `LM`.
    folder.mkdir(parents=True)
    read = [*weight_files(source), *source.glob("adapter*")] if with_weights else []
    for path in source.iterdir():
        is_wanted = path in read or path.suffix not in _TENSOR_SUFFIXES
        if path.is_file() and not path.name.startswith(".") and is_wanted:
            shutil.copyfile(path, folder / path.name)
    if (source / LANGUAGE_MODEL).is_dir():
        shutil.copytree(source / LANGUAGE_MODEL, folder / LANGUAGE_MODEL)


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
    files = [folder / "config.json", *(weight_files(folder) if pretrained else [])]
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


def write_config(config: Any, architecture: str, folder: Path) -> None:
    """Write the config of an exported model, whose weights are always float32."""
    exported = copy.deepcopy(config)
    exported.architectures, exported.dtype = [architecture], "float32"
    exported.save_pretrained(folder)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold the weights of the model in `folder`, if there are any."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            named = json_files.read_object(index).get("weight_map")
            parts = sorted(set(map(str, named.values()))) if isinstance(named, dict) else []
            if outside := [part for part in parts if not paths.is_plain_name(part)]:
                raise InputError(
                    f"{index} names {outside[0]!r}, outside its folder. Choose another MODEL."
                )
            if parts and any((folder / part).exists() for part in parts):
                return [folder / part for part in parts]
    return []


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Return every tensor of the checkpoint in `folder`, by its PyTorch name."""
    files = weight_files(folder)
    if not files:
        raise InputError(
            f"{folder} holds neither {' nor '.join(_WEIGHT_FILES)}.{one_folder_down(folder)} "
            "Choose another MODEL, or set PRETRAINED=False to start from random weights."
        )
    return {name: tensor for path in files for name, tensor in read_file(path).items()}


def read_file(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors of one `.safetensors` or `.bin` file."""
    try:
        return _read_bin(path) if path.suffix == ".bin" else _read_safetensors(path)
    except InputError:
        raise
    except Exception as error:  # Each reader has its own family of errors.
        raise InputError(
            f"{path} cannot be read as weights ({str(error).splitlines()[:1]}). Download it "
            "again, or choose another MODEL."
        ) from error


def _in_kit(model: str) -> Path | None:
    for kit in kaggle_mounts.search(KIT):
        json_files.check_version(json_files.read_object(kit)["format_version"], KIT_VERSION, kit)
        if (folder := kit.with_name(KIT_MODELS) / kit_name(model)).is_dir():
            return folder
    return None


def _folds_in(model: str) -> Path | None:
    is_folder = model and model != "tiny" and (folder := paths.local(model, "MODEL")).is_dir()
    return fold_runs.find(folder, "MODEL", "config.json") if is_folder else None


def _marked(value: Any, key: str, name: str) -> Any:
    """Give a token that an older file stores as a plain object the type that transformers needs."""
    if isinstance(value, list) and key != "extra_special_tokens":
        return [_marked(item, "", "") for item in value]
    # It does read the objects that stand alone in the map.
    is_token = isinstance(value, dict) and "content" in value and name != _TOKEN_FILES[1]
    return {**value, "__type": "AddedToken"} if is_token else value


def _within(model: str, folder: Path, parameter: str) -> Path:
    """Return the one model in `folder`: Kaggle puts it under a framework, variation and version."""
    found = [path.parent for path in paths.nearest(folder, "config.json")]
    if parameter == "MODEL" and found != [folder]:
        # An adapter that lies above the model, or has none, is what the folder is for.
        for adapter in reversed(paths.nearest(folder, PEFT_CONFIG)):
            if not found or adapter.parent in found[0].parents:
                refuse_peft_adapter(model, adapter.parent)
    if len(found) > 1:
        raise InputError(
            f"{folder} holds several models, such as {found[0]} and {found[1]}. Set "
            f"{parameter} to one."
        )
    if not found and parameter == "MODEL":  # A vocabulary's folder needs no config.
        raise _no_model(folder)
    return found[0] if found else folder


def _no_model(folder: Path) -> InputError:
    """Return the error for a folder with no model, which names what else a run has left there."""

    def latest(pattern: str) -> Path | None:
        found = [path for depth in range(_DEEPEST) for path in folder.glob("*/" * depth + pattern)]
        own = [path for path in found if claims.PREVIOUS not in path.relative_to(folder).parts]
        return max(own or found, key=lambda path: (len(str(path)), path), default=None)

    choices = ["a folder that holds one"]
    if saved := latest(f"checkpoints/{CHECKPOINT_PATTERN}"):
        choices.append(f"the checkpoint {saved}")
    if discarded := latest(f"{claims.PREVIOUS}/*/model"):
        choices.append(f"{discarded}, the model of a run that was set aside")
    return InputError(
        f"MODEL: {folder} holds no model, since there is no config.json. Set MODEL to "
        f"{', or to '.join(choices)}."
    )


def _no_model_on_hub(model: str) -> InputError:
    """Return the error for a repository with no config at its top, which names those below."""
    snapshot = _download(model, ("*/config.json", f"*/{PEFT_CONFIG}"), "MODEL")
    inner = sorted(
        {path.parent.relative_to(snapshot) for path in snapshot.glob("*/**/*config.json")}
    )
    if not inner:
        return InputError(f"{model} on the hub has no config.json. Choose another MODEL.")
    pattern = f"{inner[0]}/*"
    return InputError(
        f"{model} on the hub has no config.json at its top, but has one in each of these folders: "
        f"{', '.join(map(str, inner[:8]))}. "
        + how_to_copy(
            "from huggingface_hub import snapshot_download",
            f"snapshot_download({model!r}, allow_patterns={pattern!r}, local_dir={COPY!r})",
            folder=f"{COPY}/{inner[0]}",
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


@functools.cache
def _download(name: str, patterns: tuple[str, ...], parameter: str) -> Path:
    import huggingface_hub.constants
    import huggingface_hub.utils

    # Its bars need notebook widgets, and leave debris in a saved notebook.
    huggingface_hub.utils.disable_progress_bars()
    # The client reads this as it is imported, which a host's kernel may have done before us.
    huggingface_hub.constants.HF_HUB_DISABLE_XET |= os.environ.get("HF_HUB_DISABLE_XET") == "1"
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    task = progress.Activity(f"Downloading {name}", unit="MB", count=lambda: _megabytes(cache))
    try:
        inner = None if "/" in patterns[0] else "*/*"  # A star would reach into folders.
        options = {"allow_patterns": list(patterns), "ignore_patterns": inner}
        with progress.showing(task):
            return Path(huggingface_hub.snapshot_download(name, **options))
    except Exception as error:  # The hub's client, its HTTP library and the disk all raise.
        raise InputError(
            f"{parameter}={name!r} is not a folder here, and the hub did not supply it "
            f"({type(error).__name__}). {_download_advice(error)}. Or attach an 08_offline_kit "
            f"that holds it, or set {parameter} to an attached folder."
        ) from error


def _download_advice(error: Any) -> str:
    """Say what to do about the client's `error`, which may wrap the hub's answer."""
    import huggingface_hub.errors

    while error and not isinstance(error, huggingface_hub.errors.HfHubHTTPError):
        error = error.__cause__
    status = error.response.status_code if error else None
    token = "put a Hugging Face token in os.environ['HF_TOKEN'], from a secret"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"The hub is limiting the rate of requests. Wait a few minutes, or {token}"
    if isinstance(error, huggingface_hub.errors.GatedRepoError):
        return f"It is gated. Accept its terms on its page, and {token}"
    if isinstance(error, huggingface_hub.errors.RepositoryNotFoundError):
        return f"Check the spelling. If it is private, {token}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"Access was refused. If it is gated or private, {token}"
    return "Check the spelling and that the internet is on"


def _megabytes(cache: Path) -> int:
    size = 0
    for path in cache.glob("blobs/*"):
        with contextlib.suppress(FileNotFoundError):  # A whole download takes another name.
            size += path.stat().st_size
    return size // 10**6


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path, "numpy") as file:
        json_files.check_version((file.metadata() or {}).get(FORMAT_KEY, 0), FORMAT_VERSION, path)
        return {name: file.get_tensor(name) for name in list(file.keys())}


def _read_bin(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise InputError(
            f"{path} is in PyTorch's own format. Install PyTorch (the `bin` extra) to read it, "
            "or set MODEL to a copy that has model.safetensors."
        ) from None
    # weights_only keeps the file's pickled code from running.
    state = torch.load(path, map_location="cpu", weights_only=True)
    return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
