"""The mechanisms behind the notebooks.

Importing this package loads no framework. Call `common.runtime.setup` before importing
the modules that use Keras, because Keras fixes its backend on import.
"""

import os

# TensorFlow and transformers greet every import with advice that does not apply here.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
