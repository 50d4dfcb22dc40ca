"""Keep a compiled graph from being reused for other views of a pool. Imported only while compiling.

When inputs of a graph may overlap and one is written, as the K and V of `pool[layer].unbind(1)` are, torch passes
the graph their common buffer and compiles their offsets in. Neither its guards nor its disk cache know of those
offsets, so the next layer's call would write into this layer's cache.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef


@torch.compiler.assume_constant_result
def watch_inputs() -> None:
    """Have the graph that Dynamo is tracing looked over once all its inputs are known."""
    output = InstructionTranslator.current_tx().output
    if _pin_offsets not in output.register_finalizer_fns:
        output.add_graph_finalizer(_pin_offsets)


def _pin_offsets(module: GraphModule) -> None:
    graph = module.graph
    for node in _merged_inputs(module):
        offset = _tensor(node).storage_offset()
        if isinstance(offset, int):  # a symbolic one is an input of the graph
            source = TensorPropertySource(node.meta["grapharg"].source, TensorProperty.STORAGE_OFFSET)
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
        # Dead code, which goes into the key of the disk cache.
        with graph.inserting_before(graph.output_node()):
            graph.call_function(operator.getitem, ((f"{node.name} at {offset}",), 0))
    module.recompile()


def _merged_inputs(module: GraphModule) -> Iterator[Node]:
    """The inputs that torch will rebuild from a buffer into which one of our operators writes."""
    written, sharing = set(_written_buffers(module)), defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("example_value"), torch.Tensor) and _buffer(node) in written:
            sharing[_buffer(node)].append(node)
    for nodes in sharing.values():
        if len(nodes) > 1 and _may_overlap([_tensor(node) for node in nodes]):
            yield from nodes


def _may_overlap(tensors: list[torch.Tensor]) -> bool:
    numbers = (number for each in tensors for number in (*each.shape, *each.stride(), each.storage_offset()))
    symbolic = any(isinstance(number, torch.SymInt) for number in numbers)
    with InstructionTranslator.current_tx().output.shape_env.suppress_guards():
        return bool(compute_overlapping_tensors(tensors, symbolic=symbolic))


def _written_buffers(module: GraphModule) -> Iterator[StorageWeakRef]:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if getattr(node.target, "namespace", "") == "infinishim":
                for declared, value in zip(node.target._schema.arguments, node.args, strict=True):
                    if declared.alias_info is not None and value is not None:
                        yield _buffer(value)


def _tensor(node: Node) -> torch.Tensor:
    return node.meta["example_value"]


def _buffer(node: Node) -> StorageWeakRef:
    return StorageWeakRef(_tensor(node).untyped_storage())
