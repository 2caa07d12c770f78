"""Start the runtime before any test or doctest imports Keras."""

import os
import shutil
import tempfile

import hypothesis
import matplotlib
import pytest

from common import runtime


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", default="jax", choices=["jax", "tensorflow"])


def pytest_configure(config: pytest.Config) -> None:
    matplotlib.use("Agg")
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
        config.add_cleanup(lambda: shutil.rmtree(cache))

    # Small models spend their time in compiling, which this makes twice as fast.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

    backend = config.getoption("--backend")
    runtime.setup(backend=backend, accelerator="cpu", cpu_devices=8 if backend == "jax" else 1)
    import keras

    # Tests use one device, unless they ask for the others with `support.devices`.
    keras.distribution.set_distribution(None)
