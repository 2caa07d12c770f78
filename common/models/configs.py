"""Say which Hugging Face configs our models compute as transformers does, and refuse the rest.

A setting that the models read needs no entry here. One that transformers reads, and they do not,
is listed with the values that change nothing.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from common.errors import InputError

Supported = Mapping[str, Sequence[Any]]  # By a setting's name. It may also be absent or null.

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish", "tanh")
_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
TIMM: dict[str, dict[str, Any]] = {  # By timm's `architecture`, as transformers would describe it.
    "resnet18": {**_BASIC, "depths": [2, 2, 2, 2]},
    "resnet34": {**_BASIC, "depths": [3, 4, 6, 3]},
    "resnet50": {},
}

_EVERY_MODEL: Supported = {
    "quantization_config": [{}],
    "pruned_heads": [{}],
    "per_layer_config": [{}],
    "configuration_files": [[]],
    "transformers_weights": ["model.safetensors", "model.safetensors.index.json"],
}
_BERT: Supported = {
    "hidden_act": ACTIVATIONS,
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
    "is_causal": [False],
    "add_cross_attention": [False],
}
_T5: Supported = {"dense_act_fn": ACTIVATIONS, "is_encoder_decoder": [True], "is_causal": []}
MODEL_TYPES: dict[str, Supported] = {
    **dict.fromkeys(("roberta", "xlm-roberta", "bert", "electra"), _BERT),
    "deberta-v2": {
        **dict.fromkeys(("hidden_act", "pooler_hidden_act", "conv_act"), ACTIVATIONS),
        "relative_attention": [True],
        "share_att_key": [True],
        "position_biased_input": [False],
        "norm_rel_ebd": ["layer_norm"],
        "pos_att_type": [["c2p", "p2c"], ["p2c", "c2p"]],
        "type_vocab_size": [0],
        "conv_groups": [1],
    },
    "t5": _T5,
    "mt5": _T5,
    "wav2vec2": {
        **dict.fromkeys(("hidden_act", "feat_extract_activation"), ACTIVATIONS),
        "feat_extract_norm": ["group", "layer"],
        "add_adapter": [False],  # Convolutions after the encoder. MMS's adapters are another thing.
        "is_causal": [False],
    },
    "resnet": {"hidden_act": ["relu"], "model_args": [{}]},
}
_DEBERTA_DEFAULTS = {"share_att_key": False, "norm_rel_ebd": "none", "pos_att_type": []}
# These lack part of the model that we build, or have a head that cannot be left out.
_OTHER_TASK = re.compile(
    r"M?T5(EncoderModel|For(?!ConditionalGeneration)\w+)|Wav2Vec2For(XVector|\w+Classification)"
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


def check(config: Any, source: object = "config.json", *, with_weights: bool = False) -> None:
    """Refuse a transformers config with which transformers would compute another function.

    Args:
        with_weights: Whether the checkpoint's weights have to fit too.
    """
    settings, supported = vars(config), {**_EVERY_MODEL, **MODEL_TYPES[config.model_type]}
    if config.model_type == "deberta-v2":
        settings = _DEBERTA_DEFAULTS | {n: v for n, v in settings.items() if v is not None}
        supported["embedding_size"] = [config.hidden_size]
        supported["attention_head_size"] = [config.hidden_size // config.num_attention_heads]
    refused = unsupported(settings, supported)
    if with_weights and any(map(_OTHER_TASK.fullmatch, config.architectures or ())):
        refused["architectures"] = config.architectures
    if refused:
        raise InputError(
            f"{source} has {listed(refused)}, and our {config.model_type} is not built for that. "
            "Choose another MODEL."
        )
