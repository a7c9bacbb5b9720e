"""Numbers as people and models write them, compared by their exact value."""

from collections import deque
from fractions import Fraction

import regex

from jaxinfer.scoring.benchmarks import References

MAX_CHARACTERS = 1000  # A longer run of digits is a loop, and Python refuses to convert some.
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MINUS = "[-\N{MINUS SIGN}\N{EN DASH}]"
_CURRENCY = r"(?:\\?\p{Sc})"
_SEPARATOR = r"(?:,(?:\\!)?|\{,\}|\\,|[\u00a0\u2009\u202f]|[ ](?=0[0-9]{2}))"
_WHOLE = rf"(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{2}}){{0,4}}(?:{_SEPARATOR}[0-9]{{3}})+(?![0-9])|[0-9]+)"
_DECIMAL = rf"(?:{_WHOLE}(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
_NAME_OR_POWER = r"(?:[A-Za-z](?<!\\[a-z]+|\b(?:USD|EUR|GBP|INR|Rs?))|[A-Za-z0-9}]_|\^\{?-?)"
_TIMES_TEN = r"[ ]?(?:\\times|\\cdot|[x*\u00d7])[ ]?10\^\{?"
_NUMBER = regex.compile(
    rf"""
    (?: (?<! [\w)\]}}%-] (?<! \p{{Han}} ) ) (?P<minus> {_MINUS} ) {_CURRENCY}? )?  # not in 16-3
    # The digits in CO2, x_1.5 or m^2 are passed over whole.
    (?: (?<= {_NAME_OR_POWER} ) {_DECIMAL} (*SKIP)(*FAIL) | (?<! [0-9] | {_NAME_OR_POWER} ) )
    (?:
        (?: (?P<whole> [0-9]+ ) [ ]? )? \\[dt]?frac
        (?: \{{ (?P<top> -?{_DECIMAL} ) \}} | (?P<top> [0-9] ) )
        (?: \{{ (?P<bottom> -?{_DECIMAL} ) \}} | (?P<bottom> [0-9] ) )
      | (?P<whole> [0-9]+ ) [ ] (?P<top> [0-9]{{1,2}} ) / (?P<bottom> [0-9]{{1,2}} ) (?! [0-9] )
      | (?P<top> {_DECIMAL} ) (?: (?: [eE] | {_TIMES_TEN} ) (?P<exponent> [-+]?[0-9]{{1,3}} ) \b )?
        (?: / (?P<bottom> {_DECIMAL} ) )?
    )
    (?: [ ] (?P<scale> (?i: {"|".join(_SCALES)} ) ) \b )?
    """,
    regex.VERBOSE,
)
_NOT_THE_WHOLE_VALUE = regex.compile(
    r"""
    [√π∞] | \\ (?: pi|sqrt|infty|pm|log|ln|sin|cos|tan ) \b
    | [0-9] \^ \{? -? [0-9] | [0-9] [ ]? \p{No} | \p{Sc} [0-9.,]+ [kKMB] \b
    | [A-Za-z] / [0-9] | \\[dt]?frac (?: \{ [^{}]* \} )? \{ [^{}]* [A-Za-z]
    | ^ \( .* \) $ | [0-9] - $  # Spreadsheets may write -5 as (5) or as 5-.
    """,
    regex.VERBOSE,
)
# A number next to these is only a part of an expression, whose value is another.
_PART_BEFORE = regex.compile(r"(?<=(?:√|\\sqrt)[{(]?)")
_PART_AFTER = regex.compile(r"\^\{?-?[0-9]|\p{No}|π|\\pi\b")


def last_number(text: str) -> str | None:
    last = deque(_NUMBER.finditer(text), maxlen=1)
    if not last or _PART_BEFORE.match(text, last[0].start()):
        return None
    return None if _PART_AFTER.match(text, last[0].end()) else last[0][0]


def only_number(text: str) -> str | None:
    """Finds the number in a text that has just one, such as "It costs $18."."""
    match = _only_match(text)
    return match[0] if match else None


def same_number(text: str, references: References) -> float:
    value = _value(text)
    return float(value is not None and value in map(_value, references))


def canonical_number(text: str) -> str:
    value = _value(text)
    return text if value is None else str(value)


def _only_match(text: str) -> regex.Match[str] | None:
    matches = _NUMBER.finditer(text)
    first = next(matches, None)
    if not first or next(matches, None):
        return None
    # The number's own power of ten is a part of its value.
    rest = f"{text[: first.start()]}0{text[first.end() :]}"
    return None if _NOT_THE_WHOLE_VALUE.search(rest) else first


def _value(text: str) -> Fraction | None:
    match = _only_match(text)
    if not match or len(match[0]) > MAX_CHARACTERS:
        return None
    if not (denominator := _decimal(match["bottom"] or "1")):
        return None
    value = _decimal(match["whole"] or "0") + _decimal(match["top"]) / denominator
    value *= Fraction(10) ** int(match["exponent"] or 0)
    value *= _SCALES.get((match["scale"] or "").lower(), 1)
    return -value if match["minus"] else value


def _decimal(text: str) -> Fraction:
    return Fraction(regex.sub(r"[^-0-9.]", "", text))
