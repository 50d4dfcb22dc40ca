"""Split C++ and its GPU dialects into tokens. Any text will do: nothing here fails, and time is linear."""

import re
from typing import NamedTuple

END_OF_DIRECTIVE = "\n"

_TOKEN = re.compile(
    r"""[ \t]* (
      [(),;{}\n] | :: | ->
    | (?:u8|[uUL])?R"([^\s()\\"]{0,16})\(.*?(?:\)\2"|\Z)                    # a raw string
    | (?:u8|[uUL])?(?: "(?:[^"\\\n]+|\\.?)*"? | '(?:[^'\\\n]+|\\.?)*'? )    # ends with its line, if not before
    | [^\W\d]\w*
    | //(?:[^\n\\]+|\\[ \t]*\n|\\)* | /\*.*?(?:\*/|\Z)                      # a comment
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])*                                        # 1'000 opens no character
    | \\[ \t]*\n | \S
    ) | [^\S\n]+""",
    re.VERBOSE | re.DOTALL,
)


class Tokens(NamedTuple):
    texts: list[str]
    """Code and literals. A directive starts with one token such as "#include", and ends in `END_OF_DIRECTIVE`."""
    offsets: list[int]
    comments: list[tuple[int, str]]
    """Each with its offset."""


def tokenize(text: str) -> Tokens:
    """`text` has "\\n" for line ends."""
    texts, offsets, comments = tokens = Tokens([], [], [])
    line_start = 0  # the index of the line's first token
    for match in _TOKEN.finditer(text):
        token = match[1]
        first = token[0] if token else "\\"  # stray spaces are dropped, as a line splice is
        if first == "\n":
            if len(texts) > line_start and texts[line_start][0] == "#":
                if len(texts) > line_start + 1:
                    texts[line_start] += texts.pop(line_start + 1)
                    del offsets[line_start + 1]
                texts.append(END_OF_DIRECTIVE)
                offsets.append(match.start(1))
            line_start = len(texts)
        elif first == "/" and len(token) > 1:
            comments.append((match.start(1), token))
        elif first != "\\":
            texts.append(token)
            offsets.append(match.start(1))
    return tokens
