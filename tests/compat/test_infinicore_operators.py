"""The infinicore entry points: their argument order, their defaults and the kinds of tensor that they take."""

import inspect
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infinishim.compat import infinicore
from infinishim.compat.infinicore.nn import functional
from infinishim.routing import InvalidCallError, LegacyFallbackWarning, explain
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches, rotate

ATTENTION = {
    "paged_attention": ([1, 1], lambda b: (b.q, b.k_cache, b.v_cache, b.table, b.lens)),
    "paged_attention_prefill": ([2, 3], lambda b: (b.q, b.k_cache, b.v_cache, b.table, b.lens, b.cu_q)),
    "mha_varlen": ([2, 3], lambda b: (b.q, b.k_paged, b.v_paged, b.cu_q, b.cu_k, b.table, 99, 99)),
    "mha_kvcache": ([2, 2], lambda b: (b.q.unflatten(0, (2, 2)), b.k_paged, b.v_paged, b.lens, b.table)),
}


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def indices(*values):
    return torch.tensor(values, device=DEVICE)


def attention_call(name, **options):
    q_lens, arguments = ATTENTION[name]
    batch = Batch(q_lens, [5, 20], device=DEVICE, **options)
    return batch, arguments(batch)


def valid_call(name):
    """An entry point, with arguments that leave it no element of an output or a cache to skip."""
    if name in ATTENTION:
        return getattr(infinicore, name), attention_call(name, unused=0.0)[1]
    delta = (*randn(2, 2, 1, 1, 64), randn(2, 1, 2, 64), -randn(2, 1, 2).abs(), randn(2, 1, 2), randn(2, 2, 64, 64))
    args = {
        "paged_caching": (randn(2, 2, 4, 8), randn(2, 2, 4, 8), randn(2, 2, 8), randn(2, 2, 8), indices(6, 1)),
        "kv_caching": (randn(2, 2, 4, 8), randn(2, 2, 4, 8), randn(2, 2, 1, 8), randn(2, 2, 1, 8), indices(3, 1)),
        "rope": (randn(2, 2, 8), indices(3, 1), randn(4, 4), randn(4, 4), functional.RopeAlgo.GPT_J),
        "random_sample": (randn(50), 0.7, 0.9, 5, 1.0),
        "causal_conv1d": (randn(2, 3, 8), randn(2, 8, 3), randn(8, 1, 4)),
        "recurrent_gated_delta_rule": delta,
        "chunk_gated_delta_rule": delta,
        "fused_gated_delta_net_gating": (randn(2), randn(2, 3, 2), randn(2, 3, 2), randn(2)),
    }[name]
    return getattr(infinicore if name.endswith("caching") else functional, name), args


EVERY = [
    *ATTENTION, "paged_caching", "kv_caching", "rope", "random_sample", "causal_conv1d",
    "recurrent_gated_delta_rule", "chunk_gated_delta_rule", "fused_gated_delta_net_gating",
]  # fmt: skip


def each_tensor(function, args):
    return [function(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", EVERY)
def test_either_kind_of_tensor_gives_its_own_kind_and_the_same_answer(name):
    function, args = valid_call(name)
    wrapped = function(*each_tensor(lambda tensor: infinicore.from_torch(tensor.clone()), args))
    for ours, plain in zip(as_tuple(wrapped), as_tuple(function(*args)), strict=True):
        assert (type(ours), type(plain)) == (infinicore.Tensor, torch.Tensor)
        torch.testing.assert_close(ours._underlying, plain)


@pytest.mark.parametrize("name", EVERY)
def test_entry_point_compiles_as_one_graph_and_matches_eager(name):
    function, args = valid_call(name)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*each_tensor(torch.clone, args)), function(*args))


def test_new_batch_size_does_not_recompile():
    compiled = torch.compile(infinicore.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    batch = Batch([1] * 7, [9] * 7, device=DEVICE)
    for size, stance in ((5, "default"), (6, "fail_on_recompile")):
        q, table, lens = (tensor[:size].clone() for tensor in (batch.q, batch.table, batch.lens))
        with torch.compiler.set_stance(stance):
            out = compiled(q, batch.k_cache, batch.v_cache, table, lens)
        assert_matches(out, batch.expected(scale=1.0)[:size])


@pytest.mark.parametrize("name", EVERY)
def test_what_is_no_tensor_is_named(name):
    function, args = valid_call(name)
    first = next(iter(inspect.signature(function).parameters))
    with pytest.raises(InvalidCallError, match=f"{name}: {first} is None; needs a strided tensor"):
        function(None, *args[1:])


@pytest.mark.parametrize("name", ATTENTION)
def test_scale_defaults_to_one(name):
    batch, args = attention_call(name, dtype=torch.float32, head_dim=16)
    assert_matches(getattr(infinicore, name)(*args), batch.expected(scale=1.0))


@pytest.mark.parametrize("name", ATTENTION)
def test_given_out_is_written_and_returned_itself(name):
    batch, args = attention_call(name, strided=True, alibi=True)
    *inputs, out = each_tensor(infinicore.from_torch, (*args, batch.slopes, batch.scale, batch.out.view(args[0].shape)))
    assert getattr(infinicore, name)(*inputs, out=out) is out
    assert_matches(batch.out, batch.expected())
    assert explain(getattr(infinicore, name), *inputs).route == "canonical"


def test_history_lens_is_the_total_length():
    b = Batch([2], [5], device=DEVICE)
    out = infinicore.paged_attention_prefill(
        b.q, b.k_cache, b.v_cache, b.table, history_lens=indices(5).int(), cu_seqlens_q=b.cu_q, scale=b.scale
    )
    assert_matches(out, b.expected())


@pytest.mark.parametrize("name", ["paged_caching", "kv_caching"])
def test_caches_come_first_and_are_returned(name):
    function, (k_cache, v_cache, k, v, where) = valid_call(name)
    expected = [k_cache.clone(), v_cache.clone()]
    for cache, rows in zip(expected, (k, v), strict=True):
        for row, (first, token) in zip(rows, [(1, 2), (0, 1)] if rows.ndim == 3 else [(0, 3), (1, 1)], strict=True):
            cache[first, :, token] = row.view(2, 8)
    returned = function(k_cache, v_cache, k, v, where)
    assert returned[0] is k_cache and returned[1] is v_cache
    torch.testing.assert_close(list(returned), expected, rtol=0, atol=0)


def test_gpt_j_interleaves_and_the_default_takes_halves():
    _, (x, positions, sin, cos, gpt_j) = valid_call("rope")
    assert_matches(functional.rope(x, positions, sin, cos), rotate(x, cos[positions], sin[positions], False))
    expected = rotate(x, cos[positions], sin[positions], True)
    assert functional.rope(x, positions, sin, cos, gpt_j, out=x) is x
    assert_matches(x, expected)
    with pytest.raises(InvalidCallError, match="algo is True"):
        functional.rope(x, positions, sin, cos, True)


def test_new_outputs_have_upstreams_shape_dtype_and_layout():
    _, (x, *rest) = valid_call("rope")
    assert functional.rope(x.transpose(0, 1), *rest).is_contiguous()
    token = functional.random_sample(indices(1, 9, 3).half(), 0.0, 0.9, 2, 1.0)
    assert (token.shape, token.dtype, token.item()) == ((), torch.int32, 1)
    gating, args = valid_call("fused_gated_delta_net_gating")
    assert [out.dtype for out in gating(*each_tensor(torch.Tensor.half, args))] == [torch.float32] * 2
    recurrent, (q, k, v, *rest) = valid_call("recurrent_gated_delta_rule")
    torch.testing.assert_close(recurrent(q[:, 0], k[:, 0], v[:, 0], *rest), recurrent(q, k, v, *rest))


def test_gating_writes_and_returns_the_given_pair():
    gating, args = valid_call("fused_gated_delta_net_gating")
    pair = randn(2, 3, 2), randn(2, 3, 2)
    assert gating(*args, out=pair) is pair
    torch.testing.assert_close(pair[1], args[2].sigmoid())
    with pytest.raises(InvalidCallError, match="needs a pair of tensors"):
        gating(*args, out=pair[0])


def test_dense_varlen_with_another_value_size_honours_the_real_offsets():
    """Eight tokens and a bound of 4 look like two sequences of 4, which is what upstream would assume."""
    b = Batch([3, 1, 4], [3, 1, 4], head_dim=192, value_dim=128, device=DEVICE)
    args = b.q, torch.cat(b.keys), torch.cat(b.values), b.cu_q, b.cu_k, None, 4, 4, None, b.scale
    out = infinicore.mha_varlen(*args)
    assert out.shape == (8, 4, 128)
    assert_matches(out, b.expected())
    assert "value-dim" in [reason.code for reason in explain(infinicore.mha_varlen, *args).reasons]


@pytest.mark.parametrize("name", ["paged_attention", "paged_attention_prefill"])
def test_mla_runs_on_one_pool_with_slot_stride_1088(name):
    b, _ = attention_call(name, kv_heads=1, head_dim=576, value_dim=512)
    pool = infinicore.from_torch(torch.full((len(b.k_cache), 1, 16, 1088), torch.nan, dtype=b.q.dtype, device=DEVICE))
    b.k_cache, b.v_cache = pool.narrow(3, 0, 576), pool.narrow(3, 576, 512)
    slots = [pages[at // 16] * 16 + at % 16 for pages, n in zip(b.pages, b.kv_lens, strict=True) for at in range(n)]
    infinicore.paged_caching(b.k_cache, b.v_cache, torch.cat(b.keys), torch.cat(b.values), indices(*slots))
    out = getattr(infinicore, name)(*ATTENTION[name][1](b), scale=b.scale)
    assert (b.v_cache.stride(2), out.shape) == (1088, (len(b.q), 4, 512))
    assert_matches(out, b.expected())


def test_wrapped_tensors_cost_no_torch_work_that_plain_ones_do_not():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    batch, args = attention_call("paged_attention", strided=True)
    infinicore.paged_attention(*args, out=batch.out)
    logs = []
    for *inputs, out in ((*args, batch.out), each_tensor(infinicore.from_torch, (*args, batch.out))):
        logs.append(seen := [])
        with Log():
            infinicore.paged_attention(*inputs, out=out)
    assert logs[0] == logs[1]


def test_fallback_warning_points_at_the_callers_line():
    _, args = attention_call("paged_attention", index_dtype=torch.int64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        line = inspect.currentframe().f_lineno
        infinicore.paged_attention(*args)
        infinicore.paged_attention(*each_tensor(infinicore.from_torch, args))
    sites = [(w.filename, w.lineno - line) for w in caught if w.category is LegacyFallbackWarning]
    assert sites == [(__file__, 1), (__file__, 2)]
