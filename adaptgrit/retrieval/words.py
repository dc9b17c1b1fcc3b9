"""Splits a text, in any script, into the words that keyword search and the comparison of texts work on."""

import re
import sys
import unicodedata

import regex

# Character sets, for patterns that are compiled with `regex.V1`. These scripts put no spaces between words.
IDEOGRAPHS = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]&&[\p{L}\p{Nl}]]"
UNSPACED_LETTERS = r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&\p{L}]"
UNSPACED = rf"[{IDEOGRAPHS}{UNSPACED_LETTERS}]"
# A character that goes on with the word before it.
WORD_PART = rf"[[\p{{L}}\p{{M}}\p{{N}}_]--{UNSPACED}]"

_ASCII_WORD = re.compile(r"\w+")
_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|{WORD_PART}+", regex.V1)
# Korean has spaces, but joins particles to its words.
_RUN_OF_SYLLABLES = regex.compile(rf"(?:[{UNSPACED}\p{{Hangul}}]\p{{M}}*){{2,}}", regex.V1)
_SYLLABLE = regex.compile(r"\P{M}\p{M}*")
_ONLY_A_LETTER = regex.compile(UNSPACED_LETTERS, regex.V1)
# What writers are free to leave out: invisible characters, trade marks, and the vowel marks of Arabic and Hebrew.
_OPTIONAL = regex.compile(r"[\p{Cf}\p{Variation_Selector}™℠\u0640[\p{Mn}&&[\u0590-\u06ff]]]+", regex.V1)
# NFKC would run these into what stands before them, and turn 10⁶ into 106.
_RAISED = regex.compile(r"(?<=[\d\p{L})])[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_BEFORE_FRACTION = regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞₀-₉])")
_SAME_SIGNS = str.maketrans(
    dict.fromkeys("\u2010\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | {"\u2044": "/", "\u066b": ".", "\u066c": ",", "\u066a": "%", "\u060c": ",", "\u3001": ","}
)
# Letters that writers of Turkish, Russian, Greek, Arabic and Persian type for each other, and the dot of a folded İ.
_ALIKE_IN_SEARCH = str.maketrans("ıёάέήίόύώأإآکیى", "iеαεηιουωاااكيي", "\u0307")  # noqa: RUF001
# Arabic joins its article to a word. A Korean word of one syllable makes no pair of its own before a particle.
_JOINED_WORD = regex.compile(r"(?|ال(\p{Arabic}{3,})|(\p{Hangul})(?:[은는이가을를에의도와과로]|에서|으로))")
_OTHER_DIGIT = regex.compile(r"[\p{Nd}--0-9]", regex.V1)


def plain_spelling(text: str) -> str:
    """Return the text with one spelling for each character that has several, such as full-width letters and digits."""
    if text.isascii():
        return text
    text = _BEFORE_FRACTION.sub(" ", _RAISED.sub(r"^\g<0>", _OPTIONAL.sub("", text)))
    text = unicodedata.normalize("NFKC", text).translate(_SAME_SIGNS)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def split_words(text: str) -> list[str]:
    """Return the text's case-folded words. In a script without spaces, each character stands for a word."""
    return (_ASCII_WORD if text.isascii() else _WORD).findall(plain_spelling(text).casefold())


def search_terms(text: str) -> list[str]:
    """Return the words, and each two neighbouring characters where spaces do not show the words.

    They are interned, so that a corpus takes a pointer for each and not a string.
    """
    terms = split_words(text)
    if not text.isascii():
        # An ideograph means something alone, and a letter of Thai does not.
        terms = [term.translate(_ALIKE_IN_SEARCH) for term in terms if not _ONLY_A_LETTER.match(term)]
        terms += [joined[1] for term in terms if (joined := _JOINED_WORD.fullmatch(term))]
        for run in _RUN_OF_SYLLABLES.findall(plain_spelling(text)):
            syllables = _SYLLABLE.findall(run)
            terms += map(str.__add__, syllables, syllables[1:])
    return [*map(sys.intern, terms)]
