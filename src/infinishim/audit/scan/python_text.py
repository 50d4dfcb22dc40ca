"""What can be told of Python source without parsing it, as a syntax tree takes hundreds of times the text's memory."""

import re
import unicodedata
from collections.abc import Iterator

_STRING = "|".join(
    [rf"{q * 3}[^{q}\\]*(?:(?:\\.|{q}(?!{q * 2}))[^{q}\\]*)*{q * 3}" for q in "'\""]
    + [rf"{q}[^{q}\\\n]*(?:\\.[^{q}\\\n]*)*{q}" for q in "'\""]
)
_NAME = r"(?<![\w])[^\W\d]\w*"
_WORDS = re.compile(rf"#[^\n]*|{_STRING}|({_NAME})", re.DOTALL)
_COMMENTS = re.compile(rf"#[^\n]*|({_STRING})", re.DOTALL)
_HIDDEN_WORDS = re.compile(
    r"""\bgetattr\(\s*[\w.]+\s*,\s*["'](\w+)|\b(?:[fF][rR]?|[rR][fF])["'][^{\n]{0,200}\{([^\n]*)"""
)
_TOKENS = re.compile(rf"#[^\n]*|[rRbBuU]{{0,2}}(?:{_STRING})|([\[({{])|([\])}}])|({_NAME})", re.DOTALL)
_CONSTANTS = ("True", "False", "None")
_TABLE = 1 << 12
LARGE = 1 << 17


def as_python_reads(text: str) -> str:
    """With names normalised as the parser does it, full-width letters for one. For searching, as columns may move."""
    if text.isascii():
        return text
    forms = {char: unicodedata.normalize("NFKC", char) for char in set(text) if f"_{char}".isidentifier()}
    changed = {ord(char): form for char, form in forms.items() if form != char}
    return text.translate(changed) if changed else text


def words_in(text: str) -> set[str]:
    """The names in its code, leaving out comments and most strings."""
    words = {match[1] for match in _WORDS.finditer(text) if match[1]}
    for match in _HIDDEN_WORDS.finditer(text):
        words.update(re.findall(r"\w+", match[1] or match[2]))
    return words


def without_comments(text: str) -> str:
    return _COMMENTS.sub(r"\1", text)


def _tables(text: str, kept: re.Pattern[str]) -> Iterator[tuple[int, int]]:
    """The insides of large brackets that hold only literals. An inner one comes before the one around it."""
    opened: list[int] = []
    last_name = -1
    for match in _TOKENS.finditer(text):
        if match[1]:
            opened.append(match.end())
        elif match[2]:
            start = opened.pop() if opened else 0
            if 0 < start > last_name and match.start() - start > _TABLE:
                yield start, match.start()
        elif (match[3] and match[3] not in _CONSTANTS) or kept.search(match[0]):
            last_name = match.start()


def without_tables(text: str, kept: re.Pattern[str]) -> str:
    """With each large table of literals reduced to one, unless `kept` is found in it. Nothing else moves."""
    if len(text) < LARGE:
        return text
    outermost: list[tuple[int, int]] = []
    for start, end in _tables(text, kept):
        while outermost and outermost[-1][0] > start:
            outermost.pop()
        outermost.append((start, end))
    pieces, done = [], 0
    for start, end in outermost:
        last_line = max(text.rfind("\n", start, end) + 1, start)
        filling = "\n" * text.count("\n", start, end) + " " * (end - last_line)
        pieces += [text[done:start], "0" + filling.removeprefix(" ")]
        done = end
    return "".join([*pieces, text[done:]])
