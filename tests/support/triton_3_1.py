"""The language of Triton 3.1.0, as its wheel has it, and a search of a launch's source for anything newer.

It sees names and keywords. A change of meaning between releases needs that release's own compiler.
"""

import ast
import inspect
import textwrap

# Left out although 3.1 has them: `extra` and inline assembly, which are NVIDIA's.
NAMES = set(
    """PropagateNan abs advance arange argmax argmin associative_scan atomic_add atomic_and atomic_cas atomic_max
    atomic_min atomic_or atomic_xchg atomic_xor bfloat16 broadcast broadcast_to cast cat cdiv ceil clamp const
    constexpr cos cumprod cumsum debug_barrier device_assert device_print div_rn dot dtype erf exp exp2 expand_dims
    fdiv flip float16 float32 float64 floor fma full histogram int1 int16 int32 int64 int8 interleave join load log log2
    make_block_ptr max max_constancy max_contiguous maximum min minimum multiple_of num_programs permute
    pointer_type program_id rand randint randn range ravel reduce reshape rsqrt sigmoid sin softmax sort split sqrt
    sqrt_rn static_assert static_print static_range store sum swizzle2d tensor trans uint16 uint32 uint64 uint8
    umulhi view where xor_sum zeros zeros_like""".split()  # noqa: SIM905
)
KEYWORDS = {
    "dot": {"acc", "input_precision", "allow_tf32", "max_num_imprecise_acc", "out_dtype"},
    "range": {"step", "num_stages"},
    "sum": {"axis", "keep_dims"},
    "cumsum": {"axis", "reverse"},
}
"""Of the functions that have gained some since."""
OPTIONS = {"num_warps", "num_stages", "enable_fp_fusion"}


def _is_off(test, constants):
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(_is_off(value, constants) for value in test.values)
    return not constants.get(ast.unparse(test), True)


def _live(node, constants):
    """`ast.walk`, less the branches that a false constexpr turns off."""
    yield node
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and _is_off(node.test, constants):
        children = node.orelse
    for child in children:
        yield from _live(child, constants)


def newer_in(function, constants):
    """What a kernel's function, and the kernels that it calls, use of a later Triton."""
    found = set()
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for node in _live(ast.Module(definition.body, []), constants):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("tl", "tl.math"):
            found |= {node.attr} - NAMES - {"math"}
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func).removeprefix("tl.")
            found |= {ast.unparse(node.func)} & {"min", "max"}  # 3.1 makes a tensor of constants' least or greatest
            if name in KEYWORDS:
                found |= {f"{name}({word.arg}=)" for word in node.keywords if word.arg not in KEYWORDS[name]}
        elif isinstance(node, ast.Name) and (used := function.__globals__.get(node.id)) is not None:
            home = getattr(used, "__module__", None) or getattr(used, "__name__", "")
            if inspect.isfunction(inner := getattr(used, "fn", None)) and not inner.__module__.startswith("triton"):
                found |= newer_in(inner, constants)
            elif home.startswith("triton") and node.id != "tl" and type(used).__name__ != "constexpr":
                found.add(node.id)
    return found
