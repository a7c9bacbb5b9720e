"""Splits an answer into the words and numbers that `matching.py` compares."""

import unicodedata
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import regex

_DASHES = "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}"
# Full-width letters, digits and signs become ASCII. The full-width comma stays, since it separates
# the items of a list and never thousands. NFKC would also turn 10² into 102.
_ASCII_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if code != 0xFF0C}
_ASCII_FORMS |= {ord(dash): ord("-") for dash in _DASHES}
_ASCII_FORMS |= {ord("\N{RIGHT SINGLE QUOTATION MARK}"): ord("'")}

# In these scripts no space marks the end of a word, so each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_LETTER_OR_DIGIT = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_THOUSANDS_MARK = r"(?:,|\{,\}|[\u00a0\u2009\u202f]|[ ](?=0))"  # the second is LaTeX's

_NUMBER = regex.compile(
    rf"""
    (?<! {_LETTER_OR_DIGIT} | \. | [0-9], ) (?= \.?[0-9] )
    (?P<whole> [1-9][0-9]{{0,2}} (?: {_THOUSANDS_MARK} [0-9]{{3}} )+ | [0-9]* )
    (?: \. (?P<fraction> [0-9]+ ) )?
    (?! [.,]?[0-9] )
    """,
    regex.VERBOSE | regex.VERSION1,
)
_TERM = regex.compile(
    rf"""
    (?P<word>
        (?: [\p{{Lu}}\p{{Ll}}] \. ){{2,}}                    # U.S.A.
      | [零〇一二三四五六七八九十百千万萬亿億两]+            # 十三 is not 三
      | (?: (?<! [)\]}}%] ) - (?= [0-9] )                    # a sign, and not a subtraction
          | (?<! [^\s=($] ) - (?= \p{{L}} \b )               # -x
          | (?: (?<! [^\s=($] ) - )? \\                      # \pi and -\pi
        )?
        {_LETTER_OR_DIGIT}+
        (?:
            (?: [-_] | '(?![sS]\b) | (?<=[0-9]) [.,:/^]-? (?=[0-9]) )  # non-toxic, can't, 1/2
            {_LETTER_OR_DIGIT}+
        )*
        (?: [+\#]++ (?! {_LETTER_OR_DIGIT} ) )?              # C++
        (?: (?<= \b[A-D] ) - (?= [\s.,] | $ ) )?             # the grade A-
        (?: (?<=[0-9]) [百千万萬亿億]+ )?                    # 5万 is not 5
      | [{_UNSPACED}]
      | \p{{Sm}}                                             # x < 5 is not x > 5
    )
    | \S
    """,
    regex.VERBOSE | regex.VERSION1,
)
# "A is right" and "No it is not" give an answer and then go on, so those words do not count.
_AFTER_AN_ANSWER = (
    "is|was|would|seems|because|since|as|but|the|there|this|that|I|you|he|she|it|we|they"
)
_LEADS_A_PHRASE = regex.compile(rf"""(?i) +["“*]*(?:(?!(?:{_AFTER_AN_ANSWER})\b)\w|\p{{Sc}})""")
_STARTS_A_SENTENCE = regex.compile(r"""(?<=(?:^|[.!?:\n])[\s"“*]*)""")

_ARTICLES = {"a", "an", "the"}
_NEGATIONS = ("not", "never", "cannot", "不", "没", "沒")


class Term(NamedTuple):
    text: str
    is_word: bool  # Punctuation is not.
    is_negated: bool  # "Paris" in "not Paris" is.
    # "A", "I" and "no" can be whole answers, but not in "A dog", "I think" and "no idea".
    is_function_word: bool

    @property
    def is_article(self) -> bool:
        return self.text in _ARTICLES and (self.text != "a" or self.is_function_word)


def names_a_version(reference: str) -> bool:
    """In "Python 3.10" and "Section 2.10", the last zero counts."""
    return bool(regex.search(r"\p{L} ?[0-9]+\.[0-9]", reference))


def normalize(text: str, keep_zeros: bool) -> str:
    """Spells each number in one way: 1,000.50 becomes 1000.5, and "minus .5" becomes -0.5."""
    text = unicodedata.normalize("NFC", text).translate(_ASCII_FORMS).strip()
    text = _NUMBER.sub(partial(_plain_number, keep_zeros), text)
    text = regex.sub(r"(?i)(?<=[0-9]) (?=(?:thousand|[mb]illion|trillion)\b)", "", text)
    text = regex.sub(r"\\sqrt\{(\w+)\}|√(\w+)", r"\\sqrt\1\2", text)
    text = regex.sub(r"\\[dt]?frac\{(-?\w+)\}\{(\w+)\}", r"\1/\2", text)
    text = regex.sub(r"(?<![\w)] ?)-\(([0-9./]+)\)", r"-\1", text)
    text = regex.sub(r"(?i)(?<![0-9] )\b(?:minus|negative) (?=\p{Sc}?[0-9])", "-", text)
    text = regex.sub(r"-(\p{Sc})(?=[0-9])", r"\1-", text)
    return regex.sub(r"^\+(?=[0-9])", "", text)


def split_terms(text: str, keep_zeros: bool) -> Iterator[Term]:
    is_negated = False
    for match in _TERM.finditer(normalize(text, keep_zeros)):
        term = Term(match[0].casefold(), bool(match["word"]), is_negated, _is_function_word(match))
        yield term
        if term.text in _NEGATIONS or term.text.endswith("n't"):
            is_negated = True
        elif not (term.is_article or term.text in ("是", "*", '"', "“")):
            is_negated = False


def _plain_number(keep_zeros: bool, match: regex.Match[str]) -> str:
    whole = regex.sub("[^0-9]", "", match["whole"]) or "0"
    fraction = (match["fraction"] or "").rstrip("" if keep_zeros else "0")
    return f"{whole}.{fraction}" if fraction else whole


def _is_function_word(match: regex.Match[str]) -> bool:
    if match[0].casefold() not in ("a", "i", "no"):
        return False
    if match[0] == "a" and regex.match(r" +\(\p{Ll}", match.string, pos=match.end()):
        return True  # This is "a (rare) case".
    if match[0] == "A" and not _STARTS_A_SENTENCE.match(match.string, match.start()):
        return False
    return bool(_LEADS_A_PHRASE.match(match.string, match.end()))
