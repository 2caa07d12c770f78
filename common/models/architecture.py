"""What a model's class tells the loader about the Hugging Face checkpoints of its architecture."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import keras

from common import weights
from common.errors import InputError
from common.models import steps

Supported = Mapping[str, Sequence[Any]]  # By a setting's name. It may also be absent or null.
_IN_EVERY_MODEL: Supported = {
    "quantization_config": [{}],
    "pruned_heads": [{}],
    "per_layer_config": [{}],
    "configuration_files": [[]],
    "transformers_weights": ["model.safetensors", "model.safetensors.index.json"],
}


class Architecture(steps.Model):
    """A model that `loader` can build, load and export.

    Its constructor takes a transformers config, and `seed`, `initialise` and `for_cpu` by name.

    Attributes:
        model_types: For each `model_type` that it takes, the transformers class of an export.
        supported: The settings that transformers reads and it does not, with the values that
            change nothing. A model with another value is refused.
        other_tasks: A pattern of the transformers classes whose weights would not fit.
        dropouts: The settings that `DROPOUT` takes the place of.
        tiny: The settings of `MODEL="tiny"`.
        left_out: Patterns of the published tensors that it has no use for, each with the reason.
        is_frozen: Whether only its `unfrozen_weights` train, even without LoRA.
    """

    config: Any
    model_types: ClassVar[Mapping[str, str]]
    supported: ClassVar[Supported] = {}
    other_tasks: ClassVar[str] = ""
    dropouts: ClassVar[tuple[str, ...]] = ()
    tiny: ClassVar[Mapping[str, Any]] = {}
    left_out: ClassVar[Mapping[str, str]] = {}
    is_frozen = False

    @classmethod
    def standard_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the content of a `config.json` as transformers would have written it."""
        return settings

    @classmethod
    def refused_settings(cls, config: Any) -> dict[str, Any]:
        """Return the settings with which transformers would compute another function."""
        return unsupported(vars(config), {**_IN_EVERY_MODEL, **cls.supported})

    @classmethod
    def check(cls, config: Any, source: object = "config.json") -> None:
        """Raise an error that names any `refused_settings`."""
        if refused := cls.refused_settings(config):
            raise refusal(source, refused, config.model_type)

    @classmethod
    def set_dropout(cls, config: Any, rate: float) -> None:
        """Give every dropout layer one rate."""
        config.update(dict.fromkeys(cls.dropouts, rate))

    @classmethod
    def standard_name(cls, name: str, names: Collection[str]) -> str:
        """Return what `weight_links` calls one of the `names` of an older or a bare model."""
        return name

    def weight_links(self) -> list[weights.Link]:
        """Return a link for every weight."""
        raise NotImplementedError

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return the weights that train in full beside LoRA's updates."""
        return []

    def exported_settings(self) -> dict[str, Any]:
        """Return what an export's `config.json` needs, and the config itself would not write."""
        return {}


def refusal(source: object, settings: Mapping[str, Any], model_type: str) -> InputError:
    """Return the error for a config that has these settings."""
    return InputError(
        f"{source} has {listed(settings)}, and our {model_type} is not built for that. Choose "
        "another MODEL."
    )


def unsupported(settings: Mapping[str, Any], supported: Supported) -> dict[str, Any]:
    """Return the `settings` that have a value which is not `supported`.

    Example:
        >>> unsupported({"a": 1, "b": 2, "c": None}, {"a": [1], "b": [1], "c": [1]})
        {'b': 2}
    """
    given = {name: settings[name] for name in supported if settings.get(name) is not None}
    return {name: value for name, value in given.items() if value not in supported[name]}


def listed(settings: Mapping[str, Any]) -> str:
    """Return settings as a message shows them."""
    return ", ".join(f"{name}={repr(value)[:60]}" for name, value in settings.items())
