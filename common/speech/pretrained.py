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

import transformers

from common import (
    checkpoints,
    hub,
    parameters,
    paths,
    progress,
    warm_start,
    weights,
)
from common.errors import InputError
from common.files import json_files
from common.hub import tensor_files
from common.hub.tensor_files import Tensors
from common.models import architecture, loader
from common.speech import audio, languages, vocabulary
from common.speech.model import adapters, conventions, head, vocabulary_files
from common.speech.model.wav2vec2 import Wav2Vec2ForCTC
from common.speech.normalise import spelling
from common.speech.vocabulary import Vocabulary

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
_PROCESSOR: architecture.Supported = {
    "sampling_rate": [audio.SAMPLE_RATE],
    "feature_size": [1],
    "feature_extractor_type": ["Wav2Vec2FeatureExtractor"],
    "replace_word_delimiter_char": [" "],
}


@dataclass(frozen=True, kw_only=True)
class PretrainedWav2Vec2(loader.Checkpoint):
    """A checkpoint with its vocabulary, if it has one.

    Attributes:
        normalises: Whether the model expects each clip at zero mean and unit variance.
        adapter: For an MMS model, the language in use.
    """

    vocabulary: Vocabulary | None = None
    normalises: bool = True
    adapter: adapters.Selection = field(default_factory=adapters.Selection)

    def tensors(self, make: Callable[[], Any]) -> Tensors | None:
        """Return the shared weights, overlaid with the language's."""
        if self.saved:
            optional = "masked_spec_embed", ".adapter_layer."
            return Tensors(self.saved.tensors(make, self.rebuild, optional))
        if (tensors := super().tensors(make)) is None or not self.adapter.file:
            return tensors
        language = tensor_files.read_file(self.adapter.file)
        needed = {name for name in tensors if ".adapter_layer." in name}.union(_HEAD)
        if lacking := sorted(needed - language.keys()):
            raise InputError(f"{self.adapter.file} lacks {lacking[0]}. Check MODEL and ADAPTER.")
        return tensors | language

    def rebuild(self, source: warm_start.BaseModel, **options: Any) -> Wav2Vec2ForCTC:
        """Build the model as the `saved` step's run did."""
        assert self.vocabulary is not None
        adapter = self.saved.parameter("ADAPTER", "")
        first = open_checkpoint(source.model, pretrained=source.pretrained, adapter=adapter)
        spec_augment = self.saved.parameter("SPEC_AUGMENT", False)
        return build_model(first, self.vocabulary, spec_augment=spec_augment, **options)

    @functools.cached_property
    def _as_trained(self) -> Vocabulary | None:
        """The vocabulary, with the blank and the ending that the weights were trained on."""
        stated = self.vocabulary
        if stated is None or stated.ends_with_delimiter is not None:
            return stated
        if "Wav2Vec2ForCTC" not in (self.config.architectures or ["Wav2Vec2ForCTC"]):
            return stated
        with contextlib.redirect_stdout(io.StringIO()):  # The model to train will say it all.
            model = build_model(self, stated)
        if not loader.has_values(model):  # Too large even to load.
            return stated
        detected = conventions.detect(model, stated, self.normalises)
        if detected.blank_id != stated.blank_id:
            print(
                f"The blank of {self.name} is {detected.tokens[detected.blank_id]}, as in fairseq, "
                f"although its config names {stated.tokens[stated.blank_id]}. Training uses the "
                "real one."
            )
        if detected.ends_with_delimiter:
            print(f"{self.name} ends each clip with {detected.delimiter}, so the labels do too.")
        return detected


def open_checkpoint(
    model: str, *, pretrained: bool = True, adapter: str = ""
) -> PretrainedWav2Vec2:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config alone.
        adapter: One of an MMS model's languages, or a new one. Only its layers will train.
    """
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved, adapter)
    elsewhere = {"whisper": "10_whisper"}
    opened = loader.open_model(model, [Wav2Vec2ForCTC], pretrained=pretrained, elsewhere=elsewhere)
    if model == "tiny":
        opened.config.do_stable_layer_norm = bool(adapter)
    folder = opened.files if pretrained else None
    normalises = _processor_settings(folder).get("do_normalize", True) if folder else True
    choice = adapters.choose(model, folder, adapter)
    config = adapters.configured(opened.config, model, folder, choice)
    return PretrainedWav2Vec2(
        **vars(opened) | {"config": config},
        vocabulary=vocabulary_files.load(folder, config, choice.start) if folder else None,
        normalises=normalises,
        adapter=choice,
    )


def open_ensemble(models: paths.Sources, adapter: str = "") -> list[PretrainedWav2Vec2]:
    """Return the checkpoint of each model, if their frames can be averaged. There may be one."""
    names = paths.as_list(models) or [""]
    first, *others = opened = [open_checkpoint(name, adapter=adapter) for name in names]

    def form(checkpoint: PretrainedWav2Vec2) -> dict[str, Any]:
        tokens, config = own_vocabulary(checkpoint), checkpoint.config
        frames = [*config.conv_stride, *config.conv_kernel]
        return {"vocabularies": (tokens.pieces, tokens.blank_id), "frame rates": frames}

    for other in others:
        if unlike := [name for name, value in form(other).items() if value != form(first)[name]]:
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
    return loader.build(
        checkpoint,
        _config_for(checkpoint.config, tokens, spec_augment),
        functools.partial(_fit_head, checkpoint, tokens, texts),
        dropout=dropout,
        seed=seed,
        lora_rank=lora_rank,
        will_train=will_train,
        language=checkpoint.adapter.name,
    )


def export(model: Wav2Vec2ForCTC, tokens: Vocabulary, normalises: bool, folder: Path) -> None:
    """Write a folder that `Wav2Vec2ForCTC` and `Wav2Vec2Processor` load offline."""
    loader.export(model, folder, speech=vocabulary_files.settings(tokens))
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


def extractor_settings(folder: Path) -> dict[str, Any]:
    """Return the feature extractor's settings, from the file that transformers prefers."""
    nested = _settings(folder / "processor_config.json")
    settings = nested.get("feature_extractor") or nested.get("audio_processor")
    return settings or _settings(folder / "preprocessor_config.json")


def _unspelled(tokens: Vocabulary, texts: Sequence[str], least: float) -> str:
    """Say which letters `tokens` lack, if they cover less than this share of those in `texts`."""
    sample = list(filter(None, texts[:: len(texts) // _COVERAGE_SAMPLE + 1]))
    if not sample or (coverage := tokens.coverage(sample)) >= least:
        return ""
    lacking = [letter for letter, _ in tokens.outside(sample).most_common() if letter.isalpha()]
    return f"cannot write {1 - coverage:.0%} of the text's letters, such as {' '.join(lacking[:8])}"


def _own_or_new(
    checkpoint: PretrainedWav2Vec2, texts: list[str], choice: str, language: str
) -> Vocabulary:
    choice = parameters.one_of("VOCABULARY", choice, ["auto", "checkpoint", "new"])
    if tags := spelling.NOISE_TAG.findall("\n".join(texts)):
        print(f"{len(tags):,} noise tags, such as {tags[0]}, are left out of the labels.")
    existing = checkpoint._as_trained if texts else checkpoint.vocabulary
    if existing is None:
        if choice == "checkpoint":
            raise InputError(f"{checkpoint.name} has no vocabulary. Set VOCABULARY='auto'.")
        finding = f"{checkpoint.name} brings no vocabulary."
    else:
        existing = existing.for_language(language)
        coverage = existing.coverage(texts[:: len(texts) // _COVERAGE_SAMPLE + 1])
        finding = f"The vocabulary of {checkpoint.name} has {len(existing)} tokens"
        finding += f" and covers {coverage:.1%} of the training letters." if texts else "."
        suits = coverage >= MIN_COVERAGE and not checkpoint.adapter.is_new
        if choice == "checkpoint" or (choice == "auto" and suits):
            print(f"{finding} Keeping it.")
            return existing
    if not texts:
        raise InputError(f"{finding} Set TRAIN_DATA, so that one can be built from its text.")
    new = vocabulary.build(texts, language)
    # The new head starts from the old one, habits and all.
    new = dataclasses.replace(
        new, ends_with_delimiter=bool(existing and existing.ends_with_delimiter)
    )
    print(f"{finding}\nBuilt a vocabulary of {len(new)} tokens from the training text.")
    return new


def _as_resumed(
    tokens: Vocabulary, checkpoint: PretrainedWav2Vec2, settings: Mapping[str, Any]
) -> Vocabulary:
    """Return `tokens` with the conventions of the model's files, if the resumed run had those."""
    plain = dataclasses.replace(tokens, ends_with_delimiter=False, is_blank_detected=False)
    if tokens.conventions == plain.conventions or not (run := checkpoints.to_resume(settings)):
        return tokens
    stored = {name: entry["compared"] for name, entry in run.identity.items()}
    wanted = plain.conventions | {"VOCABULARY": "".join(tokens.tokens)}
    wanted["MODEL"] = hub.fingerprint(checkpoint.name).checksum
    if any(stored.get(name) != value for name, value in wanted.items()):
        return tokens
    assert checkpoint.vocabulary is not None
    blank = checkpoint.vocabulary.blank_id if tokens.is_blank_detected else tokens.blank_id
    print(f"But the run in {run.path} began in release 0.1, and keeps its blank and its ending.")
    return dataclasses.replace(plain, blank_id=blank, is_inherited=True)


def _config_for(config: Any, tokens: Vocabulary, spec_augment: bool) -> Any:
    config = copy.deepcopy(config)
    config.vocab_size, config.pad_token_id = len(tokens), tokens.blank_id
    for name, token in (("bos_token_id", "<s>"), ("eos_token_id", "</s>")):
        setattr(config, name, tokens.tokens.index(token) if token in tokens.tokens else None)
    config.apply_spec_augment = spec_augment
    if spec_augment and not (config.mask_time_prob or config.mask_feature_prob):
        config.mask_time_prob = transformers.Wav2Vec2Config().mask_time_prob
    return config


def _fit_head(
    checkpoint: PretrainedWav2Vec2, tokens: Vocabulary, texts: Sequence[str], tensors: Tensors
) -> loader.Fit:
    """Put a head for `tokens` in place of the checkpoint's own, starting from that if it can."""
    config, old = checkpoint.config, checkpoint.vocabulary
    may_be_new = {"wav2vec2.masked_spec_embed": "only SpecAugment uses it"}
    if checkpoint.adapter.is_new and not any(".adapter_layer." in name for name in tensors):
        may_be_new["*.adapter_layer.*"] = "a new adapter"
    shapes = [tensors[name].shape for name in _HEAD if name in tensors]
    is_whole = shapes == [(config.vocab_size, config.hidden_size), (config.vocab_size,)]
    if not shapes and "Wav2Vec2ForCTC" not in (config.architectures or []):
        may_be_new["lm_head.*"] = "the checkpoint has no CTC head"
        print("A random head emits only blanks at first, often for over a thousand steps.")
    elif is_whole and old is None:
        weights.drop(tensors, "lm_head.", "no vocab.json says what its rows mean")
        may_be_new["lm_head.*"] = "a new vocabulary"
    elif is_whole and old is not None and tokens != old:
        old = checkpoint._as_trained or old
        new_head = head.transfer(tensors[_HEAD[0]], tensors[_HEAD[1]], tokens, old, texts)
        tensors.update(zip(_HEAD, new_head, strict=True))
        print("The new head starts from the old one: each token copies its nearest letter.")
    return loader.Fit(may_be_new)


def _open_saved(model: str, saved: warm_start.SavedStep, adapter: str) -> PretrainedWav2Vec2:
    opened = saved.open(model, open_checkpoint, adapter=saved.parameter("ADAPTER", ""))
    tokens = _saved_vocabulary(saved, opened.vocabulary)
    config = _config_for(opened.config, tokens, saved.parameter("SPEC_AUGMENT", False))
    config.architectures = ["Wav2Vec2ForCTC"]
    trained, asked = opened.adapter.name, adapters.choose(model, None, adapter).name
    choice = adapters.Selection(
        trained if asked.lower() in ("", trained.lower()) else asked, trained
    )
    config = adapters.configured(config, model, None, choice)
    return dataclasses.replace(opened, config=config, vocabulary=tokens, adapter=choice)


def _saved_vocabulary(saved: warm_start.SavedStep, known: Vocabulary | None) -> Vocabulary:
    """Return a checkpoint's tokens: the `known` or a new vocabulary's first, and then letters."""
    joined = saved.head("VOCABULARY", known and "".join(known.tokens))
    new = dataclasses.replace(
        vocabulary.build([]), ends_with_delimiter=known.ends_with_delimiter if known else None
    )
    start = known if known and joined.startswith("".join(known.tokens)) else new
    letters = joined.removeprefix("".join(start.tokens))
    return dataclasses.replace(start, tokens=(*start.tokens, *letters))


def _processor_settings(folder: Path) -> dict[str, Any]:
    settings, tokenizer = extractor_settings(folder), _settings(folder / "tokenizer_config.json")
    if refused := architecture.unsupported(tokenizer | settings, _PROCESSOR):
        raise InputError(
            f"The processor in {folder} has {architecture.listed(refused)}, but these notebooks "
            "turn waveforms at 16 kHz into words with spaces between them. Choose another MODEL."
        )
    return settings


def _settings(path: Path) -> dict[str, Any]:
    return json_files.read_object(path) if path.is_file() else {}
