"""What only several C++ files together tell: uses of `infinicore::nn::RoPE`, and of another file's alias."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from infinishim.audit.scan import Scan
from infinishim.audit.scan.cpp import CppFindings
from infinishim.audit.scan.cpp_headers import Headers, text_of
from infinishim.audit.scan.cpp_lexer import Tokens, tokenize
from infinishim.audit.scan.languages import CPP

_OF_A_TYPE = (">", "*", "&", "const")
_NOT_TYPES = ("return", "else", "do", "delete", "throw")
_MODULE_MACRO = "INFINICORE_NN_MODULE"
"""`(Type, name)` declares the member `name_`."""


class Place(NamedTuple):
    path: str
    line: int
    text: str


def _is_layer(texts: list[str], at: int, is_opened: bool) -> bool:
    """Whether the class is named here as a type. `op::RoPE` is another class."""
    if texts[at] != "RoPE" or texts[at + 1] == "::":
        return False
    return texts[at - 2] == "nn" if texts[at - 1] == "::" else is_opened


def _declarations(texts: list[str]) -> dict[str, bool]:
    """The variables that a file declares, and whether each is a RoPE layer, a pointer to one or a container of them."""
    is_opened = any(texts[at : at + 2] in (["nn", ";"], ["nn", "{"]) for at in range(len(texts)))
    declared: dict[str, bool] = {}
    for at in range(1, len(texts) - 1):
        before, name = texts[at - 1], texts[at]
        is_typed = before in _OF_A_TYPE or (before.isidentifier() and before not in _NOT_TYPES)
        if is_typed and name.isidentifier() and texts[at + 1] in (";", "=", ",", ")", "{", ":"):
            declared.setdefault(name, False)
        if not _is_layer(texts, at, is_opened):
            continue
        statement = texts[max(at - 14, 0) : at]
        statement = statement[max((index for index, text in enumerate(statement) if text in ";{}"), default=0) :]
        after = [text for text in texts[at + 1 : at + 8] if text not in _OF_A_TYPE]
        if _MODULE_MACRO in statement and after[1:]:
            declared[f"{after[1]}_"] = True
        elif "=" in statement and after[:1] == ["("]:  # auto layer = std::make_shared<RoPE>(...)
            declared[statement[statement.index("=") - 1]] = True
        elif after and after[0].isidentifier():
            declared[after[0]] = True
    return declared


def _receiver(texts: list[str], at: int) -> str:
    """The variable, or the function, whose value stands before the `->` or `.` at `at`."""
    depth = 0
    for text in reversed(texts[max(at - 64, 0) : at]):
        if not depth and text not in (")", "]"):
            return text
        depth += (text in (")", "]")) - (text in ("(", "["))
    return ""


class CppTree:
    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._paths = [path for path in scan.paths if path.lower().endswith(CPP) and path not in scan.unreadable]
        self._reached = Headers(self._paths).reached
        self._declared = functools.cache(lambda path: _declarations(tokenize(text_of(path)).texts))

    def layer_uses(self) -> list[Place]:
        """The calls of `RoPE::forward`. The nearest declaration of a name, through the includes, gives its type."""
        files = (file for file in self._scan.files.values() if not file.is_python)
        declaring = [file.path for file in files if any("RoPE" in line for line in file.lines)]
        holders = {name for path in declaring for name, is_layer in self._declared(path).items() if is_layer}
        return [
            Place(path, line, "infinicore::nn::RoPE::forward")
            for path, text, tokens in self._holding(holders)
            if "forward" in text
            for line in _lines(text, self._forwards(path, tokens, holders))
        ]

    def alias_uses(self) -> list[Place]:
        """The lines that name an operator by an alias which a header of theirs defines."""
        exported: dict[str, set[str]] = defaultdict(set)
        for path, file in self._scan.files.items():
            if isinstance(file.findings, CppFindings):
                for name in file.findings.exports:
                    exported[name].add(path)
        places = []
        for path, text, tokens in self._holding(set(exported)):
            names = {name for name in exported.keys() & set(tokens.texts) if path not in exported[name]}
            for name in sorted(names):
                if not exported[name].isdisjoint(self._reached(path)):
                    offsets = (offset for token, offset in zip(*tokens[:2], strict=True) if token == name)
                    what = f"{name} is a header's alias of a legacy operator"
                    places += [Place(path, line, what) for line in _lines(text, offsets)]
        return places

    def _forwards(self, path: str, tokens: Tokens, holders: set[str]) -> Iterator[int]:
        texts = tokens.texts
        holds = functools.cache(lambda name: self._holds_a_layer(path, name))
        inferred = set()
        for at in range(2, len(texts) - 1):
            if texts[at] == "=" and "auto" in texts[max(at - 4, 0) : at]:  # auto layer = get_rope(...);
                value = next((text for text in texts[at + 1 : at + 12] if text in holders or text == ";"), ";")
                if value != ";" and "forward" not in texts[at + 1 : at + 12] and holds(value):
                    inferred.add(texts[at - 1])
            elif texts[at : at + 2] == ["forward", "("] and texts[at - 1] in ("->", "."):
                name = _receiver(texts, at - 1)
                if name in inferred or (name in holders and holds(name)):
                    yield tokens.offsets[at]

    def _holds_a_layer(self, path: str, name: str) -> bool:
        return next((self._declared(each)[name] for each in self._reached(path) if name in self._declared(each)), False)

    def _holding(self, names: set[str]) -> Iterator[tuple[str, str, Tokens]]:
        for path in self._paths if names else ():
            text = text_of(path)
            is_named = any(name in text for name in names) if len(names) < 32 else True
            if is_named and not names.isdisjoint(re.findall(r"\w+", text)):
                yield path, text, tokenize(text)


def _lines(text: str, offsets: Iterable[int]) -> Iterator[int]:
    """Of ascending offsets, each line once."""
    line, counted = 0, -1
    for offset in offsets:
        step = text.count("\n", max(counted, 0), offset) + (counted < 0)
        line, counted = line + step, offset
        if step:
            yield line
