"""Mend Inductor's reading of a view's offset. Imported only while compiling, as Inductor is slow to load.

Inductor rebuilds each written view, such as `pool[layer, 1]`, from its base and its storage offset. Having no
rule for an offset that depends on dynamic shapes, it asks a fresh copy of the view, gets 0, and the call
writes into the wrong part of the pool. The rule added here reads the offset as sizes and strides are read.
"""

from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V


def _storage_offset(view: Any) -> Any:
    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


_OPERATOR = torch.ops.aten.sym_storage_offset.default
if _OPERATOR not in lowering.lowerings or _OPERATOR in lowering.fallbacks:
    lowering.register_lowering(_OPERATOR)(_storage_offset)
