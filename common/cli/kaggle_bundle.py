"""Write the folders that `kaggle datasets create` and `kaggle kernels push` take.

The rules for names and metadata are those that the Kaggle CLI checks, as of version 2.2.5.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat

from common import hub, model_folders, outputs, paths
from common.cli import catalogue, wheels
from common.errors import InputError
from common.files import json_files, kaggle_mounts
from common.notebook import credentials

# Each kind of input, with its key in the metadata and the form of its name.
SOURCES = {
    "dataset": ("dataset_sources", "OWNER/SLUG"),
    "competition": ("competition_sources", "SLUG"),
    "model": ("model_sources", "OWNER/MODEL/FRAMEWORK/VARIATION/NUMBER"),
    "notebook": ("kernel_sources", "OWNER/SLUG"),
}
_MACHINES = {"tpu": "TpuV5E8", "gpu": "NvidiaTeslaT4", "cpu": ""}
_WHEELS, _DATASET_METADATA = "tpu-notebooks-wheels", "dataset-metadata.json"
_DATA = (
    *("TRAIN_TABLE", "VALID_TABLE", "AUDIO_DIR", "TABLE", "LM", "LM_TEXT"),
    *("TRAIN_DATA", "VALID_DATA", "TEST_DATA", "SCENES", "MAP_DIR", "MASK", "RESUME_FROM"),
    *("SAMPLE_SUBMISSION", "NOISE_DATA"),
)
_SOMETIMES_DATA = ("EXCLUDE", "RECORD_VOCABULARY")
_NAME = r"[\w.-]+"
_MOST_AT_TOP = 50  # Kaggle refuses a dataset with more files than this outside its folders.


def write(
    notebook: catalogue.Notebook,
    values: Mapping[str, Any],
    folder: Path,
    *,
    user: str | None = None,
    slug: str | None = None,
    sources: Mapping[str, Sequence[str]] | None = None,
    accelerator: str | None = None,
    internet: bool = False,
    python: str | None = None,
) -> None:
    """Write `kernel/`, `dataset/` with the wheels and, if it must travel too, `model/`."""
    if folder.exists():
        raise InputError(f"{folder} exists. Delete it, or set --output to a new folder.")
    user, values = _user(user), _without_credentials(notebook, values)
    settings = notebook.defaults | values
    is_kit = "offline.write_kit(" in notebook.code  # It downloads its own models.
    internet |= is_kit
    slug = _slug(slug or f"tpu-notebooks-{notebook.name}")
    attached: dict[str, list[str]] = {kind: [] for kind in SOURCES}
    for kind, names in (sources or {}).items():
        for name in names:
            _attach(attached, kind, name)
    own_data: dict[Path, str] = {}
    if settings.get("MODEL", "") is None:
        raise InputError(f"{notebook.path} computes its MODEL. Give it as -p MODEL, to be packed.")
    models = [] if is_kit else paths.as_list(settings.get("MODEL", "tiny"))
    for name, value in settings.items():
        if name == "LM" and value in models:  # It goes wherever that model does.
            continue
        for source in paths.as_list(value or []) if name in _DATA + _SOMETIMES_DATA else ():
            _check_data(name, source, attached, internet)
            top = Path(*Path(source).parts[:1])
            if f"{user}/{top}" in attached["dataset"] and top.is_dir():
                own_data[top] = f"{user}/{top}"
    has_use = "ACCELERATOR" in notebook.defaults and not settings.get("PREFLIGHT")
    asked = str(settings.get("ACCELERATOR")).lower()
    accelerator = accelerator or (asked if asked in _MACHINES else "tpu" if has_use else "cpu")
    if has_use:
        values.setdefault("ACCELERATOR", accelerator)  # So that it cannot fall back to the CPU.

    folder.parent.mkdir(parents=True, exist_ok=True)
    with outputs.replacing(folder) as partial:
        for number, model in enumerate(models):
            if _must_travel(model, attached, internet):
                if not Path(model).expanduser().exists():  # Before its weights are downloaded.
                    catalogue.check_model(model, pretrained=settings.get("PRETRAINED", True))
                name = f"model-{number + 1}" if number else "model"
                model_slug = _slug(f"{name}-{'-'.join(Path(model).absolute().parts[-2:])}"[:50])
                if adapter := (settings.get("ADAPTER") or "").strip().lower():
                    hub.adapter_file(model, hub.locate(model), adapter)
                model_folders.copy_files(
                    model, partial / name, with_weights=settings.get("PRETRAINED", True)
                )
                models[number] = _describe_dataset(partial / name, user, model_slug, attached)
                values["MODEL"] = models if models[1:] else models[0]
                if settings.get("LM") == model:
                    values["LM"] = models[number]
        wheels.gather(partial / "dataset" / wheels.FOLDER, [python] if python else [])
        _describe_dataset(partial / "dataset", user, _WHEELS, attached)

        (kernel := partial / "kernel").mkdir()
        nbformat.write(_shareable(notebook, values), kernel / notebook.path.name)
        metadata = {
            "id": f"{user}/{slug}",
            "title": slug.replace("-", " "),  # Kaggle derives the slug from the title.
            "code_file": notebook.path.name,
            "language": "python",
            "kernel_type": "notebook",
            "is_private": True,
            "enable_gpu": accelerator == "gpu",
            "enable_tpu": accelerator == "tpu",
            "enable_internet": internet,
            "machine_shape": _MACHINES[accelerator],
            **{key: attached[kind] for kind, (key, _) in SOURCES.items()},
        }
        outputs.write_json(kernel / "kernel-metadata.json", metadata)

    inputs = ", ".join(f"{kind} {name}" for kind, names in attached.items() for name in names)
    print(
        f"Wrote {folder}, for a {accelerator.upper()} with these attached: {inputs}.\nTo upload it:"
    )
    for data, dataset_id in own_data.items():
        if not (data / _DATASET_METADATA).exists():
            outputs.write_json(data / _DATASET_METADATA, _dataset_metadata(dataset_id))
        # Without that option Kaggle's command skips folders, and the shards are in folders.
        print(f"  kaggle datasets create -p {shlex.quote(str(data))} --dir-mode zip")
    for part in [folder / "dataset", *sorted(folder.glob("model*"))]:
        option = " --dir-mode zip" * any(path.is_dir() for path in part.iterdir())
        print(f"  kaggle datasets create -p {shlex.quote(str(part))}{option}")
    print(f"  kaggle kernels push -p {shlex.quote(str(folder / 'kernel'))}")
    print("Push once the datasets are ready. To replace one, put `version -m new` for `create`.")


def _without_credentials(notebook: catalogue.Notebook, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values to write into the notebook. Whoever can open it can read them."""
    safe, settings = dict(values), {**notebook.defaults, **values}
    for name, redacted in credentials.redact_all(settings).items():
        if redacted == settings[name]:
            continue
        if name != "INSTALL_FROM":
            raise InputError(
                f"{name}={redacted!r} holds a credential, which would be uploaded. Take it out. "
                "Attach private files as a dataset, or on Kaggle, store the credential under "
                "Add-ons > Secrets and read it in a cell of your own."
            )
        print("INSTALL_FROM holds a credential, and is left empty: the bundle has the project.")
        safe[name] = ""
    return safe


def _shareable(notebook: catalogue.Notebook, values: Mapping[str, Any]) -> Any:
    """Return the notebook to upload, unless a credential was typed into one of its cells."""
    content = notebook.with_values(values)
    for number, cell in enumerate(content.cells, 1):
        if credentials.redact(cell.source) != cell.source:
            raise InputError(
                f"Cell {number} of {notebook.path} holds a credential, which would be uploaded. "
                "Take it out, and on Kaggle, read it from Add-ons > Secrets."
            )
    return content


def _user(given: str | None) -> str:
    stored = Path(os.environ.get("KAGGLE_CONFIG_DIR", "~/.kaggle")).expanduser() / "kaggle.json"
    user = given or os.environ.get("KAGGLE_USERNAME")
    if not user and stored.is_file():
        user = json_files.read_object(stored, "--user").get("username")
    if not re.fullmatch(_NAME, user or ""):
        raise InputError("The metadata needs your Kaggle user name. Give it as --user.")
    return str(user)


def _slug(name: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if not 6 <= len(slug) <= 50:
        raise InputError(f"Kaggle wants 6 to 50 characters, not {slug!r}. Set --slug.")
    return slug


def _attach(attached: dict[str, list[str]], kind: str, name: str) -> None:
    form = SOURCES[kind][1]
    pattern = "/".join(r"\d+" if part == "NUMBER" else _NAME for part in form.split("/"))
    if not re.fullmatch(pattern + (r"(/\d+)?" if form == "OWNER/SLUG" else ""), name):
        raise InputError(f"--{kind} {name} must have the form {form}.")
    if name not in attached[kind]:
        attached[kind].append(name)


def _is_attached(source: str, attached: dict[str, list[str]]) -> bool:
    """Return whether `source` lies in an input, attaching the input if its path says what it is."""
    parts = kaggle_mounts.name_parts(source)
    for names in attached.values():
        if any(
            parts[:1] == name.split("/")[:2][-1:] or parts[:2] == name.split("/")[:2]
            for name in names
        ):
            return True
    if kind := re.match(rf"(?:{kaggle_mounts.INPUT}/|kaggle://)({'|'.join(SOURCES)})s/", source):
        _attach(attached, kind[1], "/".join(parts[: SOURCES[kind[1]][1].count("/") + 1]))
    return bool(kind)


def _check_data(name: str, source: str, attached: dict[str, list[str]], internet: bool) -> None:
    if source.startswith("gs://"):
        if not internet:
            raise InputError(f"{name}={source!r} needs the internet. Add --internet.")
    elif not _is_attached(source, attached):
        is_local = Path(source).expanduser().exists()
        if is_local or not (name in _SOMETIMES_DATA or internet):
            raise InputError(
                f"{name}={source!r} {'is on this machine and ' * is_local}is in nothing that is "
                "attached. Set it to SLUG/PATH, and name its input with --dataset, --competition "
                "or --notebook."
            )


def _must_travel(model: str, attached: dict[str, list[str]], internet: bool) -> bool:
    if model == "tiny":
        return False
    if Path(model).expanduser().exists():
        return True
    if model.startswith("gs://"):
        _check_data("MODEL", model, attached, internet)
    elif re.fullmatch(rf"({_NAME}/){{4}}\d+", model):
        _attach(attached, "model", model)
    return not (_is_attached(model, attached) or internet)


def _describe_dataset(folder: Path, user: str, slug: str, attached: dict[str, list[str]]) -> str:
    if len(list(folder.iterdir())) >= _MOST_AT_TOP:  # A model is found further down too.
        crowded = folder.rename(folder.with_name("files"))
        folder.mkdir()
        crowded.rename(folder / crowded.name)
    outputs.write_json(folder / _DATASET_METADATA, _dataset_metadata(f"{user}/{slug}"))
    _attach(attached, "dataset", f"{user}/{slug}")
    return f"{user}/{slug}"


def _dataset_metadata(dataset_id: str) -> dict[str, Any]:
    # Each file has a licence of its own. Kaggle makes a new dataset private.
    return {
        "id": dataset_id,
        "title": dataset_id.partition("/")[2],
        "licenses": [{"name": "other"}],
    }
