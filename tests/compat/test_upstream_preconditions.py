"""Which valid calls may be handed to upstream's kernels."""

import inspect

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.compat.upstream.preconditions import CORE_VENDORS, LIMITS, meets_preconditions
from infinishim.routing.catalogue import ENTRIES, OPS
from infinishim.routing.operators import route_named

LEGACY = [entry for entry in ENTRIES if entry.kind != "current"]
F32, F64, I32, I64 = torch.float32, torch.float64, torch.int32, torch.int64


def t(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def gapped(*shape, dtype=torch.float16, axis=-1):
    """With every other slice of `axis` left out."""
    whole = list(shape)
    whole[axis] *= 2
    return t(*whole, dtype=dtype).movedim(axis, 0)[::2].movedim(0, axis)


def paged(d=64, dv=None, index=I64, dtype=torch.float16, prefill=False, q=None):
    caches = t(2, 1, 4, d, dtype=dtype), t(2, 1, 4, dv or d, dtype=dtype)
    vectors = [t(2, dtype=I64), t(3, dtype=I64)][: 1 + prefill]
    q = t(2, 2, d, dtype=dtype) if q is None else q
    return q, *caches, t(2, 1, dtype=index), *vectors, None, 1.0, t(2, 2, dv or d, dtype=dtype)


def caching(k=None, dv=8, slots=2):
    return t(2, 2, 8) if k is None else k, t(2, 2, dv), t(slots, dtype=I64), t(2, 2, 4, 8), t(2, 2, 4, dv)


def dense_caching(dv=8):
    return t(2, 2, 1, 8), t(2, 2, 1, dv), t(2, dtype=I32), t(2, 2, 4, 8), t(2, 2, 4, dv)


def varlen(dv):
    return t(4, 2, 192), t(4, 2, 192), t(4, 2, dv), t(3, dtype=I32), t(3, dtype=I32), None, 2, 2, None, 1.0, t(4, 2, dv)


def kvcache(page):
    return t(2, 1, 2, 64), *t(2, 2, page, 1, 64), t(2, dtype=I32), t(2, 1, dtype=I32), None, 1.0, t(2, 1, 2, 64)


def rotary(ids=(2, 3), rows=3, table=F32):
    return t(2, 3, 1, 8), t(*ids, dtype=I64), *t(2, rows, 4, dtype=table), True, t(2, 3, 1, 8)


def sample(logits):
    return logits, 0.5, 0.5, 2, 1.0, t(dtype=I32)


def conv(dtype):
    return t(1, 1, 4, dtype=dtype), t(1, 1, 1, dtype=dtype), None, (0,), (1,), (1,), 1, t(1, 1, 4, dtype=dtype)


PAIR, EMPTY = (t(2, 2), t(2, 2)), (t(0, 2), t(0, 2))

# For each operator: a call that upstream serves, and then calls that only we do.
CALLS = {
    "paged_attention_infinilm": [paged(), paged(256), paged(576, 512), paged(index=I32), paged(dtype=F32)],
    "paged_attention_prefill_infinilm": [paged(prefill=True), paged(prefill=True, q=gapped(2, 2, 64))],
    "paged_caching_infinilm": [caching(slots=1), caching(dv=4), caching(gapped(2, 2, 8, axis=1))],
    "kv_caching_infinilm": [dense_caching(), dense_caching(dv=4)],
    "rotary_embedding_infinilm": [rotary(), rotary(ids=(1, 3)), rotary(rows=2), rotary(table=F64)],
    "random_sample_infinilm": [sample(t(4)), sample(gapped(4))],
    "top_k_top_p_sample_infinilm": [(t(2, 4), None, None, 1, 0, t(2, dtype=dtype)) for dtype in (I32, I64)],
    "topksoftmax_infinilm": [(t(2, 4), 2, True, t(2, 2, dtype=F32), t(2, 2, dtype=dtype)) for dtype in (I32, I64)],
    "gelu_infinilm": [(x, "", out) for x, out in (PAIR, EMPTY)],
    "gelutanh_infinilm": [PAIR, EMPTY],
    "relu_infinilm": [PAIR, EMPTY],
    "sigmoid_infinilm": [PAIR, EMPTY],
    "silu_and_mul_infinilm": [(t(2, 4), t(2, 2)), (gapped(2, 4), t(2, 2))],
    "softmax_infinilm": [(t(2), 0, None, t(2)), (t(2), 0, F32, t(2, dtype=F32))],
    "scaled_softmax_infinilm": [(t(2, 2), 1.0, t(2, 2)), (gapped(2, 2), 1.0, t(2, 2))],
    "causal_softmax_infinilm": [PAIR, (t(1, 1, 2, 2), t(1, 1, 2, 2)), (gapped(2, 2), t(2, 2))],
    "rearrange_infinilm": [PAIR, tuple(t(2, 2, dtype=torch.complex64))],
    "zeros_infinilm": [PAIR, EMPTY],
    "conv_infinilm": [conv(F32), conv(F64)],
    "paged_attention": [paged(576, 512), paged(192, 128), paged(q=gapped(2, 2, 64, axis=1))],
    "paged_attention_prefill": [paged(256, prefill=True), paged(32, prefill=True)],
    "paged_caching": [caching(dv=4), caching(slots=1)],
    "kv_caching": [dense_caching(), dense_caching(dv=4)],
    "mha_varlen": [varlen(192), varlen(128)],
    "mha_kvcache": [kvcache(256), kvcache(16)],
    "rope": [rotary(ids=(3,), table=torch.float16), rotary(table=F32)],
    "random_sample": [sample(t(4)), sample(gapped(4))],
}


@pytest.mark.parametrize("entry", LEGACY, ids=lambda entry: entry.name)
def test_upstream_gets_the_calls_it_serves_and_no_others(entry):
    route = route_named(entry.qualified)
    served, *others = (meets_preconditions(route.operator.describe(args)[0]) for args in CALLS[entry.name])
    assert served and not any(others)


def test_every_wrapped_operator_has_its_limits():
    assert set(LIMITS) == {entry.qualified for entry in LEGACY}
    assert set(CORE_VENDORS) == {entry.name for entry in LEGACY if entry.module != OPS}


def test_contract_order_is_upstreams_order_so_a_fallback_can_pass_arguments_on():
    for entry in LEGACY:
        if entry.module == OPS:
            names = [parameter.name for parameter in route_named(entry.qualified).operator.parameters]
            signature = inspect.signature(getattr(ops, entry.name))
            assert list(signature.parameters) == [*names, "stream", "implementation_index"]
