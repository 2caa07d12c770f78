"""The mechanisms behind the notebooks.

Importing this package loads no framework. Call `common.runtime.setup` before importing
the modules that use Keras, because Keras fixes its backend on import.

The names in a module's `__all__` are public, and CHANGELOG.md lists any change to them. Such
modules lie at the top of this package and of `speech`, `text` and `motion`. What is inside a folder
is internal.
"""

import os
import warnings

# TensorFlow and transformers greet every import with advice that does not apply here.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Unused under XLA, and loud when on.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
# Older transformers imports torch_xla if it is there, which competes with JAX for the TPU.
os.environ.setdefault("USE_TORCH_XLA", "0")
# Downloads through Xet can hang for ever on Google Cloud, where both hosts run.
os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
# The hub's client asks for notebook widgets, which none of our progress bars need.
warnings.filterwarnings("ignore", message="IProgress not found")
