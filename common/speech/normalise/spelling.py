"""Write each mark one way, by the rules of Unicode and of the language.

The classes of characters are Unicode's: its word-break properties say which marks lie inside a
word, and its special casing rules give Turkish and Azerbaijani their two kinds of i.
"""

import unicodedata

import regex

DANDA, OKINA = "।", "ʻ"
_NOISES = (
    "noise|laugh|cough|music|applause|inaudible|unintelligible|silence|breath|sigh|sneeze|crosstalk"
)
# Round brackets and stars also hold words that are spoken, so there only known noises count.
NOISE_TAG = regex.compile(
    r"\[+[^\[\]\s]+(?: [^\[\]\s]+){0,2}\]+|\{[^{}\s]+(?: [^{}\s]+){0,2}\}"
    r"|</?\p{L}[^<>\s]*(?: [^<>\s]+){0,2}>|\+\+\w+\+\+"
    rf"|(?:\(+|\*)(?:\w+ )?(?:{_NOISES})(?:e?s|ing|ter)?(?:\)+|\*)",
    regex.IGNORECASE,
)
# Only in a text that holds one of these can `unified` treat a word by what lies past a space.
SPANS_WORDS = r"[\[{<(*‘|]"
# Catalan's middle dot and Hebrew's gershayim are part of a word's spelling, as an apostrophe is.
SPELLED_MARKS = ("l·", "״")
# All the punctuation that does not end a word.
_IN_WORD = regex.compile(r"[[\p{WB=ALetter}\p{WB=MidLetter}]&&\p{P}--[:︓﹕：·]]", regex.V1)
_LETTER = r"[\p{L}\p{M}]"
# The punctuation that is read out as a word.
SPOKEN_MARKS = "%‰٪％&＆@＠#§"
# What a speaker says: letters, numerals, currencies and arithmetic, but no arrows or emoji. The
# replacement character stands for a letter that was lost.
SPOKEN = regex.compile(
    rf"[[\p{{L}}\p{{M}}\p{{N}}\p{{Sc}}\p{{Sm}}{SPOKEN_MARKS}°℃℉№\ufffd]"
    r"--[|｜~～<>\p{Block=Arrows}\p{Variation_Selector}]]",
    regex.V1,
)
_TYPED_DANDA = regex.compile(
    r"(?<=[\p{Bengali}\p{Devanagari}\p{Gurmukhi}\p{Oriya}] ?\|?)\||(?<!\p{N})৷"
)
# Each way of typing a mark, and what it becomes.
_MARKS = [
    (regex.compile(pattern, regex.V1), mark)
    for pattern, mark in [
        (r"(?<!\w)‘([^‘]*?)’(?!\w)", r"“\1”"),  # Quotation marks, and no apostrophes.
        (rf"[’ʼ＇׳՚]|(?<={_LETTER})[‘‛`´′ʹ](?=\p{{L}})", "'"),
        (r"(?<=\p{Hebrew})(?:[\"”“]|'')(?=\p{Hebrew})", "״"),
        (r"(?<=[lL])[‧•∙⋅・](?=[lL])", "·"),
        ("ŀ", "l·"),
        ("Ŀ", "L·"),
        ("[‐‑]", "-"),
        ("\u200b", " "),  # The zero-width space, which parts words in Thai and Khmer.
        ("\u0640", ""),  # The tatweel, which only stretches an Arabic word.
        # A symbol is not spoken as a letter, so the words on either side of it are two.
        (rf"(?<={_LETTER})([\p{{S}}--[|\ufffd]]+)(?=\p{{L}})", r" \1 "),
    ]
]
_OWN_MARKS = {
    "ca": [(regex.compile(r"(?<=[aeiouàèéíòóúAEIOU][lL])\.(?=l[aeiouàèéíòóú]|L[AEIOU]{2})"), "·")],
    "fi": [(regex.compile(r"(?<=\w):(?=\p{Ll})"), "")],
    "sv": [(regex.compile(r"(?<=\w):(?=\p{Ll})"), "")],
}
# Letters that older keyboards lacked, and that are typed as their lookalikes.
_OWN_LETTERS = {"ro": str.maketrans("şţŞŢ", "șțȘȚ"), "fa": str.maketrans("يك", "یک")}
_DOTLESS_I = ("tr", "az")
# A stop with no space after it. Those of Chinese and Japanese take none.
_UNSPACED_STOP = regex.compile(
    rf"(?<={_LETTER}\p{{P}}*)([\p{{Terminal_Punctuation}}--[\p{{ea=W}}\p{{ea=F}}]])(?=\p{{L}})",
    regex.V1,
)


def without_tags(text: str) -> str:
    """Return `text` with a space in place of each noise tag.

    Example:
        >>> without_tags("a [noise] b <unk> (laughs) (c)").split()
        ['a', 'b', '(c)']
    """
    return NOISE_TAG.sub(" ", text)


def with_dandas(text: str) -> str:
    """Return `text` with a danda for each bar, or Bengali currency sign, that stands for one."""
    return _TYPED_DANDA.sub(DANDA, text)


def unified(text: str, language: str, *, keeps_okina: bool = False) -> str:
    """Return a transcript with one form of each mark, and a space after each stop.

    Args:
        keeps_okina: Tell the turned comma of Uzbek and Hawaiian from an apostrophe.

    Example:
        >>> unified("пʼять,сім’я", "uk")
        "п'ять, сім'я"
    """
    text = with_dandas(unicodedata.normalize("NFC", without_tags(text)))
    for pattern, mark in _MARKS + _OWN_MARKS.get(language, []):
        text = pattern.sub(mark, text)
    if not keeps_okina:
        text = text.replace(OKINA, "'")
    elif language == "uz":
        text = regex.sub("(?<=[oOgG])'", OKINA, text)
    if language in _OWN_LETTERS:
        text = text.translate(_OWN_LETTERS[language])
    return _UNSPACED_STOP.sub(r"\1 ", text)


def lies_in_word(mark: str, before: str) -> bool:
    """Return whether punctuation that comes after the text `before` leaves its word whole."""
    if mark == "·":  # Catalan's l·l. Greek ends a clause with the same dot.
        return before[-1:] in ("l", "L")
    return mark == "'" or bool(_IN_WORD.match(mark))


def lower(text: str, language: str) -> str:
    """Return `text` in lower case.

    Example:
        >>> lower("Işık İzmir", "tr"), lower("I", "en")
        ('ışık izmir', 'i')
    """
    text = text.replace("I", "ı") if language in _DOTLESS_I else text
    return text.replace("İ", "i").lower()


def upper(text: str, language: str) -> str:
    """Return `text` in upper case."""
    return (text.replace("i", "İ") if language in _DOTLESS_I else text).upper()
