"""Score generated text, as fractions, and list the classes that a classifier confuses."""

import ast
import itertools
import re
import string
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence

import pandas as pd
import regex
import sacrebleu

from common import scoring

__all__ = ["bleu_note", "code", "free_text", "most_confused", "squad"]

References = Sequence[Sequence[str]]  # For each row, every answer that counts as right.

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
# A character of the scripts that put no spaces between words, with its marks.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}ー]\p{M}*")
_NOT_LATIN = regex.compile(r"[\p{L}--\p{Latin}]|[¡¿«»„‹›]", regex.V1)
_NOT_ENGLISH = regex.compile(r"[\p{L}--\p{ASCII}]|[¡¿«»„‹›]", regex.V1)
_FOREIGN_ROWS = 0.05  # English text has a foreign name in fewer rows than this.


def squad_words(text: str) -> list[str]:
    """Return the words that SQuAD's rules compare: no case, ASCII punctuation or articles.

    Example:
        >>> squad_words("The  Eiffel Tower's top!")
        ['eiffel', 'towers', 'top']
    """
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def words_of_any_script(text: str) -> list[str]:
    """Return `squad_words` without any punctuation. Unspaced scripts go by character.

    Example:
        >>> words_of_any_script("«ঢাকা।» 北京。")
        ['ঢাকা', '北', '京']
    """
    text = unicodedata.normalize("NFC", text).replace("\u200b", " ")
    # The Tibetan and Ethiopic marks stand in place of a space.
    bare = regex.sub(r"\p{P}", "", regex.sub("[་፡]", " ", text))
    return squad_words(UNSPACED.sub(r" \g<0> ", bare))


def squad(references: References, predictions: Sequence[str]) -> dict[str, float]:
    """Return exact match and F1, each against a row's best reference.

    The rules are those of SQuAD 2.0 if any row's reference is the empty text, which means
    no answer, and otherwise those of 1.1. They differ only on answers that have no words.
    References that are not English are split by `words_of_any_script`.
    """
    is_english = _share_with(_NOT_ENGLISH, references) < _FOREIGN_ROWS
    split = squad_words if is_english else words_of_any_script
    version_2 = any(not any(answers) for answers in references)
    exact = overlap = 0.0
    for answers, prediction in zip(references, predictions, strict=True):
        said, wanted = split(prediction), [split(answer) for answer in answers]
        if version_2:
            wanted = [words for words in wanted if words] or [[]]
        exact += said in wanted
        if version_2 and wanted == [[]]:
            overlap += not said
        else:
            overlap += max(_f1(words, said) for words in wanted)
    return scoring.higher(exact_match=exact / len(predictions), f1=overlap / len(predictions))


def free_text(
    references: References, predictions: Sequence[str], *, whitespace: bool = False
) -> dict[str, float]:
    """Return exact match, to the character, and sacreBLEU's corpus BLEU and chrF."""
    streams = list(itertools.zip_longest(*references))
    pairs = zip(references, predictions, strict=True)
    chrf = sacrebleu.CHRF(whitespace=whitespace).corpus_score(predictions, streams)
    name = _bleu_tokenizer(references)
    bleu = sacrebleu.BLEU(force=True, tokenize=name, effective_order=name != "13a")
    return scoring.higher(
        exact_match=sum(said in answers for answers, said in pairs) / len(predictions),
        bleu=min(bleu.corpus_score(predictions, streams).score / 100, 1),
        chrf=chrf.score / 100,
    )


def bleu_note(references: References) -> str:
    """Return a sentence that names the tokenizer behind the BLEU of `free_text`."""
    return (
        f"bleu is sacreBLEU's, with its tokenizer {_bleu_tokenizer(references)}. It compares only "
        "with scores that use the same."
    )


def code(references: References, predictions: Sequence[str]) -> dict[str, float]:
    """Return the scores of `free_text`, with a chrF that sees indentation, and `parses`."""
    share = sum(map(parses, predictions)) / len(predictions)
    return free_text(references, predictions, whitespace=True) | scoring.higher(parses=share)


def parses(program: str) -> bool:
    """Return whether a text is Python, and not blank. Nothing is run.

    Example:
        >>> parses("print(1)"), parses("print(1"), parses(" ")
        (True, False, False)
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(ast.parse(program).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def most_confused(predictions: pd.DataFrame, count: int = 8) -> pd.DataFrame:
    """Return the commonest mistakes, with the share of the true class that each takes."""
    wrong = predictions[predictions["reference"] != predictions["prediction"]]
    table = wrong.groupby(["reference", "prediction"]).size().rename("rows").reset_index()
    sizes = predictions["reference"].value_counts()
    table["share"] = table["rows"] / sizes[table["reference"]].to_numpy()
    return table.sort_values("rows", ascending=False, kind="stable", ignore_index=True).head(count)


def _share_with(pattern: regex.Pattern[str], references: References) -> float:
    return sum(any(map(pattern.search, answers)) for answers in references) / len(references)


def _bleu_tokenizer(references: References) -> str:
    """Return the one of sacreBLEU's tokenizers that suits the references' script."""
    if _share_with(_NOT_LATIN, references) < _FOREIGN_ROWS:
        return "13a"
    text = "".join(answers[0] for answers in references)
    unspaced, chinese = len(UNSPACED.findall(text)), len(regex.findall(r"\p{Han}", text))
    return "intl" if unspaced < len(text) / 10 else "zh" if chinese > 0.9 * unspaced else "char"


def _f1(wanted: Sequence[str], said: Sequence[str]) -> float:
    shared = (Counter(wanted) & Counter(said)).total()
    return 2 * shared / (len(wanted) + len(said)) if shared else 0.0
