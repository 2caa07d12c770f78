"""Keep a language model and its tuned weights beside a speech model, and find them again.

The layout is that of transformers' `Wav2Vec2ProcessorWithLM`, which is pyctcdecode's.
"""

import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from common import hub, outputs, parameters, paths
from common.files import json_files
from common.speech import decoding, pretrained
from common.speech.model.wav2vec2 import Wav2Vec2ForCTC
from common.speech.ngram import ngrams
from common.speech.vocabulary import Vocabulary

__all__ = ["brought_by", "outputs_in", "weights", "write"]

NAME, WEIGHTS, _WORDS = "model", "attrs.json", "unigrams.txt"
_STAMP, FORMAT_VERSION = "decoder.json", 1  # pyctcdecode allows nothing of ours in its own files.
_PAD, _UNKNOWN = (re.compile(rf"[<\[]{name}[>\]]", re.IGNORECASE) for name in ("pad", "unk"))


def brought_by(checkpoints: Iterable[pretrained.PretrainedWav2Vec2]) -> str:
    """Return the folder of the first model that notebook 03 exported, or the empty text.

    Another publisher's language model is only mentioned, since it may be large, and need kenlm.
    """
    for each in checkpoints:
        if each.folder and (stamp := each.folder / _STAMP).is_file():
            version = json_files.read_object(stamp).get("format_version", 0)
            json_files.check_version(version, FORMAT_VERSION, stamp)
            print(f"{each.name} brings its own language model.")
            return str(each.folder / hub.LANGUAGE_MODEL)
        if each.folder and (each.folder / "alphabet.json").is_file():
            print(f"{each.name} was published with a language model. To use it, set LM to it too.")
    return ""


def weights(
    lm_path: Path | None,
    weight: float | None,
    bonus: float | None,
    fallbacks: tuple[float, float] = (0, 0),
) -> tuple[float, float]:
    """Return `weight` and `bonus`. For None, take the one stored with `LM`, or its fallback."""
    path = lm_path and lm_path.with_name(WEIGHTS)
    stored = json_files.read_object(path, "LM") if path and path.is_file() else {}

    def choose(name: str, key: str, given: float | None, fallback: float) -> float:
        if given is not None or key not in stored:
            return fallback if given is None else given
        value = parameters.convert(f"{path} (LM): {key}", stored[key], float)
        print(f"{name} is {value}, as stored with the language model.")
        return value

    return (
        choose("LM_WEIGHT", "alpha", weight, fallbacks[0]),
        choose("WORD_BONUS", "beta", bonus, fallbacks[1]),
    )


def outputs_in(output_dir: paths.PathLike, inputs: Sequence[str]) -> list[str]:
    """Return `["model"]` if this run may replace that folder of `output_dir`, or else `[]`."""
    folder = outputs.place(output_dir).resolve() / NAME
    is_ours = NAME in paths.output_names(folder.parent) and (folder / _STAMP).is_file()
    read = (Path(each).expanduser().resolve() for each in paths.as_list(inputs))
    is_read = any(path == folder.parent or path.is_relative_to(folder) for path in read)
    return [NAME] if not folder.exists() or (is_ours and not is_read) else []


def write(
    folder: Path,
    model: Wav2Vec2ForCTC | None,
    normalises: bool,
    search: decoding.BeamSearch,
    weight: float,
    bonus: float,
) -> None:
    """Write `folder/model`. Without a `model`, as for an ensemble, it serves only as `LM`."""
    with outputs.replacing(folder / NAME) as partial:
        (inner := partial / hub.LANGUAGE_MODEL).mkdir(parents=True)
        if model:
            pretrained.export(model, search.tokens, normalises, partial)
            _mark_feature_extractor(partial)
        alphabet = {"labels": _labels(search.tokens), "is_bpe": False}
        outputs.write_json(partial / "alphabet.json", alphabet)
        outputs.write_json(partial / _STAMP, {"format_version": FORMAT_VERSION})
        stored = {"alpha": float(weight), "beta": float(bonus)}
        outputs.write_json(
            inner / WEIGHTS, stored | {"unk_score_offset": -10.0, "score_boundary": True}
        )
        _copy(search, inner)
    uses = "MODEL or as LM" if model else "LM"
    print(f"Exported {folder / NAME}, with the language model and its weights. Give it as {uses}.")


def _mark_feature_extractor(folder: Path) -> None:
    """Have transformers' pipeline look for the language model.

    The processor keeps its plain class, so that `AutoProcessor` loads it without pyctcdecode.
    """
    for name in ("preprocessor_config.json", "processor_config.json"):
        settings = json_files.read_object(folder / name)
        settings.get("feature_extractor", settings)["processor_class"] = "Wav2Vec2ProcessorWithLM"
        outputs.write_json(folder / name, settings)


def _copy(search: decoding.BeamSearch, folder: Path) -> None:
    name = "lm.bin" if ngrams.is_binary(search.path) else "lm.arpa"
    with ngrams.open_unzipped(search.path) as source, (folder / name).open("wb") as target:
        shutil.copyfileobj(source, target)
    if not search.words and (listed := search.path.with_name(_WORDS)).is_file():
        shutil.copyfile(listed, folder / _WORDS)  # A binary does not list its words.
    else:
        (folder / _WORDS).write_text("".join(f"{word}\n" for word in search.words), "utf-8")


def _labels(tokens: Vocabulary) -> list[str]:
    """Return the tokens as pyctcdecode names them. It takes the empty one for the blank."""
    blank = tokens.tokens[tokens.blank_id]
    # Where the blank is not the padding, as in fairseq, the two swap names.
    names = [blank if _PAD.fullmatch(token) else token for token in tokens.tokens]
    names[tokens.blank_id] = ""
    return ["⁇" if _UNKNOWN.fullmatch(n) else " " if n == tokens.delimiter else n for n in names]
