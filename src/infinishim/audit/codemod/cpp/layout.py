"""Set out a new list of arguments in the layout of the old one. Comments go where their arguments go."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from infinishim.audit.codemod.cpp.call import Argument, CppCall

WIDTH = 120
_LINE_END = re.compile(r"\r\n|[\r\n]")


class Item(NamedTuple):
    text: str
    origin: Argument | None = None
    """The old argument whose comments it takes."""


def filled(callee: str, arguments: Sequence[str], indent: str, step: str, ending: str = ";") -> list[str]:
    """The lines of a call that has no layout to keep. They fit if each follows `indent`."""
    room = WIDTH - len(indent.expandtabs(4))
    if len(line := f"{callee}({', '.join(arguments)}){ending}") <= room:
        return [line]
    lines = [f"{callee}("]
    for word in [*(f"{each}," for each in arguments[:-1]), f"{arguments[-1]}){ending}"]:
        if len(lines) > 1 and len(lines[-1]) + len(word) < room:
            lines[-1] += f" {word}"
        else:
            lines.append(step + word)
    return lines


def relaid(call: CppCall, callee: str, items: Sequence[Item], deeper: str = "") -> str:
    """The whole call, with `deeper` added to the indentation of each line after its first."""
    source, old = call.source, call.arguments
    start, bracket = source.offsets[call.first], source.end(call.opening)
    head = f"{callee}("
    column = source.column(start) + len(deeper) + len(head)
    aligned = " " * min(source.column(bracket) - len(source.indent(start)), 2 * WIDTH)

    def shifted(gap: str) -> str:
        if not _breaks(gap):
            return gap
        if not _breaks(old[0].gap) and _LINE_END.split(gap)[-1] == source.indent(start) + aligned:
            return gap.removesuffix(aligned) + deeper + " " * (len(aligned) + len(head) - (bracket - start))
        return gap + deeper

    breaks = [shifted(each.gap) for each in old if _breaks(each.gap)]
    fresh = source.newline(start) + source.indent(start) + deeper + source.step(call.first)
    new_line = _last_line(breaks[-1]) if breaks else fresh
    one_a_line = all(_breaks(each.gap) for each in old[1:])
    may_wrap = len(items) > len(old) and all(
        len(source.line_at(source.offsets[each.span[0]])) <= WIDTH + 2 for each in old
    )
    space = " " * any(each.gap for each in old[1:])
    origins = [item.origin for item in items if item.origin]
    gaps = iter(each.gap for each in old if each in origins)
    pieces, must_break = [head], False
    for at, (text, origin) in enumerate(items):
        lead, tail, remark = (origin.lead, origin.tail, origin.remark) if origin else ("", "", "")
        is_last = at == len(items) - 1
        gap = shifted(next(gaps)) if origin else new_line if one_a_line else space
        if at == 0:
            gap = shifted(old[0].gap)
        elif not _breaks(gap):
            is_too_wide = may_wrap and column + len(f" {lead}{_LINE_END.split(text)[0]});") > WIDTH
            gap = new_line if must_break or is_too_wide else gap
        pieces.append(f"{gap}{lead}{text}{tail}{'' if is_last else ','}{remark}")
        lines = _LINE_END.split(pieces[-1])
        column, must_break = len(lines[-1]) + (column if len(lines) == 1 else 0), bool(remark)
    ending = call.ending + deeper * _breaks(call.ending)
    return "".join(pieces) + (new_line if must_break and not _breaks(ending) else ending) + ")"


def _breaks(gap: str) -> bool:
    return "\n" in gap or "\r" in gap


def _last_line(gap: str) -> str:
    return gap[list(_LINE_END.finditer(gap))[-1].start() :]
