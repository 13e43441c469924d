"""The default reward: finds a reply's final answer, and has math-verify compare it with the right one.

math-verify's own search is not used, as it prefers "the answer is" to a later `####`, and misreads `70\\,500`
and `-$10`. Plain numbers are compared here, exactly and without sympy.
"""

import re
import unicodedata
from collections import deque
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks.math_process import MAX_CPU_S, are_equal

MAX_ANSWER_CHARACTERS, MAX_MARKS, NUM_DECIMALS = 500, 16, 6
# Longer than any answer, so that the end of a longer one is not taken for the whole.
WINDOW = 2 * MAX_ANSWER_CHARACTERS

_MARK = re.compile(r"\\(?:boxed|fbox)\b|####+")
_BRACE = re.compile(r"\\.|[{}]")
_LEAD_IN = re.compile(r"(?i)[\s*:]*(?:(?:the )?(?:final )?answer(?: is)?[\s*:]*)?")
_NUMBERED_HEADING = re.compile(r"\d+[.):]\** +\**[^\W\d].*\n\s*\S")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!(?:pi|sqrt|log|ln|exp|sin|cos|tan)(?![a-z]))[^\W\d_]{2,}")
_DIGITS = r"(?:\d+(?:[.,]\d+)*|(?<![\w.)])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A minus sign counts only where it cannot be a subtraction or a hyphen.
_NUMBER = rf"(?:(?<![\w)}}%])-\$?)?(?:\d+ (?=\d+/\d))?{_DIGITS}(?:(?:/| / ){_DIGITS})?(?: ?%)?"
_MATHS = re.compile(
    r"\$\$[^$]+\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\d)\$(?=\S)[^$\n]+(?<=\S)\$(?!\d)"
    r"|(?<![^\s=])[^\s=]*?(?:\\[dt]?frac|\\sqrt|\\pi|\^|sqrt\()[^\s=]*|" + _NUMBER,
    re.DOTALL,
)
_OPERATION = re.compile(r"[\d})]\s*(?:[-+*]|\\times|\\cdot|\\div)\s*[-\d\\(]")
# A gap, an accountant's negative number, and a number with a unit.
_NOT_A_FORMULA = re.compile(
    r"(?i)#?n/a|\(\d+((,\d{3})*\.\d+)?\)|-?[\d.,:]+([kcm][gm]|k|ml|[ap]m|st|nd|rd|th)"
)
_SUPERSCRIPTS = "\u207b\u2070\xb9\xb2\xb3\u2074-\u2079"
_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011\uff0d", "-")
    | dict.fromkeys("\xa0\u2009\u202f", " ")
    | dict.fromkeys("\u20ac\xa3\xa5\u20b9\u20a9\u20bd\xb0", "")
    | {"\xd7": r"\times ", "\xf7": r"\div ", "\u03c0": r"\pi ", "\u2044": "/", "\uff05": "%"}
)
_TYPOGRAPHY = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (
            r"(?<!\\)\\[$!]|\\(?:left|right|displaystyle)\b|\^\s*(?:\\circ|\{\\circ\})|\*\*(?!\d)|(?<!\w)\*\*",
            "",
        ),
        (r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~", " "),
        (r"\{,\}", ","),
        (r"\\%|(?<=\d) ?(?i:per ?cent)\b", "%"),
        (r"\u221a(\d+)|\u221a", r"\\sqrt{\1}"),
    )
]
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:[ '\u2019]\d{3})+(?![\d/])")
_POWER_OF_TEN = re.compile(
    r"(?<=\d)\s*(?:\\times|\\cdot|[x*])\s*10\^(?:\{([-+]?\d{1,3})\}|(-?\d{1,3})(?!\d))"
)
_UNIT_POWER = re.compile(
    r"(?<![a-z])(?:[mck]?m|ft|in|yd|mi|s|[a-z]{4,})\s*\$?\^\s*(?:[23]|\{[23]\})\$?(?![\d^])"
)


class _Number(NamedTuple):
    value: Fraction
    decimal: str | None
    """None if it was written as a fraction."""
    is_percentage: bool

    def latex(self, scale: Fraction | int = 1) -> str:
        return self.decimal or r"\frac{{{}}}{{{}}}".format(*(self.value * scale).as_integer_ratio())


def score(reply: str, answer: str) -> float:
    """1 if the reply's final answer equals `answer`, else 0."""
    expected = _bare(_tidy(final_answer(str(answer))))
    wanted = _number(_without_units(expected), is_strict=True)
    given = _marked(reply) or _last_maths(reply, wants_number=wanted is not None)
    if not given or len(given) > MAX_ANSWER_CHARACTERS:
        return 0.0
    given = _bare(_tidy(given))
    if wanted is None:
        return float(given.replace(" ", "") == expected.replace(" ", "") or _verify(expected, given))
    if found := _number(_WORD.sub("", _without_units(given))):
        return float(_same_number(wanted, found))
    # To repeat the question's sum is not to work it out.
    return float(not _OPERATION.search(given.rpartition("=")[2]) and _verify(wanted.latex(), given))


def final_answer(solution: str) -> str:
    """What a worked solution marks as its answer, or else all of it."""
    return _marked(solution) or solution.strip()


def is_maths(answer: str) -> bool:
    """math-verify would take a word for a product of letters, and a date or a time for a sum."""
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return False
    bare = _bare(_tidy(answer))
    if _number(_without_units(bare), is_strict=True):
        return True
    has_symbols = re.search(r"[\\^(\[=<>]|\d[a-z]|[a-z]\s*[-+*/]|\d, +-?\d", bare)
    return bool(has_symbols) and not _has_prose(bare) and not _NOT_A_FORMULA.fullmatch(bare)


def _has_prose(text: str) -> bool:
    symbols = re.sub(r"\\(?:begin|end|operatorname)\{\w+\}", "", _TEXT.sub("", text))
    return any(len(word) > 2 for word in _WORD.findall(symbols))


def _marked(text: str) -> str | None:
    """The last boxed or `####` answer."""
    for mark in reversed(deque(_MARK.finditer(text), MAX_MARKS)):
        after = text[mark.end() : mark.end() + WINDOW]
        if found := _after_hashes(after) if mark[0].startswith("#") else _in_box(after):
            return found
    return None


def _in_box(text: str) -> str | None:
    if not text.lstrip().startswith("{"):
        return number[0] if (number := re.match(_NUMBER, text.lstrip())) else None
    depth = 0
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[text.index("{") + 1 : brace.start()].strip()
    return text if len(text) == WINDOW else None  # too long, or else cut off


def _after_hashes(text: str) -> str | None:
    """None for a Markdown heading, which starts in the same way."""
    text = _LEAD_IN.sub("", text, count=1)
    line = text.partition("\n")[0].strip()
    if _NUMBERED_HEADING.match(text) or not re.search(r"[\d\\]", line):
        return None
    if not _has_prose(line):
        return line
    first = _MATHS.match(tidied := _tidy(line).lstrip()) or _MATHS.match(tidied.lstrip("$"))
    if not first:
        return None
    rest = first.string[first.end() :]
    return line if not re.search(r"\d", rest) or re.match(r"\s*(?:or|and|to)\b", rest) else first[0]


def _last_maths(reply: str, *, wants_number: bool) -> str | None:
    is_bare = len(reply) <= MAX_ANSWER_CHARACTERS and not re.search(r"(?<![\\\w])[^\W\d]{2,}:?\s", reply)
    if is_bare and not wants_number:
        return reply
    if not (last := re.search(r"[\d\\\xbc-\xbe\u2150-\u215e\u03c0]", reply[::-1])):
        return None
    end = len(reply) - last.start()
    text = _tidy(reply[max(0, end - WINDOW) : end + WINDOW // 10])
    found: list[str] = _MATHS.findall(_without_units(text) if wants_number else text)
    maths = next((each for each in reversed(found) if not wants_number or re.search(r"\d|\\pi", each)), None)
    if not (maths and wants_number):
        return maths
    is_list = re.fullmatch(r"[-\d.,]+", maths) and not _number(maths)
    return maths.rpartition("," if is_list else "=")[2]


def _tidy(text: str) -> str:
    """One spelling for each sign and separator."""
    if not text.isascii():
        text = re.sub(r"[\xbc-\xbe\u2150-\u215e]", lambda each: f" {_plain(each[0])}", text)
        text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda each: f"^{{{_plain(each[0])}}}", text)
        text = text.translate(_CHARACTERS)
    for pattern, replacement in _TYPOGRAPHY:
        text = pattern.sub(replacement, text)
    return _SPACED_THOUSANDS.sub(lambda each: re.sub(r"\D", "", each[0]), text)


def _plain(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters)


def _bare(text: str) -> str:
    """On one line, and without what surrounds maths."""
    return " ".join(re.sub(r"\$|(?<!\\)\\[][()]", "", text).split()).rstrip(" .,;")


def _without_units(text: str) -> str:
    text = _TEXT.sub(lambda each: each[1] if re.search(r"[\d%]", each[1]) else "\0", text)
    text = re.sub(r"\0(?:\s*\^\s*(?:\d|\{\d\}))?", " ", text)
    return _POWER_OF_TEN.sub(r"e\1\2", _UNIT_POWER.sub(" ", text))


def _number(text: str, *, is_strict: bool = False) -> _Number | None:
    """A strict reading takes no decimal comma, as the right answer `1,5` may be two numbers."""
    text = text.strip(" :")
    is_percentage, text = text.endswith("%"), text.rstrip(" %").removeprefix("+")
    if (decimal := _decimal(text, is_strict)) is not None:
        return _Number(Fraction(decimal), f"{decimal:f}", is_percentage)
    fraction = re.fullmatch(r"(-?)(?:(\d+) )? *([\d.,]+) ?/ ?([\d.,]+)", text) or re.fullmatch(
        r"(-?)(\d+)? *\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}", text
    )
    if not fraction:
        return None
    above, below = (_decimal(part, is_strict) for part in fraction.groups()[2:])
    if above is None or not below:
        return None
    value = int(fraction[2] or 0) + Fraction(above) / Fraction(below)
    return _Number(-value if fraction[1] else value, None, is_percentage)


def _decimal(text: str, is_strict: bool) -> Decimal | None:
    if re.fullmatch(r"-?[1-9]\d{0,2}(?:(?:,\d\d)*|(?:,\d{3})*),\d{3}(?:\.\d+)?", text):
        text = text.replace(",", "")
    elif not is_strict and re.fullmatch(r"-?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+", text):
        text = text.replace(".", "").replace(",", ".")
    return Decimal(text) if re.fullmatch(r"-?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?", text) else None


def _same_number(wanted: _Number, found: _Number) -> bool:
    """Beside a plain number, 50% is both 50 and 0.5, as "what percentage" has either for an answer."""
    for scale in (Fraction(1), Fraction(100) ** (wanted.is_percentage - found.is_percentage)):
        gap = abs(wanted.value - found.value * scale)
        may_be_rounded = bool(wanted.decimal) != bool(found.decimal) and gap < abs(wanted.value) / 1000
        if not gap or (may_be_rounded and _verify(wanted.latex(1 / scale), found.latex(scale))):
            return True
    return False


def _verify(expected: str, given: str) -> bool:
    # Rounded to six places, all small numbers would be equal.
    num_zeros = max(map(len, re.findall(r"(?<![\d.])0?\.(0+)[1-9]", f"{expected} {given}")), default=0)
    verdict = are_equal(expected, given, NUM_DECIMALS + num_zeros)
    if verdict is None:
        notify(f"A reply's answer took over {MAX_CPU_S} s to check. Such a reply scores 0.")
    return bool(verdict)
