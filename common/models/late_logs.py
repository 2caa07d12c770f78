"""Let `fit` start a step before the last one's loss has reached the host.

Keras turns each step's logs into floats for its callbacks, and so waits for the devices. Here
only a callback that listens to every step, and is not marked with `accepts`, makes it wait.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

Method = TypeVar("Method", bound=Callable[..., None])
_marked: set[Callable[..., None]] = set()


def accepts(method: Method) -> Method:
    """Mark an `on_train_batch_end` that takes logs which the devices may still be computing."""
    _marked.add(method)
    return method


class Callbacks(keras.callbacks.CallbackList):
    """Keras's list of callbacks, but for that wait."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Give each callback that listens the logs in the form that it takes."""
        base, floats = keras.callbacks.Callback, None
        for callback in self.callbacks:
            own, alias = map(_function, (callback.on_train_batch_end, callback.on_batch_end))
            if own in _marked:
                callback.on_train_batch_end(batch, logs)
            elif (own, alias) != (base.on_train_batch_end, base.on_batch_end):
                floats = floats or {name: float(value) for name, value in logs.items()}
                callback.on_train_batch_end(batch, logs=floats)


def _function(method: Any) -> Any:
    return getattr(method, "__func__", None)
