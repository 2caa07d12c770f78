"""Decide which language a corpus is in, and stop if its text says otherwise."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import babel.core
import regex

from common.errors import InputError

__all__ = ["choose"]

UNDETERMINED = "und"
_SAMPLE = 20_000
_WITH_SCRIPT = re.compile(r"[a-z]{2,3}[-_][a-z]{4}\b", re.IGNORECASE)
_NAMES = {"bengali": "bn", "farsi": "fa"}  # Beside the English names that Unicode's CLDR gives.
# The writing systems that are several of Unicode's scripts.
_SCRIPTS = {"Hans": "Hani", "Hant": "Hani", "Jpan": "Hani Hira Kana", "Kore": "Hang Hani"}
_OTHER_SCRIPTS = {
    "sr": "Latn",
    "kk": "Latn",
    "uz": "Cyrl",
    "az": "Cyrl",
    "pa": "Arab",
    "ku": "Arab",
}
# Assamese and Manipuri have these two letters. In Bengali they are rare typing mistakes.
_NOT_BENGALI, _MOST_MISTYPED = "ৰৱ", 0.005


def choose(
    language: str,
    sentences: Sequence[str],
    stated: Mapping[str, Iterable[str]] | None = None,
    *,
    check: bool = True,
) -> str:
    """Return the code of the corpus's language, or `und` for undetermined, and say why.

    Args:
        language: A code, an English name, or `auto`. A code with its script, such as `hi-Latn`,
            is never doubted, and nor is `und`.
        stated: For `auto`, the codes that each source gives, such as the records or a table's
            column. The first source that gives just one decides. Without one, only Bengali is
            recognised.
        check: Stop if the text speaks against the language, whose rules would then misspell it.
    """
    letters = _letters(sentences)
    if is_given := language.strip().lower() not in ("", "auto"):
        chosen, reason = code_of(language), "as LANGUAGE says"
    else:
        given = {name: set(map(code_of, set(own))) for name, own in (stated or {}).items()}
        known = ((name, codes - {UNDETERMINED}) for name, codes in given.items())
        found = [(min(codes), f"from {name}") for name, codes in known if len(codes) == 1]
        if is_evidently_bengali(letters):
            found.append(("bn", "from the letters of the text"))
        chosen, reason = found[0] if found else (UNDETERMINED, "so Unicode's general rules apply")
    print(f"Language: {_shown(chosen)}, {reason}.")
    is_settled = is_given and (chosen == UNDETERMINED or _WITH_SCRIPT.match(language.strip()))
    if check and not is_settled and (doubt := _doubt(chosen, letters, is_given)):
        raise InputError(doubt)
    return chosen


@functools.cache
def code_of(language: str) -> str:
    """Return the plain code of a language's tag or English name.

    Example:
        >>> [code_of(name) for name in ("bn-BD", "TUR", "Hindi", "")]
        ['bn', 'tr', 'hi', 'und']
    """
    name = language.strip().lower()
    code = re.split("[-_]", name)[0]
    if code not in _english_names():
        named = {english.lower(): own for own, english in _english_names().items()} | _NAMES
        code = named.get(name) or babel.core.get_global("language_aliases").get(code, code)
    return code.partition("_")[0] or UNDETERMINED


def is_evidently_bengali(letters: Counter[str]) -> bool:
    """Return whether counted letters are mostly of the Bengali script, and not as Assamese is."""
    own = _count_in("Beng", letters)
    foreign = sum(letters[letter] for letter in _NOT_BENGALI)
    return own > letters.total() / 2 and foreign <= _MOST_MISTYPED * own


def _letters(sentences: Sequence[str]) -> Counter[str]:
    counts = Counter("".join(sentences[:: len(sentences) // _SAMPLE + 1]))
    return Counter({each: n for each, n in counts.items() if regex.match(r"[\p{L}\p{M}]", each)})


def _count_in(scripts: str, letters: Counter[str]) -> int:
    classes = "".join(rf"\p{{Script_Extensions={script}}}" for script in scripts.split())
    return sum(count for letter, count in letters.items() if regex.match(f"[{classes}]", letter))


@functools.cache
def _english_names() -> dict[str, str]:
    return dict(babel.core.Locale("en").languages)


def _shown(code: str) -> str:
    name = "undetermined" if code == UNDETERMINED else _english_names().get(code, "unknown")
    return f"{code} ({'Bengali' if code == 'bn' else name})"


def _doubt(code: str, letters: Counter[str], is_given: bool) -> str:
    """Return what speaks against the language `code`, if anything does, and how to settle it."""
    likely, total = babel.core.get_global("likely_subtags").get(code, ""), letters.total()
    if is_given and not likely:
        return (
            f"{code!r} is not a known language. Check LANGUAGE, or set LANGUAGE='und' for the "
            "general rules, which suit most languages."
        )
    if code == UNDETERMINED and letters["ı"] + letters["İ"] > total / 200:
        return (
            "The text has ı or İ, as Turkish does, whose I and i change case in their own way. Set "
            "LANGUAGE to its code, such as LANGUAGE='tr', or LANGUAGE='und' for the general rules."
        )
    if code == UNDETERMINED or not (likely and total):
        return ""
    script = likely.split("_")[1]
    share = _count_in(f"{_SCRIPTS.get(script, script)} {_OTHER_SCRIPTS.get(code, '')}", letters)
    if share <= total / 2:
        return (
            f"Only {share / total:.0%} of the text's letters are in the script of {_shown(code)}. "
            f"The commonest are {' '.join(letter for letter, _ in letters.most_common(5))}. Set "
            f"LANGUAGE to the text's language. If it is {code} in another script, name that too, "
            f"as in LANGUAGE='{code}-{'Cyrl' if script == 'Latn' else 'Latn'}'."
        )
    if code == "bn" and not is_evidently_bengali(letters):
        return (
            "The text often has ৰ or ৱ, as Assamese does, which Bengali's rules rewrite. Set "
            "LANGUAGE='as', or if it is Bengali all the same, LANGUAGE='bn-Beng'."
        )
    return ""
