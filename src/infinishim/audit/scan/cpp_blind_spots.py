"""C++ in which a legacy call may hide from the scanner, which does not expand macros."""

import re
from collections.abc import Iterator

from infinishim.audit.scan.cpp_lexer import Tokens
from infinishim.audit.scan.findings import LEGACY
from infinishim.audit.scan.spellings import ENTRY_POINTS, NAMED, SYMBOL

_DEPRECATED = [entry for entry in LEGACY if entry.kind == "deprecated"]
_CLASSES = frozenset(entry.class_name for entry in _DEPRECATED)
_QUOTED = frozenset(f'"{name}"' for entry in _DEPRECATED for name in (entry.name, entry.class_name))
_ENTRY_POINTS = frozenset(f'"{name}"' for name in ENTRY_POINTS)
_EMBEDDED = re.compile(rf"({NAMED.pattern})(?:::Call|::Make)?\((?!\))")
"""Source for a run-time compiler, or for an embedded Python."""
_SPLICED = re.compile(r"\b(\w+)\\\n(\w+)")


def blind_spots(text: str, tokens: Tokens) -> Iterator[tuple[int, str]]:
    """Each as an offset in `text`, and what stands there."""
    texts, offsets, comments = tokens
    if comments and comments[-1][1].startswith("/*") and not comments[-1][1].endswith("*/"):
        yield comments[-1][0], "a comment never ends, so the rest of the file was not read"
    if texts and re.match(r'\w*R".*\n\Z', texts[-1], re.DOTALL):
        yield offsets[-1], "a raw string never ends, so the rest of the file was not read"
    for match in _SPLICED.finditer(text) if "\\\n" in text else ():
        if match[1] + match[2] in _CLASSES and match[2] != "Infinilm":
            yield match.start(), f"{match[1]}{match[2]} is split over two lines"
    for at, token in enumerate(texts):
        if token.endswith('"') and (_EMBEDDED.search(token) or (token in _ENTRY_POINTS and texts[at - 2] == "attr")):
            yield offsets[at], f"a string may call {(_EMBEDDED.findall(token) or [token[1:-1]])[0]}"
            continue
        if token in _QUOTED or (token.endswith('"') and SYMBOL.search(token)):
            yield offsets[at], f"the string {token[:80]} may look a deprecated operator up"
        elif "nfinilm" not in token or token in _CLASSES:
            continue
        elif token == "Infinilm" and texts[at - 1] != "namespace" and not _is_a_namespace(texts, at):
            yield offsets[at], "a macro may build a deprecated operator's name here"
        elif token.endswith("Infinilm") and texts[at + 1 : at + 3] in (["::", "Call"], ["::", "Make"]):
            yield offsets[at], f"{token} is no operator that this release knows"
        elif token.endswith("Infinilm") and texts[at - 1] == "#":
            yield offsets[at], "a macro may build a deprecated operator's name here"


def _is_a_namespace(texts: list[str], at: int) -> bool:
    return texts[at + 1 : at + 2] == ["::"] and texts[at + 2 : at + 3] not in (["Call"], ["Make"])
