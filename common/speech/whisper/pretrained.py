"""Build Whisper from a Hugging Face folder, and write it back as one."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from common import hub, parameters, paths, progress, warm_start
from common.errors import InputError
from common.files import json_files
from common.hub.tensor_files import Tensors
from common.models import architecture, loader
from common.speech import audio
from common.speech import pretrained as ctc_pretrained
from common.speech.model import whisper
from common.speech.model.whisper import Whisper
from common.speech.whisper import compact, tokenizer
from common.speech.whisper.tokenizer import Tokenizer

FEWEST_WORDS = 500  # To learn a vocabulary from.
_SAMPLE = 20_000  # Texts on which to measure a tokenizer.
_NEW_ROWS = "embedding/new_rows"
# Older configs hold these, which would overrule an export's generation config.
_FOR_GENERATION = ("forced_decoder_ids", "max_length", "num_beams")


@dataclass(frozen=True, kw_only=True)
class PretrainedWhisper(loader.Checkpoint):
    """A checkpoint with its tokenizer.

    Attributes:
        alignment_heads: The block and the number of each decoder head that follows the speech.
    """

    tokenizer: Tokenizer
    alignment_heads: Sequence[Sequence[int]]

    def rebuild(self, source: warm_start.BaseModel, **options: Any) -> Whisper:
        """Build the model as the `saved` step's run did."""
        first = open_checkpoint(source.model, pretrained=source.pretrained)
        end, added = self.tokenizer.end, self.saved.shapes.get(_NEW_ROWS, (0,))[0]
        chosen = dataclasses.replace(self.tokenizer, new_tokens=range(end - added, end))
        return build_model(first, chosen, **options)


def is_whisper(models: paths.Sources) -> bool:
    """Return whether `MODEL` is a Whisper. A list of several may hold none."""
    names = [name for name in paths.as_list(models) if name != "tiny"]
    whispers = list(filter(_is_whisper, names))
    if whispers and len(paths.as_list(models)) > 1:
        raise InputError(
            f"{whispers[0]} is a Whisper, and only CTC models can be averaged. Set MODEL to one."
        )
    return bool(whispers)


def refuse_unused(
    settings: Mapping[str, Any],
    is_whisper: bool,
    for_ctc: Mapping[str, Any],
    for_whisper: Mapping[str, Any],
) -> None:
    """Stop if a parameter has been set that only the other kind of model would use.

    Args:
        for_ctc: The parameters of CTC models, with their defaults. `for_whisper` has Whisper's.
    """
    kind, unused = ("a Whisper", for_ctc) if is_whisper else ("a CTC model", for_whisper)
    if changed := [name for name, default in unused.items() if settings[name] != default]:
        lines = "".join(f"\n{name} = {unused[name]!r}" for name in changed)
        raise InputError(
            f"MODEL is {kind}, which has no use for {' or '.join(changed)}. Choose another MODEL, "
            f"or set{lines}"
        )


def open_checkpoint(model: paths.Sources, *, pretrained: bool = True) -> PretrainedWhisper:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config, and the tokenizer if there is one.
    """
    (name,) = paths.as_list(model) or [""]
    if saved := warm_start.find(name, pretrained=pretrained):
        return _open_saved(name, saved)
    elsewhere = {"wav2vec2": "02_wav2vec2_ctc"}
    opened = loader.open_model(name, [Whisper], pretrained=pretrained, elsewhere=elsewhere)
    folder, config = opened.files, opened.config
    settings = loader.generation_settings(folder)[1] if folder else {}
    if folder and (pretrained or any((folder / file).is_file() for file in tokenizer.FILES)):
        _check_processor(folder, config)
        loaded = tokenizer.load(folder, config, settings)
    else:
        loaded = tokenizer.for_tiny(config)
    every = list(np.ndindex(config.decoder_layers, config.decoder_attention_heads))
    # A distilled model may still list its teacher's heads.
    heads = list(map(tuple, settings.get("alignment_heads") or ()))
    heads = heads if heads and set(heads) <= set(every) else every[len(every) // 2 :]
    return PretrainedWhisper(**vars(opened), tokenizer=loaded, alignment_heads=heads)


@progress.waiting("Choosing the tokenizer")
def choose_tokenizer(
    checkpoint: PretrainedWhisper, language: str, texts: Sequence[str] = (), choice: str = "auto"
) -> Tokenizer:
    """Return the checkpoint's tokenizer with a prompt for `language`, or a compact one.

    Args:
        texts: The transcripts to train on. With none, the model writes as it was published.
        choice: `auto` learns new tokens if most of the old ones are parts of characters, and
            there are 500 words to learn from. `checkpoint` and `new` overrule it.
    """
    choice = parameters.one_of("TOKENIZER", choice, ["auto", "checkpoint", "new"])
    own, texts = checkpoint.tokenizer.for_language(language), list(texts)
    if not texts:
        if choice == "new":
            raise InputError("New tokens have to be trained. Set STEPS, or TOKENIZER='auto'.")
        return own
    own, sample = own.for_training(), texts[:: len(texts) // _SAMPLE + 1]
    words = max(sum(len(text.split()) for text in sample), 1)

    def rate(chosen: Tokenizer) -> str:
        return f"{sum(map(len, chosen.encode(sample))) / words:.1f} tokens a word"

    share = compact.byte_share(own, sample)
    print(f"The checkpoint's tokenizer takes {rate(own)}, and {share:.0%} are parts of characters.")
    if choice == "checkpoint" or (choice == "auto" and share <= 0.5):
        return own
    # A script without spaces has a word in every few letters.
    if choice == "auto" and max(words, sum(map(len, sample)) // 8) < FEWEST_WORDS:
        print(f"It is kept, since a better one needs {FEWEST_WORDS:,} words to learn from.")
        return own
    new = compact.for_texts(own, texts)
    print(f"With {len(new.new_tokens):,} tokens learned from the text, it takes {rate(new)}.")
    return new


def build_model(
    checkpoint: PretrainedWhisper,
    chosen: Tokenizer,
    *,
    dropout: float | None = None,
    spec_augment: bool = False,
    seed: int = 0,
    lora_rank: int = 0,
    will_train: bool = False,
) -> Whisper:
    """Return the checkpoint's model, with the prompt and the tokens of `chosen`.

    Args:
        dropout: One rate for every dropout layer. None keeps the checkpoint's.
        spec_augment: Whether to mask spans of the spectrogram in training, at the config's rates.
        lora_rank: If not 0, freeze the model, and train updates of this rank to its dense
            layers, and the embeddings of any new tokens.
        will_train: Whether a device needs room for gradients and an optimizer too.
    """
    config = copy.deepcopy(checkpoint.config)
    for name in _FOR_GENERATION:
        vars(config).pop(name, None)
    config.suppress_tokens = config.begin_suppress_tokens = None
    config.bos_token_id = config.eos_token_id = config.pad_token_id = chosen.end
    config.decoder_start_token_id, config.apply_spec_augment = chosen.prompt[0], spec_augment
    if spec_augment and not (config.mask_time_prob or config.mask_feature_prob):
        config.mask_time_prob = transformers.WhisperConfig().mask_time_prob

    def fit(tensors: Tensors) -> loader.Fit:
        loader.untie(tensors, whisper.EMBEDDINGS, [whisper.HEAD])
        table = tensors.get(whisper.EMBEDDINGS) if chosen.new_tokens else None
        if table is not None and len(table) == config.vocab_size:
            tensors[whisper.EMBEDDINGS] = compact.first_rows(table, checkpoint.tokenizer, chosen)
            print("Each new token starts at the mean of the old ones that spelt it.")
        return loader.Fit()

    return loader.build(
        checkpoint,
        config,
        fit,
        dropout=dropout,
        seed=seed,
        lora_rank=lora_rank,
        will_train=will_train,
        prompt=chosen.prompt,
        new_tokens=chosen.new_tokens,
    )


def export(model: Whisper, checkpoint: PretrainedWhisper, chosen: Tokenizer, folder: Path) -> None:
    """Write a folder from which transformers' `pipeline` transcribes as validation does."""
    # Unless it is told, `pipeline` takes five beams. In transformers 5.15 it looks only here.
    for_pipeline = {"automatic-speech-recognition": {"num_beams": 1}}
    loader.export(model, folder, task_specific_params=for_pipeline)
    settings = chosen.generation_settings()
    heads = [list(head) for head in checkpoint.alignment_heads]
    generation = transformers.GenerationConfig(num_beams=1, alignment_heads=heads, **settings)
    generation.save_pretrained(folder)

    inner = copy.deepcopy(chosen.inner)
    prefix = {"language": settings.get("language"), "task": settings.get("task")}
    inner.set_prefix_tokens(**prefix)
    inner.init_kwargs |= prefix
    inner.clean_up_tokenization_spaces = False
    seconds = whisper.window_samples(model.config) // audio.SAMPLE_RATE
    extractor = transformers.WhisperFeatureExtractor(
        model.config.num_mel_bins, chunk_length=seconds
    )
    transformers.WhisperProcessor(extractor, inner).save_pretrained(folder)
    extractor.save_pretrained(folder)  # preprocessor_config.json, for transformers 4.


def load_export(folder: Path) -> Whisper:
    """Return the model that `export` wrote, from the folder's files alone."""
    checkpoint = open_checkpoint(str(folder))
    return build_model(checkpoint, checkpoint.tokenizer)


def _is_whisper(name: str) -> bool:
    if saved := warm_start.find(name):
        return "the prompt" in saved.identity
    config = json_files.read_object(hub.locate(name, with_weights=False) / "config.json")
    return config.get("model_type") in Whisper.model_types


def _open_saved(name: str, saved: warm_start.SavedStep) -> PretrainedWhisper:
    opened = saved.open(name, open_checkpoint)
    if _NEW_ROWS in saved.shapes and not saved.export:
        raise InputError(
            f"{saved.path} was trained with new tokens, which only its run's model/ holds. Set "
            "MODEL to a checkpoint that lies in that run's OUTPUT_DIR. If the run stopped before "
            "it wrote model/, continue it first, with RESUME_FROM."
        )
    saved.head("TOKENIZER", opened.tokenizer.fingerprint().checksum)
    own, prompt = opened.tokenizer.for_training(), saved.parameter("the prompt", ())
    for code in (code for code, number in own.language_ids.items() if number in prompt):
        own = own.for_language(code)
    return dataclasses.replace(opened, tokenizer=own)


def _check_processor(folder: Path, config: Any) -> None:
    computed = {
        "sampling_rate": [audio.SAMPLE_RATE],
        "feature_size": [config.num_mel_bins],
        "hop_length": [whisper.HOP],
        "n_fft": [whisper.SPAN],
        "chunk_length": [whisper.window_samples(config) / audio.SAMPLE_RATE],
        "padding_side": ["right"],
        "padding_value": [0],
    }
    if refused := architecture.unsupported(ctc_pretrained.extractor_settings(folder), computed):
        raise InputError(
            f"The processor in {folder} has {architecture.listed(refused)}, which is not the "
            "spectrogram that its config.json describes. Choose another MODEL."
        )
