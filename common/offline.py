"""Save what a run with the internet off needs: this package, the wheels it lacks, and models."""

import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from common import hub, install, model_folders, outputs, paths, progress
from common.cli import catalogue, wheels
from common.errors import InputError
from common.hub import downloads
from common.speech.ngram import kenlm_package, ngrams

__all__ = ["OUTPUTS", "contents", "write_kit"]

OUTPUTS = (wheels.FOLDER, downloads.KIT_MODELS, downloads.KIT)


def write_kit(models: Sequence[str], folder: Path, adapters: Sequence[str] = ()) -> None:
    """Write a kit for Kaggle's TPU image, its CPU and GPU image, and this session's Python.

    Args:
        models: Hub names. A notebook that has the kit attached finds them by the same names.
        adapters: The languages to take of any MMS model, each of which is a file of its own.
    """
    names = [name for name in dict.fromkeys(models) if name != "tiny"]
    if local := [name for name in names if paths.local(name, "MODEL").exists()]:
        raise InputError(
            f"MODEL={local[0]!r} is a folder, and the kit takes hub names. Take it out of MODEL, "
            "and attach that folder to the offline run itself."
        )
    for name in names:  # First, since a mistyped name is the likeliest mistake.
        catalogue.check_model(name)
    for name in names:
        hub.locate(name)
    for code in adapters:
        if not [n for n in names if hub.adapter_file(n, hub.locate(n), code.strip().lower())]:
            raise InputError(f"No MODEL has the ADAPTER {code!r}. Set it to a code such as 'ben'.")
    install.tools()
    with outputs.replacing(folder / wheels.FOLDER) as partial:
        pythons = wheels.gather(partial, ["{}.{}".format(*sys.version_info)])
    with outputs.replacing(folder / downloads.KIT_MODELS) as partial:
        partial.mkdir()
        for name in progress.track(names, "Copying", "models"):
            model_folders.copy_files(name, partial / downloads.kit_name(name))
    language_models = sorted((folder / downloads.KIT_MODELS).glob(f"*/{hub.LANGUAGE_MODEL}/*.bin*"))
    if binaries := list(filter(ngrams.is_binary, language_models)):
        try:
            kenlm_package.build_wheel(folder / wheels.FOLDER, binaries[0])
        except InputError as error:  # Only a run that sets `LM` to it needs the wheel.
            print(f"The kit has no kenlm, so its language model will not serve as LM.\n{error}")
    stamp = {"format_version": downloads.KIT_VERSION, "python": pythons, "models": names}
    outputs.write_json(folder / downloads.KIT, stamp)


def contents(folder: Path) -> pd.DataFrame:
    """Return the files and megabytes of each part of a kit."""
    parts = [folder / wheels.FOLDER, *sorted((folder / downloads.KIT_MODELS).iterdir())]
    sizes = [[each.stat().st_size for each in part.rglob("*") if each.is_file()] for part in parts]
    return pd.DataFrame(
        {"files": map(len, sizes), "megabytes": [round(sum(own) / 1e6) for own in sizes]},
        [part.relative_to(folder).as_posix() for part in parts],
    )
