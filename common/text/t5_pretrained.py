"""Build T5 from a Hugging Face folder, and write it back as one."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from common import hub, warm_start
from common.errors import InputError
from common.files import json_files
from common.hub.tensor_files import Tensors
from common.models import architecture, loader
from common.models.decoding import Decoding, fields_of, unbuilt
from common.text import encoding, lossless, recall
from common.text.model import t5
from common.text.tokens import tokenizer
from common.text.tokens.tokenizer import Tokenizer

__all__ = [
    "build_model",
    "choose_decoding",
    "export",
    "generation_limit",
    "load_export",
    "open_checkpoint",
]

_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_USUAL_LIMIT = 512  # The tokens that a model may write, if nothing says.
_DEFAULT_MAX_LENGTH = 20  # Older configs list transformers' default, which nobody chose.
_USUAL_TOP_P = 0.95


@dataclass(frozen=True, kw_only=True)
class PretrainedT5(loader.Checkpoint):
    """A checkpoint with its tokenizer.

    Attributes:
        tied: Whether the config says that the head reuses the embeddings.
        scaled: Whether the head's input is scaled down, as in the original T5.
    """

    tokenizer: Tokenizer
    tied: bool = True
    scaled: bool = True

    def rebuild(self, source: warm_start.BaseModel, **options: Any) -> t5.T5:
        """Build the model as the `saved` step's run did."""
        first = open_checkpoint(source.model, pretrained=source.pretrained)
        return build_model(first, self.tokenizer, **options)


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedT5:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config, and the tokenizer if there is one.
    """
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved)
    opened = loader.open_model(model, [t5.T5], pretrained=pretrained)
    folder, config = opened.files, opened.config
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    if not folder:
        return PretrainedT5(**vars(opened), tokenizer=lossless.for_tiny_t5())
    if (start := loader.generation_settings(folder)[1].get("decoder_start_token_id")) is not None:
        config.decoder_start_token_id = start
    # transformers 5 overwrites the first of these settings, and transformers 4 lacks the second.
    settings = json_files.read_object(folder / "config.json")
    tied = settings.get("tie_word_embeddings", True)
    scaled = config.model_type == "t5" and settings.get("scale_decoder_outputs", tied)
    loaded = tokenizer.load(folder, config, None if pretrained else lossless.for_tiny_t5)
    if (end := loaded.frame().after) and config.eos_token_id not in end:
        print(f"The tokenizer ends a text with id {end[-1]}, so that is where generation stops.")
        config.eos_token_id = end[-1]
    return PretrainedT5(**vars(opened), tokenizer=loaded, tied=tied, scaled=scaled)


def choose_decoding(
    model: str,
    method: str | None = None,
    *,
    resumed: Mapping[str, Any] | None = None,
    **options: Any,
) -> Decoding:
    """Return how to decode: as asked, or else as in the resumed run, or else as `model` says.

    Args:
        method: If it is given, the model's settings that are not built go unused, and no error.
        resumed: The stored parameters of the run that is being resumed.
        options: Fields of `Decoding`. One that is None is not given.
    """
    resumed, chosen = resumed or {}, dict[str, Any](top_p=_USUAL_TOP_P)
    method = method or resumed.get("DECODING")
    if model != "tiny" and (not (saved := hub.checkpoint_file(model)) or hub.export_beside(saved)):
        config = loader.open_model(model, [t5.T5], pretrained=False).config
        path, settings = loader.generation_settings(hub.locate(model, with_weights=False))
        chosen |= fields_of(settings)
        if lacking := architecture.listed(unbuilt(settings, config.eos_token_id)):
            cause = f"{path} has {lacking}, which would change the text in transformers"
            if not method:
                raise InputError(
                    f"{cause}, and is not built here. To decode without that, set "
                    f"DECODING={chosen['method']!r}."
                )
            print(f"{cause}. DECODING={method!r} decodes without that.")
    for name, value in {"method": method, **options}.items():
        if (value := resumed.get(name.upper()) if value is None else value) is not None:
            chosen[name] = value
    return Decoding(**chosen)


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
    if checkpoint.saved:
        own_head = "head/table" in checkpoint.saved.shapes
    else:
        own_head = not (checkpoint.tied and checkpoint.scaled)

    def fit(tensors: Tensors) -> loader.Fit:
        loader.untie(tensors, t5.EMBEDDINGS, (*_COPIES, t5.HEAD) if checkpoint.tied else _COPIES)
        if (added := len(chosen) - len(checkpoint.tokenizer)) > 0:
            for name in sorted(tensors.keys() & {t5.EMBEDDINGS, t5.HEAD}):
                if len(table := tensors[name]) == checkpoint.config.vocab_size:
                    tensors[name] = _grow(
                        table[: len(checkpoint.tokenizer)], config.vocab_size, seed
                    )
                    print(f"Newly initialised ({added} new tokens): the last rows of {name}")
        return loader.Fit(options={"own_head": t5.HEAD in tensors or not checkpoint.tied})

    return loader.build(
        checkpoint,
        config,
        fit,
        dropout=dropout,
        seed=seed,
        lora_rank=lora_rank,
        will_train=will_train,
        own_head=own_head,
        scaled=checkpoint.scaled,
        new_tokens=range(len(checkpoint.tokenizer), len(chosen)) if lora_rank else range(0),
    )


def export(
    model: t5.T5,
    chosen: Tokenizer,
    folder: Path,
    inputs: Mapping[str, Any] | None = None,
    *,
    max_tokens: int = 0,
    decoding: Decoding | None = None,
) -> None:
    """Write a folder that `AutoModelForSeq2SeqLM` and `AutoTokenizer` load offline.

    Args:
        inputs: From `recall.inputs`, for the model to remember.
        max_tokens: With `decoding`, how `generate` writes when it is given no arguments.
    """
    inputs = inputs or {}
    loader.export(model, folder, **{recall.KEY: recall.to_store(inputs)})
    chosen.save(folder, inputs.get("MAX_INPUT_TOKENS") or encoding.MOST_TOKENS)
    ids = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
    transformers.GenerationConfig(
        max_new_tokens=max_tokens or inputs.get("MAX_TARGET_TOKENS") or _USUAL_LIMIT,
        **{name: getattr(model.config, name) for name in ids},
        **(decoding or Decoding()).for_transformers(),
    ).save_pretrained(folder)


def load_export(folder: Path) -> t5.T5:
    """Return the model that `export` wrote."""
    checkpoint = open_checkpoint(str(folder))
    return build_model(checkpoint, checkpoint.tokenizer)


def generation_limit(checkpoint: PretrainedT5) -> int:
    """Return how many tokens to let a model write where there are no targets to go by."""
    folder = checkpoint.saved.export if checkpoint.saved else checkpoint.folder
    settings = loader.generation_settings(folder)[1] if folder else {}
    if limit := settings.get("max_new_tokens"):
        return limit
    length = settings.get("max_length") or _DEFAULT_MAX_LENGTH  # It counts the start token.
    return _USUAL_LIMIT if length == _DEFAULT_MAX_LENGTH else length - 1


def _open_saved(model: str, saved: warm_start.SavedStep) -> PretrainedT5:
    opened = saved.open(model, open_checkpoint)
    rows = saved.shapes.get("embedding/table", (0,))[0]
    is_extended = rows > opened.config.vocab_size or "embedding/new_rows" in saved.shapes
    if is_extended and not saved.export:
        raise InputError(
            f"{saved.path} was trained with an extended tokenizer, which only its run's model/ "
            "holds. Set MODEL to a checkpoint that lies in that run's OUTPUT_DIR. If the run "
            "stopped before it wrote model/, continue it first, with RESUME_FROM."
        )
    return opened


def _grow(table: np.ndarray, rows: int, seed: int) -> np.ndarray:
    """Add rows near the mean: they outscore no trained token, yet differ from each other."""
    table = table.astype(np.float32)
    noise = np.random.default_rng(seed).standard_normal((rows - len(table), table.shape[1]))
    new = table.mean(axis=0) + 0.5 * table.std(axis=0) * noise
    return np.concatenate([table, new.astype(np.float32)])
