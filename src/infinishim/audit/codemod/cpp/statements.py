"""Put a draft in a call's place: as a call, as statements that name its arguments first, or as a lambda."""

from collections.abc import Sequence

from infinishim.audit.codemod.cpp.call import CppCall
from infinishim.audit.codemod.cpp.draft import Draft, successor_of
from infinishim.audit.codemod.cpp.forms import exact
from infinishim.audit.codemod.cpp.layout import filled, relaid
from infinishim.audit.codemod.fixer import decline
from infinishim.audit.codemod.outcome import Edit

_FITS = ("$q", "$k_cache", "$v_cache", "$block_tables", "$seq_lens", "$alibi_slopes", "$out")


class Replacement:
    def __init__(self, draft: Draft, call: CppCall, guard: bool) -> None:
        self._draft, self._call, self._guard = draft, call, guard
        self._source = source = call.source
        self._start = source.offsets[call.first]
        self._indent, self._step = source.indent(self._start), source.step(call.first)
        self._legacy = [exact(name, argument.text) for name, argument in draft.arguments.items()]

    def edit(self, before: Sequence[str] = ()) -> Edit:
        """`before` are statements to run first, for a call that is a statement."""
        draft, call = self._draft, self._call
        named = draft.repeated([*draft.templates, *self._legacy] if self._guard else draft.templates)
        if not (named or before or self._guard):
            return Edit(self._start, self._source.end(call.closing), self._canonical(""))
        if not call.is_statement or not all(map(draft.can_be_hoisted, named)):
            return self._lambda()
        is_open = call.ends_block or (call.stands_in_block and not named)
        is_open &= self._source.column(self._start) == len(self._indent)
        deeper = "" if is_open else self._step
        lines = [*before, *draft.declarations(named)]
        if self._guard:
            legacy = relaid(call, self._source.spelled(call.callee), draft.items(self._legacy), deeper + self._step)
            lines += self._branches([f"{legacy};"], deeper)
        else:
            lines.append(f"{self._canonical(deeper)};")
        if not is_open:
            lines = ["{", *self._deeper(lines), "}"]
        # What stood between the call and its semicolon may be a comment.
        between = self._source.text[self._source.end(call.closing) : self._source.offsets[call.closing + 1]]
        return Edit(self._start, self._source.end(call.closing + 1), self._joined(lines) + between)

    def _lambda(self) -> Edit:
        """Only the callee changes, so this can stand anywhere, and temporaries last through the call."""
        draft, source = self._draft, self._source
        if self._call.is_unevaluated:
            raise decline("reference", "it is never evaluated, and C++17 allows no lambda there; needs a real call")
        named = zip(draft.arguments, draft.name(list(draft.arguments)), strict=True)
        dropped = [] if self._guard else draft.dropped()
        parameters = [f"const {kind} &{'' if name in dropped else draft.names[name]}" for name, (kind, _) in named]
        if self._guard:
            names = [draft.names[name] for name in draft.arguments]
            body = self._branches(self._filled(draft.callee(draft.entry), names, 2 * self._step), self._step)
        else:
            body = self._filled_canonical(self._step)
        lines = [*filled("[]", parameters, self._indent, self._step, " {"), *self._deeper(body), "}"]
        return Edit(self._start, source.end(self._call.opening - 1), self._joined(lines))

    def _branches(self, legacy: list[str], deeper: str) -> list[str]:
        draft = self._draft
        test = draft.spell("if (@kHasFlashAttention && @fits_flash_attention")
        tensors = [draft.spell(exact(slot[1:], draft.names[slot[1:]])) for slot in _FITS]
        return [
            *filled(test, tensors, self._indent + deeper, 2 * self._step, ") {"),
            *self._deeper(self._filled_canonical(deeper + self._step)),
            "} else {",
            *self._deeper(legacy),
            "}",
        ]

    def _canonical(self, deeper: str) -> str:
        draft = self._draft
        return relaid(self._call, draft.callee(successor_of(draft.entry)), draft.items(draft.templates), deeper)

    def _filled_canonical(self, deeper: str) -> list[str]:
        draft = self._draft
        return self._filled(draft.callee(successor_of(draft.entry)), list(map(draft.spell, draft.templates)), deeper)

    def _filled(self, callee: str, arguments: list[str], deeper: str) -> list[str]:
        return filled(callee, arguments, self._indent + deeper, self._step)

    def _deeper(self, lines: list[str]) -> list[str]:
        return [self._step + line for line in lines]

    def _joined(self, lines: list[str]) -> str:
        return (self._source.newline(self._start) + self._indent).join(lines)
