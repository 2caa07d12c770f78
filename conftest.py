"""Start the runtime before any test or doctest imports Keras, and decide what may skip."""

import gc
import math
import os
import shutil
import tempfile
from collections.abc import Generator
from typing import Any

import hypothesis
import matplotlib
import pytest

from common import progress, runtime
from common.runtime import tpu_compiler

NO_COMPILER = "The TPU compiler (libtpu) is not installed."


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", default="jax", choices=["jax", "tensorflow"])


def pytest_configure(config: pytest.Config) -> None:
    matplotlib.use("Agg")
    progress._LINE_AFTER_SECONDS = math.inf  # What a test prints must not depend on its pace.
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("seeded")

    # One cache for the session, so that its notebooks share what they compile.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache = tempfile.mkdtemp()
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        config.add_cleanup(lambda: shutil.rmtree(cache))

    # Small models spend their time in compiling, which this makes twice as fast.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.

    backend = config.getoption("--backend")
    runtime.setup(backend=backend, accelerator="cpu", cpu_devices=8 if backend == "jax" else 1)
    import keras

    from common.training import pace

    pace._FORECAST_SECONDS = math.inf

    # Tests use one device, unless they ask for the others with `support.devices`.
    keras.distribution.set_distribution(None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("tpu_compiler") and not tpu_compiler.is_installed():
        pytest.skip(NO_COMPILER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    return _unless_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    return _unless_skipped((yield))


def _unless_skipped(report: Any) -> Any:
    """Fail a test or a module that skips in CI for any reason but the compiler."""
    is_forbidden = report.skipped and os.environ.get("TPU_NOTEBOOKS_FORBID_SKIPS")
    if is_forbidden and NO_COMPILER not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"This may not skip in CI: {report.longrepr}"
    return report
