"""Build wav2vec2 from a Hugging Face folder, and write it back as one."""

import contextlib
import copy
import dataclasses
import functools
import io
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from common import (
    checkpoints,
    hub,
    model_folders,
    parameters,
    paths,
    progress,
    runtime,
    warm_start,
    weights,
)
from common.errors import InputError
from common.files import json_files
from common.models import configs, keras_internals, lora
from common.speech import audio, languages, vocabulary
from common.speech.model import conventions, head, mapping
from common.speech.model.wav2vec2 import Wav2Vec2ForCTC
from common.speech.pipeline import adapters, vocabulary_files
from common.speech.raw import spelling
from common.speech.vocabulary import Vocabulary
from common.training import capacity

__all__ = [
    "build_model",
    "check_spelling",
    "choose_vocabulary",
    "export",
    "load_export",
    "open_checkpoint",
    "open_ensemble",
    "own_vocabulary",
]

# Below this share of the training text's letters, a vocabulary is for another language.
MIN_COVERAGE = 0.98
_COVERAGE_SAMPLE = 50_000
_HEAD = ("lm_head.weight", "lm_head.bias")
_DROPOUTS = ("hidden", "attention", "activation", "feat_proj", "final")
_PROCESSOR: configs.Supported = {
    "sampling_rate": [audio.SAMPLE_RATE],
    "feature_size": [1],
    "feature_extractor_type": ["Wav2Vec2FeatureExtractor"],
    "replace_word_delimiter_char": [" "],
}
_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "conv_dim": [16] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}


@dataclass(frozen=True)
class PretrainedWav2Vec2:
    """What a model's folder says about it, short of its weights.

    Attributes:
        folder: None unless it has weights to load.
        normalises: Whether the model expects each clip at zero mean and unit variance.
        saved: The training checkpoint that has the weights instead.
        adapter: For an MMS model, the language in use.
    """

    name: str
    folder: Path | None
    config: Any
    vocabulary: Vocabulary | None
    normalises: bool = True
    saved: warm_start.SavedStep | None = None
    adapter: adapters.Selection = field(default_factory=adapters.Selection)

    @functools.cached_property
    def _as_trained(self) -> Vocabulary | None:
        """The vocabulary, with the blank and the ending that the weights were trained on."""
        own = self.vocabulary
        if own is None or own.ends_with_delimiter is not None:
            return own
        if "Wav2Vec2ForCTC" not in (self.config.architectures or ["Wav2Vec2ForCTC"]):
            return own
        with contextlib.redirect_stdout(io.StringIO()):  # The model to train will say it all.
            model = build_model(self, own)
        if keras_internals.stored_value(model.weights[0]) is None:  # Too large even to load.
            return own
        found = conventions.heard(model, own, self.normalises)
        if found.blank_id != own.blank_id:
            print(
                f"The blank of {self.name} is {found.tokens[found.blank_id]}, as in fairseq, "
                f"although its config names {own.tokens[own.blank_id]}. Training uses the real one."
            )
        if found.ends_with_delimiter:
            print(f"{self.name} ends each clip with {found.delimiter}, so the labels do too.")
        return found


def open_checkpoint(
    model: str, *, pretrained: bool = True, adapter: str = ""
) -> PretrainedWav2Vec2:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config alone.
        adapter: One of an MMS model's languages, or a new one. Only its layers will train.
    """
    if model == "tiny":
        config = transformers.Wav2Vec2Config(**_TINY, do_stable_layer_norm=bool(adapter))
        return _without_weights(model, config, adapter)
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved, adapter)
    folder, config = model_folders.read_config(model, ["wav2vec2"], pretrained=pretrained)
    if not pretrained:
        return _without_weights(model, config, adapter)
    normalises = _processor_settings(folder).get("do_normalize", True)
    choice = adapters.choose(model, folder, adapter)
    config = adapters.configured(config, model, folder, choice)
    own = vocabulary_files.load(folder, config, choice.start)
    return PretrainedWav2Vec2(model, hub.locate(model), config, own, normalises, adapter=choice)


def open_ensemble(models: paths.Sources, adapter: str = "") -> list[PretrainedWav2Vec2]:
    """Return the checkpoint of each model, if their frames can be averaged. There may be one."""
    names = paths.as_list(models) or [""]
    first, *others = opened = [open_checkpoint(name, adapter=adapter) for name in names]

    def form(each: PretrainedWav2Vec2) -> dict[str, Any]:
        own, config = own_vocabulary(each), each.config
        frames = [*config.conv_stride, *config.conv_kernel]
        return {"vocabularies": (own.pieces, own.blank_id), "frame rates": frames}

    for other in others:
        if unlike := [name for name, own in form(other).items() if own != form(first)[name]]:
            raise InputError(
                f"{first.name} and {other.name} have different {unlike[0]}, so their frames cannot "
                "be averaged. Take one out of MODEL, or fine-tune both from one model."
            )
    return opened


def own_vocabulary(checkpoint: PretrainedWav2Vec2) -> Vocabulary:
    """Return the vocabulary of a model that is to transcribe as it is."""
    if checkpoint.name == "tiny":
        return vocabulary.build([string.ascii_lowercase])
    if checkpoint.adapter.is_new:
        raise InputError(
            f"{checkpoint.name} has no adapter for ADAPTER={checkpoint.adapter.name!r}. Set it to "
            "one of the model's languages, clear it, or train that one with 02_wav2vec2_ctc."
        )
    if checkpoint.vocabulary is None:
        raise InputError(
            f"{checkpoint.name} has no vocab.json, so it cannot transcribe. Fine-tune it with "
            "02_wav2vec2_ctc, and set MODEL to the model folder that it writes."
        )
    return checkpoint.vocabulary


def check_spelling(
    checkpoint: PretrainedWav2Vec2, tokens: Vocabulary, texts: Sequence[str]
) -> None:
    """Refuse to transcribe clips whose sentences are mostly in letters that the model lacks."""
    if cause := _unspelled(tokens, texts, 0.5):
        raise InputError(
            f"{checkpoint.name} {cause}, so it cannot transcribe these clips. Set MODEL to one for "
            "their language, or fine-tune it with 02_wav2vec2_ctc."
        )


@progress.waiting("Choosing the vocabulary")
def choose_vocabulary(
    checkpoint: PretrainedWav2Vec2,
    texts: Sequence[str],
    choice: str = "auto",
    language: str = languages.UNDETERMINED,
    keep: str = "",
    settings: Mapping[str, Any] | None = None,
) -> Vocabulary:
    """Return the checkpoint's vocabulary if it suits `texts`, or else a new one, and say which.

    Args:
        texts: The training transcripts.
        choice: `checkpoint` and `new` overrule `auto`.
        language: That of `texts`, whose rules the vocabulary follows and the export stores.
        keep: Characters to add to either, such as punctuation.
        settings: The notebook's parameters. A run that they resume keeps its blank and its ending.
    """
    texts = list(texts)
    chosen = _own_or_new(checkpoint, texts, choice, language)
    tokens = chosen.with_characters(keep)
    if choice.strip().lower() == "checkpoint" and (
        cause := _unspelled(tokens, texts, MIN_COVERAGE)
    ):
        raise InputError(
            f"{checkpoint.name} {cause}, so the labels would lose those. Set VOCABULARY='auto', "
            "or add the letters with KEEP_CHARACTERS."
        )
    if added := tokens.tokens[len(chosen) :]:
        if not texts:
            raise InputError(
                f"{checkpoint.name} has not learned to write {' '.join(added)}. Set TRAIN_DATA, or "
                "clear KEEP_CHARACTERS."
            )
        counts = dict(zip(added, tokens.label_counts(texts)[len(chosen) :], strict=True))
        print("Added from KEEP_CHARACTERS, with their counts in training:", counts)
    return _as_resumed(tokens, checkpoint, settings) if settings else tokens


@progress.waiting("Building the model")
def build_model(
    checkpoint: PretrainedWav2Vec2,
    tokens: Vocabulary,
    texts: Sequence[str] = (),
    *,
    dropout: float | None = None,
    spec_augment: bool = False,
    seed: int = 0,
    lora_rank: int = 0,
    will_train: bool = False,
) -> Wav2Vec2ForCTC:
    """Return the checkpoint's model, with a head for `tokens`.

    Args:
        texts: The training transcripts, whose character counts help to start a new head.
        dropout: One rate for every dropout layer. None keeps the checkpoint's.
        spec_augment: Whether to mask spans in training, at the config's rates.
        lora_rank: If not 0, freeze the model, and train updates of this rank to its dense
            layers, and the head.
        will_train: Whether a device needs room for gradients and an optimizer too.
    """
    config = _config_for(checkpoint.config, tokens, spec_augment)
    if dropout is not None:
        parameters.fraction(DROPOUT=dropout)
        config.update({f"{name}_dropout": dropout for name in _DROPOUTS})

    def make() -> Wav2Vec2ForCTC:
        model = Wav2Vec2ForCTC(config, seed, initialise=False, for_cpu=runtime.on_cpu())
        model.language = checkpoint.adapter.name
        if lora_rank or model.language:
            kept = [link.variable for link in model.language_links()]
            lora.train_only(model, kept, rank=lora_rank, seed=seed)
        return model

    if outline := capacity.outline(make, checkpoint.folder, will_train=will_train):
        return outline
    tensors = _saved_tensors(checkpoint, checkpoint.saved, make) if checkpoint.saved else None
    model = make()
    if checkpoint.folder:
        tensors = _tensors(checkpoint.folder, checkpoint.adapter, model)
    if tensors is None:
        return weights.at_random(model, seed)
    may_be_new = dict(mapping.MAY_BE_NEW)
    if checkpoint.adapter.is_new and not any(".adapter_layer." in name for name in tensors):
        may_be_new["*.adapter_layer.*"] = "a new adapter"
    old, name = checkpoint.vocabulary, checkpoint.name
    old_shapes = [
        (checkpoint.config.vocab_size, config.hidden_size),
        (checkpoint.config.vocab_size,),
    ]
    declares_head = "Wav2Vec2ForCTC" in (checkpoint.config.architectures or [])
    if not declares_head and not tensors.keys() & set(_HEAD):
        may_be_new["lm_head.*"] = "the checkpoint has no CTC head"
        print("A random head emits only blanks at first, often for over a thousand steps.")
    elif (
        tokens != old and [getattr(tensors.get(key), "shape", None) for key in _HEAD] == old_shapes
    ):
        if old is None:
            tensors = weights.without(tensors, "lm_head.", "no vocab.json says what its rows mean")
            may_be_new["lm_head.*"] = "a new vocabulary"
        else:
            old = checkpoint._as_trained or old
            new_head = head.transfer(tensors[_HEAD[0]], tensors[_HEAD[1]], tokens, old, texts)
            tensors.update(zip(_HEAD, new_head, strict=True))
            print("The new head starts from the old one: each token copies its nearest letter.")
    weights.load(
        model.weight_links(),
        tensors,
        source=name,
        seed=seed,
        may_be_new=may_be_new,
        left_out=mapping.LEFT_OUT,
    )
    return model


def export(model: Wav2Vec2ForCTC, tokens: Vocabulary, normalises: bool, folder: Path) -> None:
    """Write a folder that `Wav2Vec2ForCTC` and `Wav2Vec2Processor` load offline."""
    config = copy.deepcopy(model.config)
    config.speech = vocabulary_files.settings(tokens)
    vars(config).pop("tokenizer_class", None)  # It would overrule a new vocabulary's.
    hub.write_config(config, "Wav2Vec2ForCTC", folder)
    weights.save(model.weight_links(), folder)
    if model.language:
        weights.save(model.language_links(), folder, hub.ADAPTER.format(model.language))
    extractor = transformers.Wav2Vec2FeatureExtractor(
        do_normalize=normalises,
        # In transformers, the group-norm form does worse with a mask than without one.
        return_attention_mask=model.config.feat_extract_norm == "layer",
    )
    processor = transformers.Wav2Vec2Processor(
        extractor, vocabulary_files.tokenizer(tokens, folder, model.language)
    )
    processor.save_pretrained(folder)
    extractor.save_pretrained(folder)  # preprocessor_config.json, for transformers 4.


def load_export(folder: Path) -> Wav2Vec2ForCTC:
    """Return the model that `export` wrote, from the folder's files alone."""
    checkpoint = open_checkpoint(str(folder))
    return build_model(checkpoint, own_vocabulary(checkpoint))


def _unspelled(tokens: Vocabulary, texts: Sequence[str], least: float) -> str:
    """Say which letters `tokens` lack, if they cover less than this share of those in `texts`."""
    sample = list(filter(None, texts[:: len(texts) // _COVERAGE_SAMPLE + 1]))
    if not sample or (coverage := tokens.coverage(sample)) >= least:
        return ""
    lacking = [each for each, _ in tokens.outside(sample).most_common() if each.isalpha()]
    return f"cannot write {1 - coverage:.0%} of the text's letters, such as {' '.join(lacking[:8])}"


def _own_or_new(
    checkpoint: PretrainedWav2Vec2, texts: list[str], choice: str, language: str
) -> Vocabulary:
    choice = parameters.one_of("VOCABULARY", choice, ["auto", "checkpoint", "new"])
    if tags := spelling.NOISE_TAG.findall("\n".join(texts)):
        print(f"{len(tags):,} noise tags, such as {tags[0]}, are left out of the labels.")
    own = checkpoint._as_trained if texts else checkpoint.vocabulary
    if own is None:
        if choice == "checkpoint":
            raise InputError(f"{checkpoint.name} has no vocabulary. Set VOCABULARY='auto'.")
        finding = f"{checkpoint.name} brings no vocabulary."
    else:
        own = own.for_language(language)
        coverage = own.coverage(texts[:: len(texts) // _COVERAGE_SAMPLE + 1])
        finding = f"The vocabulary of {checkpoint.name} has {len(own)} tokens"
        finding += f" and covers {coverage:.1%} of the training letters." if texts else "."
        suits = coverage >= MIN_COVERAGE and not checkpoint.adapter.is_new
        if choice == "checkpoint" or (choice == "auto" and suits):
            print(f"{finding} Keeping it.")
            return own
    if not texts:
        raise InputError(f"{finding} Set TRAIN_DATA, so that one can be built from its text.")
    new = vocabulary.build(texts, language)
    # The new head starts from the old one, habits and all.
    new = dataclasses.replace(new, ends_with_delimiter=bool(own and own.ends_with_delimiter))
    print(f"{finding}\nBuilt a vocabulary of {len(new)} tokens from the training text.")
    return new


def _as_resumed(
    tokens: Vocabulary, checkpoint: PretrainedWav2Vec2, settings: Mapping[str, Any]
) -> Vocabulary:
    """Return `tokens` with the conventions of the model's files, if the resumed run had those."""
    plain = dataclasses.replace(tokens, ends_with_delimiter=False, is_blank_heard=False)
    if tokens.conventions == plain.conventions or not (run := checkpoints.to_resume(settings)):
        return tokens
    stored = {name: entry["compared"] for name, entry in run.identity.items()}
    wanted = plain.conventions | {"VOCABULARY": "".join(tokens.tokens)}
    wanted["MODEL"] = hub.fingerprint(checkpoint.name).checksum
    if any(stored.get(name) != value for name, value in wanted.items()):
        return tokens
    assert checkpoint.vocabulary is not None
    blank = checkpoint.vocabulary.blank_id if tokens.is_blank_heard else tokens.blank_id
    print(f"But the run in {run.path} began in release 0.1, and keeps its blank and its ending.")
    return dataclasses.replace(plain, blank_id=blank, is_inherited=True)


def _without_weights(model: str, config: Any, adapter: str) -> PretrainedWav2Vec2:
    choice = adapters.choose(model, None, adapter)
    config = adapters.configured(config, model, None, choice)
    return PretrainedWav2Vec2(model, None, config, None, adapter=choice)


def _config_for(config: Any, tokens: Vocabulary, spec_augment: bool) -> Any:
    config = copy.deepcopy(config)
    config.vocab_size, config.pad_token_id = len(tokens), tokens.blank_id
    for name, token in (("bos_token_id", "<s>"), ("eos_token_id", "</s>")):
        setattr(config, name, tokens.tokens.index(token) if token in tokens.tokens else None)
    config.apply_spec_augment = spec_augment
    if spec_augment and not (config.mask_time_prob or config.mask_feature_prob):
        config.mask_time_prob = transformers.Wav2Vec2Config().mask_time_prob
    return config


def _tensors(
    folder: Path, language: adapters.Selection, model: Wav2Vec2ForCTC
) -> dict[str, np.ndarray]:
    """Return the shared weights, overlaid with the language's."""
    tensors = mapping.standard_names(hub.read_tensors(folder))
    if language.file:
        own = hub.read_file(language.file)
        if lacking := sorted({link.name for link in model.language_links()} - own.keys()):
            raise InputError(f"{language.file} lacks {lacking[0]}. Check MODEL and ADAPTER.")
        tensors |= own
    return tensors


def _open_saved(model: str, saved: warm_start.SavedStep, adapter: str) -> PretrainedWav2Vec2:
    opened = _open_as_in_run(saved, saved.config_source())
    tokens = _saved_vocabulary(saved, opened.vocabulary)
    config = _config_for(opened.config, tokens, saved.parameter("SPEC_AUGMENT", False))
    config.architectures = ["Wav2Vec2ForCTC"]
    trained, asked = opened.adapter.name, adapters.choose(model, None, adapter).name
    choice = adapters.Selection(
        trained if asked.lower() in ("", trained.lower()) else asked, trained
    )
    config = adapters.configured(config, model, None, choice)
    return PretrainedWav2Vec2(model, None, config, tokens, opened.normalises, saved, choice)


def _open_as_in_run(
    saved: warm_start.SavedStep, source: warm_start.BaseModel
) -> PretrainedWav2Vec2:
    adapter = saved.parameter("ADAPTER", "")
    return open_checkpoint(source.model, pretrained=source.pretrained, adapter=adapter)


def _saved_vocabulary(saved: warm_start.SavedStep, known: Vocabulary | None) -> Vocabulary:
    """Return a checkpoint's tokens: the `known` or a new vocabulary's first, and then letters."""
    joined = saved.head("VOCABULARY", known and "".join(known.tokens))
    new = dataclasses.replace(
        vocabulary.build([]), ends_with_delimiter=known.ends_with_delimiter if known else None
    )
    start = known if known and joined.startswith("".join(known.tokens)) else new
    letters = joined.removeprefix("".join(start.tokens))
    return dataclasses.replace(start, tokens=(*start.tokens, *letters))


def _saved_tensors(
    checkpoint: PretrainedWav2Vec2, saved: warm_start.SavedStep, make: Callable[[], Wav2Vec2ForCTC]
) -> dict[str, np.ndarray]:
    def rebuild(source: warm_start.BaseModel) -> Wav2Vec2ForCTC:
        assert checkpoint.vocabulary is not None
        return build_model(
            _open_as_in_run(saved, source),
            checkpoint.vocabulary,
            spec_augment=saved.parameter("SPEC_AUGMENT", False),
            seed=saved.parameter("SEED", 0),
            lora_rank=saved.lora_rank,
        )

    return saved.tensors(make, rebuild, optional=["masked_spec_embed", ".adapter_layer."])


def _processor_settings(folder: Path) -> dict[str, Any]:
    """Return the feature extractor's settings, from the file that transformers prefers."""

    def read(name: str) -> dict[str, Any]:
        return json_files.read_object(folder / name) if (folder / name).is_file() else {}

    nested = read("processor_config.json")
    settings = nested.get("feature_extractor") or nested.get("audio_processor")
    settings = settings or read("preprocessor_config.json")
    if refused := configs.unsupported(read("tokenizer_config.json") | settings, _PROCESSOR):
        raise InputError(
            f"The processor in {folder} has {configs.listed(refused)}, but these notebooks turn "
            "waveforms at 16 kHz into words with spaces between them. Choose another MODEL."
        )
    return settings
