"""The guard that `migrate --guard` writes, and the `infiniops` target, judge every valid decode call alike."""

import os
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from infinishim.audit.codemod.cpp import header
from infinishim.compat.infini import ops
from infinishim.core.call import Call
from infinishim.core.errors import InvalidCallError
from infinishim.core.platform import H100
from infinishim.core.specs import TensorSpec
from infinishim.routing import explain
from infinishim.routing.explaining import replay
from support.cpp import compile_program, needs_compiler, run_traced

CASES = 20 * int(os.environ.get("INFINISHIM_TEST_CASES", "200"))
NAMES = ("q", "k_cache", "v_cache", "block_tables", "seq_lens", "alibi_slopes", "scale", "out")
DTYPES = {"int32": (2, 4), "int64": (3, 8), "uint32": (6, 4), "float16": (8, 2), "bfloat16": (9, 2), "float32": (10, 4)}
"""Their numbers in C++, and their sizes."""
NVIDIA, METAX = 1, 4


def random_call(rng):
    def mostly(usual, *others):
        return rng.choice(others) if rng.random() < 0.06 else rng.choice(usual)

    def tensor(name, dtype, *shape):
        order, strides, step = list(range(len(shape))), [0] * len(shape), mostly([1], 1, 1, 2)
        if rng.random() < 0.1:
            order[:-1] = rng.sample(order[:-1], len(order) - 1)
        for axis in reversed(order):
            strides[axis] = mostly([step], 0, 1, 3) if shape[axis] == 1 else step
            step *= max(shape[axis], 1) + (rng.choice([1, 4, 8, 8]) if rng.random() < 0.03 else 0)
        size = DTYPES[dtype][1]
        offset = mostly([0], 0, 0, size, 8)
        return TensorSpec(name, NAMES.index(name), shape, tuple(strides), dtype, size, "cuda:0", offset)

    batch, kv_heads, blocks = mostly([1, 2, 5], 0), rng.choice([1, 2]), mostly([1, 3], 0)
    heads, page = kv_heads * rng.choice([1, 4]), mostly([256, 512], 1, 16, 128, 384)
    size = mostly([64, 128, 256], 1, 20, 72, 264, 576)
    value_size, dtype = mostly([size], 32), mostly(["float16", "bfloat16"], "float32")
    table_dtype = mostly(["int32"], "int64", "uint32")
    values = (
        tensor("q", dtype, batch, heads, size),
        tensor("k_cache", dtype, blocks, kv_heads, page, size),
        tensor("v_cache", dtype, blocks, kv_heads, page, value_size),
        tensor("block_tables", table_dtype, batch, rng.choice([1, 2])),
        tensor("seq_lens", mostly([table_dtype], "int32", "int64"), batch),
        rng.choice([None, tensor("alibi_slopes", "float32", heads)]),
        rng.choice([0.125, 1.0]),
        tensor("out", dtype, batch, heads, value_size),
    )
    return Call("infini.ops.paged_attention_infinilm", NAMES, values, H100)


def line(call, device=NVIDIA):
    numbers = [device]
    for spec in (value for value in call.values if not isinstance(value, float)):
        if spec is None:
            numbers += [0, 0, 0]
        else:
            numbers += [spec.ndim, DTYPES[spec.dtype][0], 4096 + spec.misalignment, *spec.shape, *spec.strides]
    return " ".join(map(str, numbers))


@needs_compiler
def test_guard_lets_through_exactly_the_calls_that_the_target_takes(tmp_path):
    (tmp_path / header.NAME).write_text(header.contents())
    program = compile_program(tmp_path / "guard", Path(__file__).parent / "samples/guard.cc", f"-I{tmp_path}")
    rng, judged = random.Random(0), []
    while len(judged) < CASES:
        try:
            judged.append((call := random_call(rng), replay(call, "infiniops")))
        except InvalidCallError:
            continue
    verdicts = run_traced(program, input="\n".join(line(call) for call, _ in judged))[0].split()
    for (call, decision), verdict in zip(judged, verdicts, strict=True):
        assert (verdict == "1") == (decision.route == "canonical"), f"{call.values}\n{decision}"

    codes = [{reason.code for reason in decision.reasons} for _, decision in judged]
    alone = Counter(min(each, default="fits") for each in codes if len(each) <= 1)
    assert alone["fits"] > CASES // 10
    assert set(alone) >= {
        "dtype", "empty-batch", "block-size", "head-dim", "value-dim", "index-dtype", "index-stride", "alignment",
    }  # fmt: skip
    fitting = next(call for call, decision in judged if decision.route == "canonical")
    assert run_traced(program, input=line(fitting, METAX))[0] == "0\n"


@pytest.mark.parametrize(
    ("table", "lengths", "codes"),
    [
        (torch.zeros(1, 2, dtype=torch.int32), torch.ones(1, dtype=torch.int32), set()),
        (torch.zeros(2, 3, dtype=torch.int32)[:1, :2].contiguous(), torch.ones(1, dtype=torch.int32), {"index-stride"}),
        (torch.zeros(1, 2, dtype=torch.int32), torch.ones(1, 2, dtype=torch.int32)[:, 0], {"index-stride"}),
    ],
    ids=["new tensors", "one row of a wider table", "one length from a column"],
)
def test_target_holds_axes_of_size_1_to_their_strides_as_upstream_does(table, lengths, codes):
    q, cache = torch.zeros(1, 2, 64, dtype=torch.float16), torch.zeros(1, 1, 256, 64, dtype=torch.float16)
    arguments = (q, cache, cache, table, lengths, None, 1.0, torch.empty_like(q))
    assert table.is_contiguous() and lengths.is_contiguous()
    decision = explain(ops.paged_attention_infinilm, *arguments, target="infiniops")
    assert {reason.code for reason in decision.reasons} == codes
    assert explain(ops.paged_attention_infinilm, *arguments, target="fa2").route == "canonical"
