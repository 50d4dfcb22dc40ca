"""Layout and policy in; route, reasons and answer out."""

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.routing import NoProviderError, explain, policy
from support.flash_simulator import install_fa2
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, prefill_call, run

P256 = {"page_size": 256}
MATRIX = [
    (P256, ["fa2"], "fa2", set()),
    ({"page_size": 512, "token_major": True, "strided": True, "alibi": True}, ["fa2"], "fa2", set()),
    ({}, ["fa2"], None, {"block-size"}),
    ({}, ["fa2", "sdpa"], "sdpa", {"block-size"}),
    (P256, ["sdpa", "fa2"], "sdpa", set()),
    ({**P256, "index_dtype": torch.int64}, ["fa2", "sdpa"], None, {"index-dtype"}),
    ({"index_dtype": torch.uint32}, ["fa2"], None, {"block-size", "index-dtype"}),
    ({**P256, "dtype": torch.float32}, ["fa2"], None, {"dtype"}),
    ({**P256, "head_dim": 20}, ["fa2"], None, {"head-dim", "alignment"}),
    ({**P256, "head_dim": 576, "value_dim": 512}, ["fa2", "sdpa"], None, {"head-dim", "value-dim"}),
    (P256, [], None, {"policy"}),
]


def codes(decision):
    return {reason.code for reasons in decision.refusals.values() for reason in reasons}


@pytest.mark.parametrize(("call", "q_lens"), [(decode_call, [1, 1]), (prefill_call, [5, 3])])
@pytest.mark.parametrize(("layout", "providers", "provider", "refused_for"), MATRIX)
def test_fallback_matrix(layout, providers, provider, refused_for, call, q_lens, fresh_router, monkeypatch):
    simulator = install_fa2(monkeypatch)
    batch = Batch(q_lens, [20, 9], **layout)
    with policy(providers=providers):
        decision = explain(*call(batch))
        assert batch.out.isnan().all()
        assert_matches(run(*call(batch)), batch.expected())
    assert (decision.route, decision.provider) == ("canonical" if provider else "legacy", provider)
    assert codes(decision) == refused_for
    assert len(simulator.calls) == (provider == "fa2")


def test_without_fallback_the_error_lists_the_inputs_and_every_refusal():
    batch = Batch([1], [9], index_dtype=torch.int64)
    with policy(providers=["fa2", "sdpa"], fallback=False), pytest.raises(NoProviderError) as caught:
        run(*decode_call(batch))
    for part in ("paged_attention_infinilm", "(3, 2, 16, 64)", "fa2", "sdpa", "[block-size] block size is 16; needs"):
        assert part in str(caught.value)
    assert str(caught.value).count("[index-dtype] block_tables is int64; needs int32") == 2
    assert batch.out.isnan().all()


def test_misaligned_view_is_refused_by_fa2_although_an_aligned_one_was_just_taken(fresh_router, monkeypatch):
    simulator = install_fa2(monkeypatch)
    batch = Batch([1], [9], page_size=256)
    with policy(providers=["fa2"]):
        for _ in range(3):
            run(*decode_call(batch))
        batch.q = torch.randn(batch.q.numel() + 1).half()[1:].view_as(batch.q)
        assert_matches(run(*decode_call(batch)), batch.expected())
        assert codes(explain(*decode_call(batch))) == {"alignment"}
    assert len(simulator.calls) == 3


def test_changed_scalar_stride_or_policy_is_noticed_on_a_repeated_call(ledger):
    batch = Batch([1, 1], [9, 20], heads=2)
    for change in ("scale", "q", "slopes"):
        for _ in range(3):
            run(*decode_call(batch))
        changed = {"scale": 0.5, "q": batch.q.transpose(0, 1), "slopes": torch.rand(2)}
        setattr(batch, change, changed[change])
        assert_matches(run(*decode_call(batch)), batch.expected())
    for providers in (None, None, None, []):
        with policy(providers=providers):
            run(*decode_call(batch))
    assert [record.figures.calls for record in ledger() if record.decision.route == "legacy"] == [1]


@pytest.mark.parametrize(
    ("target", "layout", "refused_for"),
    [
        ("fa2", P256, set()),
        ("fa2", {}, {"block-size"}),
        ("infiniops", {"dtype": torch.float32}, {"block-size", "dtype"}),
        ("native", {"dtype": torch.float32}, set()),
        ("torch", {}, {"block-size"}),
        ("fa3", {}, {"nan-leak"}),
        ("fa4", {"page_size": 128}, {"nan-leak"}),
        ("fa4", {"head_dim": 192, "value_dim": 128}, set()),
    ],
)
def test_target_answers_without_its_package_or_device(target, layout, refused_for):
    call = decode_call(Batch([1], [9], **layout))
    decision = explain(*call, target=target)
    assert (codes(decision), decision.provider) == (refused_for, None if refused_for else target)
    with policy(finite_cache=True, fallback=False):
        assert codes(explain(*call, target=target)) == refused_for - {"nan-leak"}


def test_decision_prints_each_reason_with_its_remedy():
    assert str(explain(*decode_call(Batch([1], [9])), target="fa2")) == (
        "legacy\nfa2 refuses:\n"
        "  [block-size] block size is 16; needs a multiple of 256 (allocate the cache with block_size=256)"
    )


def test_naming_an_attention_provider_leaves_the_cache_write_canonical():
    batch = Batch([1], [4])
    args = batch.keys[0], batch.values[0], torch.arange(4), batch.k_cache, batch.v_cache
    with policy(providers=["fa2"], fallback=False):
        assert explain(ops.paged_caching_infinilm, *args).provider == "sdpa"
    assert explain(ops.paged_caching_infinilm, *args, target="fa2").route == "canonical"


def test_explain_neither_warns_nor_counts(ledger, fresh_router, recwarn):
    explain(*decode_call(Batch([1], [9], index_dtype=torch.int64)))
    assert not ledger()
    assert not recwarn


def test_explain_rejects_other_functions_and_unknown_targets():
    with pytest.raises(TypeError, match="needs an operator"):
        explain(print, "never printed")
    with pytest.raises(ValueError, match="target is 'fa9'; needs one of infiniops, native"):
        explain(*decode_call(Batch([1], [9])), target="fa9")
