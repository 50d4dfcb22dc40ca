"""The adapters for FlashAttention 2, 3 and 4 and torch, against simulators of those packages."""

import json
import sys
import warnings

import pytest
import torch

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.canonical.providers import registry
from infinishim.compat import flash_attn as stand_in
from infinishim.compat.infini import ops
from infinishim.routing import explain, policy
from support import flash_simulator as simulators
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, only, prefill_call, run

pytestmark = pytest.mark.usefixtures("fresh_router")

INSTALL = {
    "fa2": simulators.install_fa2,
    "fa3": simulators.install_fa3,
    "fa4": simulators.install_fa4,
    "torch": simulators.install_torch_kernel,
}


@pytest.fixture(params=INSTALL)
def simulated(request, monkeypatch):
    if request.param == "torch" and registry.status("torch").problem:
        pytest.skip("this torch has no paged varlen attention to hold the adapter to")
    INSTALL[request.param](monkeypatch)
    with only(request.param), policy(finite_cache=True):
        yield


@pytest.mark.parametrize(
    ("call", "q_lens"),
    [(decode_call, [1, 1, 1]), (prefill_call, [1, 1, 1]), (prefill_call, [0, 1, 0]), (prefill_call, [4, 9, 2])],
)
def test_legacy_calls_fill_the_callers_out(simulated, call, q_lens):
    batch = Batch(q_lens, [300, 9, 40], heads=8, page_size=256, strided=True)
    assert_matches(run(*call(batch)), batch.expected())


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(("causal", "window"), [(True, (-1, -1)), (True, (3, -1)), (False, (-1, -1)), (False, (4, 1))])
def test_varlen_options_arrive(simulated, causal, window, paged):
    batch = Batch([4, 9], [30, 12], page_size=256)
    k, v = (batch.k_paged, batch.v_paged) if paged else (torch.cat(batch.keys), torch.cat(batch.values))
    out = flash_attn_varlen_func(
        batch.q, k, v, batch.cu_q, batch.cu_k, 9, 30, softmax_scale=0.3, causal=causal, window_size=window,
        block_table=batch.table if paged else None,
    )  # fmt: skip
    assert_matches(out, batch.expected(scale=0.3, causal=causal, window=window))


@pytest.mark.parametrize("length", [9, 256])
def test_one_length_for_all_is_expanded_to_the_batch(simulated, length):
    batch = Batch([1, 1], [length] * 2, page_size=256)
    table = batch.table[:, :1]
    out = flash_attn_with_kvcache(
        batch.q[:, None], batch.k_paged, batch.v_paged, cache_seqlens=length, block_table=table
    )
    assert_matches(out, batch.expected())


@pytest.mark.parametrize(("call", "q_lens"), [(decode_call, [1, 1]), (prefill_call, [4, 9])])
def test_provider_gets_views_of_the_callers_memory(call, q_lens, monkeypatch):
    simulator = simulators.install_fa2(monkeypatch)
    batch = Batch(q_lens, [300, 9], page_size=256, strided=True)
    with only("fa2"):
        assert not explain(*call(batch)).costs
        run(*call(batch))
    (received,) = simulator.calls
    callers = batch.q, batch.k_cache, batch.v_cache, batch.out
    assert [tensor.data_ptr() for tensor in received] == [tensor.data_ptr() for tensor in callers]


def test_build_without_a_feature_is_reported_once_and_the_next_provider_answers(monkeypatch, ledger):
    simulator = simulators.install_fa2(monkeypatch)
    simulator.failure = RuntimeError("This flash attention build does not support alibi.")
    batch = Batch([1], [9], page_size=256, alibi=True)
    with policy(providers=["fa2", "sdpa"]), pytest.warns(RuntimeWarning, match="skips provider fa2") as caught:
        for _ in range(3):
            assert_matches(run(*decode_call(batch)), batch.expected())
        decision = explain(*decode_call(batch))
    assert sum(warning.category is RuntimeWarning for warning in caught) == len(simulator.calls) == 1
    assert (decision.provider, decision.refusals["fa2"][0].code) == ("sdpa", "run-time-refusal")
    assert [(record.decision.provider, record.figures.calls) for record in ledger()] == [("sdpa", 3)]


def splits_asked_of_fa3(monkeypatch, batch, queries, heads, kv_heads, hint=0, packed=False, switches=()):
    asked = []
    simulators.install_fa3(monkeypatch, lambda *tensors, num_splits, **options: asked.append(num_splits), switches)
    q = torch.empty(batch, queries, heads, 128, dtype=torch.float16)
    cache = torch.empty(1, 256, kv_heads, 128, dtype=torch.float16)
    table, steps = torch.zeros(batch, 512, dtype=torch.int32), torch.arange(batch + 1, dtype=torch.int32)
    with only("fa3"), policy(finite_cache=True):
        if packed:
            bounds = steps * queries, steps * 2**17, queries, 2**17
            flash_attn_varlen_func(q.flatten(0, 1), cache, cache, *bounds, block_table=table)
        else:
            flash_attn_with_kvcache(q, cache, cache, cache_seqlens=steps[1:], block_table=table, num_splits=hint)
    (splits,) = asked
    return splits


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "kv_heads", "options", "splits"),
    [
        (8, 1, 32, 8, {}, 0),
        (1, 8, 32, 8, {"packed": True}, 0),
        (256, 1, 32, 8, {}, 16),
        (512, 1, 64, 1, {}, 8),
        (256, 4, 32, 8, {}, 8),
        (256, 1, 32, 8, {"hint": 200}, 32),
        (1, 128, 32, 8, {"packed": True}, 4),
        (1, 1024, 32, 8, {"packed": True}, 1),
        (8, 1, 32, 8, {"hint": 4, "switches": {"FLASHATTENTION_DISABLE_SPLIT": True}}, 1),
    ],
)
def test_fa3_splits_keys_to_fill_the_gpu_within_128_mib(batch, queries, heads, kv_heads, options, splits, monkeypatch):
    assert splits_asked_of_fa3(monkeypatch, batch, queries, heads, kv_heads, **options) == splits


def fa3_refusals(keys, values):
    q, k, v = (torch.zeros(1, rows, 1, size).half() for rows, size in ((1, keys), (256, keys), (256, values)))
    options = {"cache_seqlens": 9, "block_table": torch.zeros(1, 1, dtype=torch.int32)}
    with policy(providers=["fa3", "sdpa"], finite_cache=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        flash_attn_with_kvcache(q, k, v, **options)
        return explain(flash_attn_with_kvcache, q, k, v, **options).refusals.get("fa3", ())


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize(
    ("switch", "capability", "sizes"),
    [
        ("FLASHATTENTION_DISABLE_SM8x", (8, 0), (64, 64)),
        ("FLASHATTENTION_DISABLE_HDIM64", (9, 0), (64, 256)),
        ("FLASH_ATTENTION_DISABLE_HDIMDIFF64", (9, 0), (64, 512)),
        ("FLASH_ATTENTION_DISABLE_HDIMDIFF192", (9, 0), (192, 128)),
    ],
)
def test_fa3_refuses_what_its_build_lacks_and_would_not_report(switch, capability, sizes, is_set, monkeypatch):
    simulators.install_fa3(monkeypatch, switches={switch: is_set})
    simulators.pretend_hopper(monkeypatch, capability)
    assert [switch.rpartition("_")[2] in reason.message for reason in fa3_refusals(*sizes)] == [True] * is_set


def test_fa3_refuses_paged_values_whose_tiles_would_cross_pages(monkeypatch):
    simulators.install_fa3(monkeypatch)
    assert [reason.code for reason in fa3_refusals(64, 128)] == ["value-dim"]


def test_fa3_takes_any_number_of_splits_as_a_hint(monkeypatch):
    simulators.install_fa3(monkeypatch)
    batch = Batch([1], [9], page_size=256)
    with only("fa3"), policy(finite_cache=True):
        out = flash_attn_with_kvcache(
            batch.q[:, None], batch.k_paged, batch.v_paged, cache_seqlens=9, block_table=batch.table, num_splits=300
        )
    assert_matches(out, batch.expected())


def test_fa3_built_without_a_head_size_hands_over_to_the_next_provider(monkeypatch):
    def trimmed(*tensors, **options):
        raise RuntimeError("FlashAttention forward only supports head dimension at most 64")

    simulators.install_fa3(monkeypatch, trimmed)
    batch = Batch([1], [9], head_dim=128, page_size=256)
    with policy(providers=["fa3", "sdpa"], finite_cache=True), pytest.warns(RuntimeWarning, match="skips provider fa3"):
        assert_matches(run(*decode_call(batch)), batch.expected())


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("CUDA error: illegal")])
def test_memory_and_device_errors_propagate(error, monkeypatch):
    simulators.install_fa2(monkeypatch).failure = error
    with policy(providers=["fa2", "sdpa"]), pytest.raises(type(error), match="CUDA"):
        run(*decode_call(Batch([1], [9], page_size=256)))


def test_fa4_alone_does_not_pass_for_fa2(monkeypatch):
    simulators.install_module(monkeypatch, "flash_attn")
    assert registry.status("fa2").problem == "flash-attn 2 is not installed"


def test_fa2s_old_copy_does_not_pass_for_fa4(monkeypatch):
    simulators.install_fa4(monkeypatch, forward=lambda q, k, v, page_table=None, out=None: None)
    with pytest.warns(RuntimeWarning, match="overwritten"):
        assert "overwritten" in registry.status("fa4").problem


def test_torch_2_12_is_not_taken_for_its_paged_attention(monkeypatch, fresh_router):
    monkeypatch.setattr(torch, "__version__", "2.12.1+cu130")
    assert "needs 2.13 or later" in registry.status("torch").problem


@pytest.mark.parametrize("versions", [("2.8.3", "2.8.4"), ("2.8.4", "2.8.3")])
def test_later_fa2_builds_declare_their_sync_from_the_first_call(versions, monkeypatch):
    call = decode_call(Batch([1], [9], page_size=256))
    for version in versions:
        registry.forget()
        simulators.install_fa2(monkeypatch, version=version)
        with policy(providers=["fa2"]):
            assert [cost.code for cost in explain(*call).costs] == (["host-sync"] if version == "2.8.4" else [])


def test_fa2_keeps_its_builds_version_when_the_stand_in_is_installed_later(monkeypatch):
    simulators.install_fa2(monkeypatch, version="2.8.4")
    assert registry.status("fa2").version == "flash-attn 2.8.4"
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    with policy(providers=["fa2"]):
        assert [cost.code for cost in explain(*decode_call(Batch([1], [9], page_size=256))).costs] == ["host-sync"]


def test_missing_triton_is_no_fault_of_native(monkeypatch):
    simulators.pretend_hopper(monkeypatch)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "infinishim.kernels.attention.select", None)
    monkeypatch.delattr("infinishim.kernels.attention.select", raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        refusals = explain(*decode_call(Batch([1], [9]))).refusals
    assert [reason.message for reason in refusals["native"]] == ["triton is not installed"]


@pytest.mark.parametrize(("name", "by_default"), [("fa3", "fa3"), ("torch", "sdpa")])
def test_provider_is_chosen_unnamed_only_if_it_has_run(name, by_default, monkeypatch):
    if name == "torch" and registry.status(name).problem:
        pytest.skip("this torch has no paged varlen attention")
    INSTALL[name](monkeypatch)
    for module in ("triton", "flash_attn", "flash_attn.cute.interface"):
        monkeypatch.setitem(sys.modules, module, None)
    call = prefill_call(Batch([4], [9], page_size=256))
    assert explain(*call).provider == "sdpa"
    with policy(finite_cache=True):
        assert explain(*call).provider == by_default
        with policy(providers=[name]):
            assert explain(*call).provider == name


@pytest.mark.parametrize(
    ("tokens", "batch", "keys", "page_size", "provider"),
    [
        (2048, 4, 8192, 256, "fa4"),
        (2048, 4, 8192, 128, "native"),
        (2048, 4, 2048, 256, "native"),
        (2048, 32, 8192, 256, "native"),
        (4, 4, 8192, 256, "native"),
    ],
)
def test_order_tuned_for_long_prefill_takes_fa4_there_unless_it_could_leak(
    tokens, batch, keys, page_size, provider, monkeypatch, tmp_path
):
    simulators.install_fa4(monkeypatch)
    orders, path = {"nvidia-9.0": {"prefill-long": ["fa4"]}}, tmp_path / "tuning.json"
    path.write_text(json.dumps({"format": "infinishim-tuning", "version": 1, "orders": orders}))
    width = keys // page_size
    q, cache = torch.empty(tokens, 1, 16).half(), torch.empty(batch * width, 1, page_size, 16).half()
    table, lens, offsets = (torch.zeros(shape, dtype=torch.int32) for shape in ((batch, width), batch, batch + 1))
    with policy(tuning=path):
        decision = explain(ops.paged_attention_prefill_infinilm, q, cache, cache, table, lens, offsets, None, 1.0, q)
    assert decision.provider == provider
