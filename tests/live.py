"""Drive a notebook's cells in a live kernel, as a user in a browser does."""

import ast
import os
from typing import NamedTuple

from jupyter_client.manager import start_new_kernel

from common.cli import catalogue


class Shown(NamedTuple):
    text: str
    error: str
    html: list[str]


class Kernel:
    def __init__(self, folder, **environment):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._manager, self._client = start_new_kernel(cwd=folder, env=os.environ | environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def open(self, name, **values):
        """Take up a notebook, with `values` typed into its parameter cell."""
        self._notebook, self._values = catalogue.Notebook(name), {}
        self.type(**values)

    def type(self, **values):
        self._values |= values
        cells = self._notebook.with_values(self._values).cells
        self.cells = [cell.source for cell in cells if cell.cell_type == "code"]

    def edit(self, **values):
        """Type into the parameter cell, and run that cell alone."""
        self.type(**values)
        assert not self.execute(self.cells[0]).error

    def cell(self, text):
        (found,) = (cell for cell in self.cells if text in cell)
        return found

    def run(self, start=None, end=None, *, press_stop_at=(), may_fail=False):
        """Run from the cell that holds one text to the cell that holds another."""
        first = self.cells.index(self.cell(start)) if start else 0
        last = self.cells.index(self.cell(end)) if end else len(self.cells)
        text, html, presses = "", [], list(press_stop_at)
        for cell in self.cells[first : last + 1]:
            shown = self.execute(cell, presses)
            text, html = text + shown.text, html + shown.html
            if shown.error:
                break
        assert may_fail or not shown.error, f"{text}\n{cell}\n{shown.error}"
        return Shown(text, shown.error, html)

    def execute(self, code, presses=(), *, cell_id=None, **options):
        """Run `code`, and press stop as it prints each of `presses`."""
        self._client.session.metadata = {"cellId": cell_id} if cell_id else {}
        text, html, errors = [], [], []

        def receive(message):
            content = message["content"]
            text.append(content.get("text") or content.get("data", {}).get("text/plain", ""))
            html.extend(filter(None, [content.get("data", {}).get("text/html")]))
            if "ename" in content:
                errors.append(f"{content['ename']}: {content['evalue']}")
                text.extend(content["traceback"])
            if presses and presses[0] in "".join(text):
                presses.pop(0)
                self._manager.interrupt_kernel()

        options = {"allow_stdin": True, "stop_on_error": False, "timeout": 600} | options
        self._client.execute_interactive(code, output_hook=receive, **options)
        return Shown("".join(text), "".join(errors), html)

    def value(self, expression):
        shown = self.execute(f"print(repr(({expression})))")
        assert not shown.error, shown.text
        return ast.literal_eval(shown.text.splitlines()[-1])
