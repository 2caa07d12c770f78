"""The `tpu-notebooks` command, its catalogue of notebooks, and its bundles for Kaggle."""

from common.cli.commands import main

__all__ = ["main"]
