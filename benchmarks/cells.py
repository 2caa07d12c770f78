"""Run a notebook's code in a new process, without paying for its imports each time.

Processes are forked from a server that has imported the frameworks and started none.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from common.cli import catalogue

_PRELOADED = [
    *("common", "jax", "tensorflow", "matplotlib.figure", "sklearn.metrics", "IPython.display"),
    *("transformers.processing_utils", "transformers.models.auto.tokenization_auto"),
]


class Run:
    """A notebook that has been started, with `folder` as its `OUTPUT_DIR`.

    Args:
        notebook: The name or number of one of ours, or a file.
        before: Is called in the new process, ahead of the first cell.
    """

    def __init__(
        self,
        notebook: str | Path,
        folder: Path,
        values: Mapping[str, Any],
        *,
        environment: Mapping[str, str] | None = None,
        before: Callable[[], None] | None = None,
    ) -> None:
        path = notebook if isinstance(notebook, Path) else catalogue.Notebook(notebook).path
        content = parameterize_notebook(
            load_notebook_node(str(path)), {**values, "OUTPUT_DIR": str(folder)}
        )
        code = [cell.source for cell in content.cells if cell.cell_type == "code"]
        self.folder, self._log = folder, folder.with_name(f"{folder.name}.log")
        os.environ.setdefault("KERAS_BACKEND", "jax")  # TensorFlow imports Keras.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        arguments = code, self._log, {**os.environ, **(environment or {})}, before
        self.process = context.Process(target=_execute, args=arguments)
        self.process.start()

    def finish(self, seconds: float = 900) -> str:
        """Wait for it to end well, and return what it printed."""
        self.process.join(seconds)
        self.process.kill()
        if self.process.exitcode != 0:
            raise RuntimeError(
                f"Exit code {self.process.exitcode}:\n{self._log.read_text()[-4000:]}"
            )
        return self._log.read_text()


def _execute(
    code: list[str], log: Path, environment: dict[str, str], before: Callable[[], None] | None
) -> None:
    os.environ.update(environment, MPLBACKEND="Agg")
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    import matplotlib

    matplotlib.use("Agg")
    if before:
        before()
    namespace: dict[str, Any] = {"In": code}  # As in IPython, for `parameters.check`.
    for number, source in enumerate(code):
        exec(compile(source, f"cell {number}", "exec"), namespace)
    # A forked process skips the exit handler in which JAX's processes wait for each other.
    sys.modules["jax"].distributed.shutdown()
