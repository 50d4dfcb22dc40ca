"""Give `TopkSoftmax` its scratch output, in an InfiniCore adapter that plans an operator and later runs it.

Memory that is allocated while a graph is captured could be another tensor's by its replay. So the scratch joins the
struct that `plan` fills, as a last member that initialises itself.
"""

import re
from typing import NamedTuple

from infinishim.audit.codemod.cpp.call import CppCall
from infinishim.audit.codemod.cpp.draft import Draft
from infinishim.audit.codemod.cpp.source import Block, CppSource
from infinishim.audit.codemod.fixer import decline
from infinishim.audit.codemod.outcome import Edit

_SCRATCH = "token_expert_indices"
_PLANNED = re.compile(r"(?P<plan>\w+)->(?P<meta>\w+)\.tensor\((?P=plan)->(?P<tensor>\w+)\)")
_PURE = re.compile(r"(?:static_cast<\w+>|int64_t)[({][\w.>-]+[)}]")


class Scratch(NamedTuple):
    member: Edit
    check: str
    """The legacy operator followed strides, and a release build of the new one would ignore them without a word."""


class Plans:
    """The structs of one file."""

    def __init__(self, source: CppSource) -> None:
        self._source = source
        self._structs = {
            source.tokens[block.opening - 1]: block
            for block in source.blocks
            if source.token(block.opening - 2) == "struct" and block.opening in source.partner
        }
        self._words: dict[Block, set[str]] = {}

    def scratch(self, draft: Draft, call: CppCall) -> Scratch:
        """Also tells `draft` how to spell it."""
        source = self._source
        spelled = {name: "".join(call.words(argument)) for name, argument in draft.arguments.items()}
        tensors = [found for name in ("input", "values", "indices") if (found := _PLANNED.fullmatch(spelled[name]))]
        struct = self._struct_of(tensors[2], call) if len(tensors) == 3 and call.is_statement else None
        if struct is None or _SCRATCH in source.counts:
            raise decline("needs-storage", "TopkSoftmax writes one more output; needs a tensor for it", "allocate one")
        if not (draft.is_inert("topk") or _PURE.fullmatch(spelled["topk"])):
            raise decline("side-effect", "topk is computed, and the new call has no use for it; needs a plain value")
        plan, meta, tensor = tensors[2].groups()
        draft.names[_SCRATCH] = f"{plan}->{meta}.tensor({plan}->{_SCRATCH})"
        closing = source.offsets[struct.stop - 1]
        member = f"Tensor {_SCRATCH} = Tensor::empty({tensor}->shape(), DataType::I32, {tensor}->device());"
        line = source.line_at(closing).start
        if source.text[line:closing].strip():
            edit = Edit(closing, closing, f"{member} ")
        else:
            indent = source.indent(source.offsets[struct.opening + 1])
            lines = ("// TopkSoftmax writes this, and nothing reads it.", member)
            edit = Edit(line, line, "".join(indent + each + source.newline(closing) for each in lines))
        dense = " && ".join(f"{each['plan']}->{each['tensor']}->is_contiguous()" for each in tensors)
        return Scratch(edit, f"INFINICORE_ASSERT({dense});")

    def _struct_of(self, indices: re.Match[str], call: CppCall) -> Block | None:
        """The one that the function names, and that keeps `indices` as InfiniCore's adapters do."""
        if not {"infinicore", "INFINICORE_ASSERT"} <= self._source.counts.keys():
            return None
        needed = {"TensorMeta", "GraphTensor", indices["meta"], indices["tensor"]}
        named = [self._structs[name] for name in self._structs.keys() & self._source.names_around(call.first)]
        for block in named:
            if block not in self._words:
                self._words[block] = set(self._source.tokens[block.opening : block.stop])
        fitting = [block for block in named if needed <= self._words[block] and block.stop <= call.first]
        return fitting[0] if len(fitting) == 1 else None
