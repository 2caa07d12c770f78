"""The `tpu-notebooks` command: list, copy and run the notebooks, or pack one for Kaggle."""

import argparse
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from common import outputs
from common.cli import catalogue, kaggle_bundle
from common.errors import InputError
from common.notebook import credentials
from common.runtime import hardware


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(credentials.redact(message))


class _RedactedStream:
    """Passes on what a notebook prints, without credentials."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.flush = stream, stream.flush

    def write(self, text: str) -> None:
        self._stream.write(credentials.redact(text))


class _RedactedFile:
    """papermill's handler for the executed notebook, which it saves again after every cell."""

    def write(self, content: str, path: str) -> None:
        with outputs.replacing(Path(path)) as partial:
            partial.write_text(credentials.redact_json(content), "utf-8")

    def pretty_path(self, path: str) -> str:
        return path


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        options.action(options)
    except InputError as error:
        print(f"tpu-notebooks: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("tpu-notebooks", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, *parents: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=action.__doc__, description=action.__doc__, parents=parents
        )
        added.set_defaults(action=action)
        return added

    named = "a notebook's name or number"
    or_copy = f"{named}, or the path of an edited copy"
    command("list", _list).add_argument("name", nargs="?", help=or_copy)
    copy = command("copy", _copy)
    copy.add_argument("name", nargs="?", default="all", help=f"{named}, or all (the default)")
    copy.add_argument("folder", nargs="?", default=".", type=Path, help="by default, this one")

    values = argparse.ArgumentParser(add_help=False)
    values.add_argument("name", help=or_copy)
    repeated: dict[str, Any] = {"action": "append", "default": []}
    values.add_argument("-p", nargs=2, metavar=("KEY", "VALUE"), help="overrules -f", **repeated)
    values.add_argument("-f", metavar="FILE", help="YAML, or a shipped file's name", **repeated)
    command("run", _run, values)

    kaggle = command("kaggle", _kaggle, values)
    kaggle.add_argument("--user", help="by default, KAGGLE_USERNAME or the one in kaggle.json")
    kaggle.add_argument("--output", type=Path, help="a new folder; by default, kaggle/NAME")
    kaggle.add_argument("--slug", help="the Kaggle notebook's own name")
    for kind, (_, form) in kaggle_bundle.SOURCES.items():
        kaggle.add_argument(f"--{kind}", metavar=form, help=f"attach this {kind}", **repeated)
    kaggle.add_argument(
        "--accelerator", choices=["tpu", "gpu", "cpu"], help="by default, tpu where it is of use"
    )
    kaggle.add_argument("--internet", action="store_true", help="turn it on; gs:// needs it")
    kaggle.add_argument("--python", help="carry wheels for this version too, besides 3.12 and 3.13")
    return parser


def _list(options: argparse.Namespace) -> None:
    """List the notebooks, or one notebook's parameters."""
    if options.name:
        print(catalogue.Notebook(options.name).describe())
        return
    for name in catalogue.notebooks():
        print(f"{name:<24}{catalogue.Notebook(name).title}")
    print("\nSettings for full runs, to give as -f:", ", ".join(catalogue.parameter_files()))


def _copy(options: argparse.Namespace) -> None:
    """Copy notebooks, to open and edit."""
    names = catalogue.notebooks() if options.name == "all" else [options.name]
    sources = [catalogue.Notebook(name).path for name in names]
    if taken := [path for source in sources if (path := options.folder / source.name).exists()]:
        raise InputError(f"{taken[0]} exists. Move it away, or copy to another folder.")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        for source in sources:
            print(shutil.copyfile(source, options.folder / source.name))
    except OSError as error:
        raise InputError(f"Cannot copy to {options.folder} ({error.strerror}).") from None


def _run(options: argparse.Namespace) -> None:
    """Run a notebook. It is kept, with its pictures, as executed.ipynb in OUTPUT_DIR."""
    import papermill.iorw

    notebook = catalogue.Notebook(options.name)
    values = _values(notebook, options)
    if (output_dir := (notebook.defaults | values).get("OUTPUT_DIR")) is None:
        raise InputError(
            f"{notebook.path} must set OUTPUT_DIR to plain text, or be given it by -p."
        )
    folder = outputs.prepare(output_dir, [])
    print(f"Running {notebook.path}")
    names = (f"executed-{number}.ipynb" for number in itertools.count(2))
    places = (folder / name for name in itertools.chain(["executed.ipynb"], names))
    executed = next(place for place in places if not place.exists())
    logging.getLogger("papermill").setLevel(logging.ERROR)
    os.environ.update(hardware.kernel_variables())
    papermill.iorw.papermill_io.register(str(executed), _RedactedFile())
    streams = {
        "stdout_file": _RedactedStream(sys.stdout),
        "stderr_file": _RedactedStream(sys.stderr),
    }
    try:
        papermill.execute_notebook(notebook.path, executed, values, progress_bar=False, **streams)
    except papermill.PapermillExecutionError as error:
        cause = error.evalue if error.ename == "InputError" else f"{error.ename}: {error.evalue}"
        raise InputError(f"{cause}\nThe run so far is in {executed}.") from None
    print(f"The results are in {folder}, and the notebook as it ran is {executed.name}.")


def _kaggle(options: argparse.Namespace) -> None:
    """Write folders for Kaggle's own command to upload. Nothing is uploaded."""
    notebook = catalogue.Notebook(options.name)
    kaggle_bundle.write(
        notebook,
        _values(notebook, options),
        options.output or Path("kaggle", notebook.name),
        user=options.user,
        slug=options.slug,
        sources={kind: getattr(options, kind) for kind in kaggle_bundle.SOURCES},
        accelerator=options.accelerator,
        internet=options.internet,
        python=options.python,
    )


def _values(notebook: catalogue.Notebook, options: argparse.Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for given in [*map(catalogue.read_values, options.f), dict(options.p)]:
        if "BATCH_SIZE" in given:  # A full run's limit is not for a size that the user gives.
            values.pop("MAX_DEVICE_ROWS", None)
        if "STEPS" in given:  # Or a full run's EPOCHS would take its place.
            values.pop("EPOCHS", None)
        values |= given
    return notebook.checked(values)
