"""Build T5 from a Hugging Face folder, and write it back as one."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from common import hub, model_folders, outputs, progress, runtime, warm_start, weights
from common.errors import InputError
from common.files import json_files
from common.models import configs, lora
from common.text import encoding, generation, lossless, recall
from common.text.model import t5
from common.text.pipeline import tokenizer
from common.text.pipeline.tokenizer import Tokenizer
from common.training import capacity

__all__ = [
    "build_model",
    "choose_decoding",
    "export",
    "generation_limit",
    "load_export",
    "open_checkpoint",
]

_ARCHITECTURES = {"t5": "T5ForConditionalGeneration", "mt5": "MT5ForConditionalGeneration"}
_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_LEFT_OUT = {"decoder.*.EncDecAttention.relative_attention_bias.weight": "T5 never uses it"}
_USUAL_LIMIT = 512  # The tokens that a model may write, if nothing says.
_DEFAULT_MAX_LENGTH = 20  # Older configs list transformers' default, which nobody chose.
_USUAL_TOP_P = 0.95
_TINY = {"vocab_size": 384, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}


@dataclass(frozen=True)
class PretrainedT5:
    """What a model's folder says about it, short of its weights.

    Attributes:
        folder: None unless it has weights to load.
        saved: The training checkpoint that has them instead.
        tied: Whether the config says that the head reuses the embeddings.
        scaled: Whether the head's input is scaled down, as in the original T5.
    """

    name: str
    folder: Path | None
    config: Any
    tokenizer: Tokenizer
    tied: bool = True
    scaled: bool = True
    saved: warm_start.SavedStep | None = None


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedT5:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config, and the tokenizer if there is one.
    """
    if model == "tiny":
        config = transformers.T5Config(**_TINY, decoder_start_token_id=0)
        return PretrainedT5(model, None, config, lossless.for_tiny_t5())
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved)
    folder, config = model_folders.read_config(model, _ARCHITECTURES, pretrained=pretrained)
    if (start := _generation_settings(folder)[1].get("decoder_start_token_id")) is not None:
        config.decoder_start_token_id = start
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    # transformers 5 overwrites the first of these settings, and transformers 4 lacks the second.
    settings = json_files.read_object(folder / "config.json")
    tied = settings.get("tie_word_embeddings", True)
    scaled = config.model_type == "t5" and settings.get("scale_decoder_outputs", tied)
    own = tokenizer.load(folder, config, None if pretrained else lossless.for_tiny_t5)
    if (end := own.frame().after) and config.eos_token_id not in end:
        print(f"The tokenizer ends a text with id {end[-1]}, so that is where generation stops.")
        config.eos_token_id = end[-1]
    return PretrainedT5(model, hub.locate(model) if pretrained else None, config, own, tied, scaled)


def choose_decoding(
    model: str,
    method: str | None = None,
    *,
    resumed: Mapping[str, Any] | None = None,
    **options: Any,
) -> generation.Decoding:
    """Return how to decode: as asked, or else as in the resumed run, or else as `model` says.

    Args:
        method: If it is given, the model's settings that are not built go unused, and no error.
        resumed: The stored parameters of the run that is being resumed.
        options: Fields of `generation.Decoding`. One that is None is not given.
    """
    resumed, chosen = resumed or {}, dict[str, Any](top_p=_USUAL_TOP_P)
    method = method or resumed.get("DECODING")
    if model != "tiny" and (not (saved := hub.checkpoint_file(model)) or hub.export_beside(saved)):
        folder, config = model_folders.read_config(model, _ARCHITECTURES, pretrained=False)
        path, settings = _generation_settings(folder)
        chosen |= generation.fields_of(settings)
        if unbuilt := configs.listed(generation.unbuilt(settings, config.eos_token_id)):
            cause = f"{path} has {unbuilt}, which would change the text in transformers"
            if not method:
                raise InputError(
                    f"{cause}, and is not built here. To decode without that, set "
                    f"DECODING={chosen['method']!r}."
                )
            print(f"{cause}. DECODING={method!r} decodes without that.")
    for name, value in {"method": method, **options}.items():
        if (value := resumed.get(name.upper()) if value is None else value) is not None:
            chosen[name] = value
    return generation.Decoding(**chosen)


@progress.waiting("Building the model")
def build_model(
    checkpoint: PretrainedT5,
    chosen: Tokenizer,
    *,
    dropout: float | None = None,
    seed: int = 0,
    lora_rank: int = 0,
    will_train: bool = False,
) -> t5.T5:
    """Return the checkpoint's model, with an embedding for every token of `chosen`.

    Args:
        dropout: None keeps the checkpoint's rate.
        lora_rank: If not 0, freeze the model, and train updates of this rank to its dense
            layers, and the embeddings of any new tokens.
        will_train: Whether a device needs room for gradients and an optimizer too.
    """
    config = copy.deepcopy(checkpoint.config)
    if len(chosen) > config.vocab_size:
        config.vocab_size = len(chosen) + -len(chosen) % lossless.ROW_MULTIPLE
    if dropout is not None:
        config.dropout_rate = dropout
    new_tokens = range(len(checkpoint.tokenizer), len(chosen)) if lora_rank else range(0)

    def make(own_head: bool = not (checkpoint.tied and checkpoint.scaled)) -> t5.T5:
        form = {"own_head": own_head, "scaled": checkpoint.scaled, "for_cpu": runtime.on_cpu()}
        model = t5.T5(config, **form, seed=seed, initialise=False, new_tokens=new_tokens)
        if lora_rank:
            kept = [table.update for table in (model.embedding, model.head) if new_tokens]
            lora.train_only(model, kept, rank=lora_rank, seed=seed)
        return model

    if outline := capacity.outline(make, checkpoint.folder, will_train=will_train):
        return outline
    if saved := checkpoint.saved:
        tensors = saved.tensors(
            lambda: make(own_head="head/table" in saved.shapes),
            lambda source: build_model(
                open_checkpoint(source.model, pretrained=source.pretrained),
                checkpoint.tokenizer,
                seed=saved.parameter("SEED", 0),
                lora_rank=saved.lora_rank,
            ),
        )
    elif checkpoint.folder:
        tensors = hub.read_tensors(checkpoint.folder)
    else:
        return weights.at_random(make(), seed)

    # A tied tensor may be stored under any of its names, or under all of them.
    for name in (*_COPIES, *([t5.HEAD] if checkpoint.tied else [])):
        if name in tensors and np.array_equal(
            tensors.setdefault(t5.EMBEDDINGS, tensors[name]), tensors[name]
        ):
            del tensors[name]
    if (added := len(chosen) - len(checkpoint.tokenizer)) > 0:
        for name in sorted(tensors.keys() & {t5.EMBEDDINGS, t5.HEAD}):
            if len(tensors[name]) == checkpoint.config.vocab_size:
                known = tensors[name][: len(checkpoint.tokenizer)]
                tensors[name] = _grow(known, config.vocab_size, seed)
                print(f"Newly initialised ({added} new tokens): the last rows of {name}")
    model = make(own_head=t5.HEAD in tensors or not checkpoint.tied)
    weights.load(
        model.weight_links(), tensors, source=checkpoint.name, seed=seed, left_out=_LEFT_OUT
    )
    return model


def export(
    model: t5.T5,
    chosen: Tokenizer,
    folder: Path,
    inputs: Mapping[str, Any] | None = None,
    *,
    max_tokens: int = 0,
    decoding: generation.Decoding | None = None,
) -> None:
    """Write a folder that `AutoModelForSeq2SeqLM` and `AutoTokenizer` load offline.

    Args:
        inputs: From `recall.inputs`, for the model to remember.
        max_tokens: With `decoding`, how `generate` writes when it is given no arguments.
    """
    inputs = inputs or {}
    hub.write_config(model.config, _ARCHITECTURES[model.config.model_type], folder)
    settings = json_files.read_object(folder / "config.json")
    settings["tie_word_embeddings"] = model.head is model.embedding
    settings["scale_decoder_outputs"] = model.scaled
    settings.pop("tokenizer_class", None)  # It would overrule an extended tokenizer.
    settings[recall.KEY] = recall.to_store(inputs)
    outputs.write_json(folder / "config.json", settings)
    weights.save(model.weight_links(), folder)
    chosen.save(folder, inputs.get("MAX_INPUT_TOKENS") or encoding.MOST_TOKENS)
    ids = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
    transformers.GenerationConfig(
        max_new_tokens=max_tokens or inputs.get("MAX_TARGET_TOKENS") or _USUAL_LIMIT,
        **{name: getattr(model.config, name) for name in ids},
        **(decoding or generation.Decoding()).for_transformers(),
    ).save_pretrained(folder)


def load_export(folder: Path) -> t5.T5:
    """Return the model that `export` wrote."""
    checkpoint = open_checkpoint(str(folder))
    return build_model(checkpoint, checkpoint.tokenizer)


def generation_limit(checkpoint: PretrainedT5) -> int:
    """Return how many tokens to let a model write where there are no targets to go by."""
    folder = checkpoint.saved.export if checkpoint.saved else checkpoint.folder
    settings = _generation_settings(folder)[1] if folder else {}
    if limit := settings.get("max_new_tokens"):
        return limit
    length = settings.get("max_length") or _DEFAULT_MAX_LENGTH  # It counts the start token.
    return _USUAL_LIMIT if length == _DEFAULT_MAX_LENGTH else length - 1


def _generation_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Return the file that transformers' `generate` goes by, and what is in it."""
    if not (path := folder / "generation_config.json").is_file():
        path = folder / "config.json"
    return path, json_files.read_object(path)


def _open_saved(model: str, saved: warm_start.SavedStep) -> PretrainedT5:
    source = saved.config_source()
    opened = open_checkpoint(source.model, pretrained=source.pretrained)
    rows = saved.shapes.get("embedding/table", (0,))[0]
    is_extended = rows > opened.config.vocab_size or "embedding/new_rows" in saved.shapes
    if is_extended and not saved.export:
        raise InputError(
            f"{saved.path} was trained with an extended tokenizer, which only its run's model/ "
            "holds. Set MODEL to a checkpoint that lies in that run's OUTPUT_DIR. If the run "
            "stopped before it wrote model/, continue it first, with RESUME_FROM."
        )
    return replace(opened, name=model, folder=None, saved=saved)


def _grow(table: np.ndarray, rows: int, seed: int) -> np.ndarray:
    """Add rows near the mean: they outscore no trained token, yet differ from each other."""
    table = table.astype(np.float32)
    noise = np.random.default_rng(seed).standard_normal((rows - len(table), table.shape[1]))
    new = table.mean(axis=0) + 0.5 * table.std(axis=0) * noise
    return np.concatenate([table, new.astype(np.float32)])
