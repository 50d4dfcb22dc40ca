"""Mend Inductor's reading of a view's offset. Imported only while compiling, as Inductor is slow to load.

Inductor rebuilds each written view, such as `pool[layer, 1]`, from its base and its storage offset. It has
two ways to get that offset wrong, and either would make a call write into the wrong part of the pool.
"""

import inspect
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

_STORAGE_OFFSET = torch.ops.aten.sym_storage_offset.default
_AS_STRIDED = torch.ops.aten.as_strided.default
_inductors_as_strided = lowering.lowerings[_AS_STRIDED]


def _expression(offset: Any) -> Any:
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def _storage_offset(view: Any) -> Any:
    """Without a rule for an offset that depends on dynamic shapes, Inductor asks a copy of the view and gets 0."""
    return _expression(V.graph.current_node.meta["val"])


def _as_strided(base: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Older releases count an offset from a graph input's first element, and not from its storage's."""
    node: Any = V.graph.current_node
    ours = node.target is _AS_STRIDED and any(
        getattr(user.target, "namespace", "") == "infinishim" for user in node.users
    )
    if ours and storage_offset is not None and isinstance(getattr(base.data, "data", None), ir.InputBuffer):
        storage_offset -= _expression(node.args[0].meta["val"].storage_offset())
    return _inductors_as_strided(base, size, stride, storage_offset)


if _STORAGE_OFFSET not in lowering.lowerings or _STORAGE_OFFSET in lowering.fallbacks:
    lowering.register_lowering(_STORAGE_OFFSET)(_storage_offset)
if "graph_input_storage_offsets" not in inspect.unwrap(_inductors_as_strided).__code__.co_names:
    lowering.lowerings[_AS_STRIDED] = _as_strided
