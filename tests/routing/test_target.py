"""The policy key `target` holds calls to a contract, whatever device runs them."""

import pytest
import torch

from infinishim import canonical
from infinishim.compat import infinicore
from infinishim.compat.infini import ops
from infinishim.routing import NoProviderError, explain, policy
from support import DEVICE
from support.operators import EXAMPLES, spread
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, run


def by_ops(batch):
    ops.flash_attn_with_kvcache(
        batch.q[:, None], batch.k_paged, batch.v_paged, cache_seqlens=batch.lens, block_table=batch.table,
        out=batch.out[:, None],
    )  # fmt: skip


def by_canonical(batch):
    canonical.flash_attn_with_kvcache(
        batch.q[:, None], batch.k_paged, batch.v_paged, cache_seqlens=batch.lens, block_table=batch.table,
        out=batch.out[:, None],
    )  # fmt: skip


def by_infinicore(batch):
    infinicore.mha_kvcache(
        batch.q[:, None], batch.k_paged, batch.v_paged, batch.lens, batch.table, None, batch.scale,
        out=batch.out[:, None],
    )  # fmt: skip


def decode(**options):
    return Batch([1, 1], [5, 20], device=DEVICE, **options)


@pytest.mark.parametrize("target", ["infiniops", "fa2"])
@pytest.mark.parametrize("call", [by_ops, by_canonical, by_infinicore])
def test_program_migrated_at_page_size_256_is_stopped_at_16(call, target):
    fits, small = decode(page_size=256), decode(page_size=16)
    for _ in range(3):  # a plan and its guard from before the target must not let it through
        call(small)
    small.out.fill_(7)
    with policy(target=target):
        call(fits)
        with pytest.raises(NoProviderError, match=rf"(?s)contract of the target {target}.*\[block-size\]"):
            call(small)
    assert_matches(fits.out, fits.expected())
    assert (small.out == 7).all()


def test_legacy_call_outside_the_target_takes_the_legacy_route():
    batch = decode(page_size=16)
    with policy(target="infiniops"):
        decision = explain(*decode_call(batch))
        assert (decision.route, [reason.code for reason in decision.reasons]) == ("legacy", ["block-size"])
        assert_matches(run(*decode_call(batch)), batch.expected())
        with policy(fallback=False), pytest.raises(NoProviderError, match="block-size"):
            run(*decode_call(batch))


@pytest.mark.parametrize(
    ("name", "argument", "change", "words"),
    [
        ("rotary_embedding", "positions", torch.Tensor.int, "index-dtype"),
        ("scaled_softmax", "input", spread, "not-contiguous"),
        ("topk_softmax", "topk_weights", spread, "not-contiguous"),
        ("top_k_top_p_sampler", "out", torch.Tensor.long, "dtype"),
        ("top_k_top_p_sampling_from_logits", "top_k", lambda k: k[:1], "shape"),
        ("top_k_top_p_sampling_from_logits", "deterministic", lambda _: False, "deterministic"),
        ("softmax", "dtype", lambda _: torch.float32, "dtype"),
        ("flash_attn_varlen_func", "deterministic", lambda _: True, "deterministic"),
    ],
)
def test_what_only_our_stand_in_takes_is_refused_for_upstream(name, argument, change, words):
    keywords = EXAMPLES[name](3).keywords
    keywords[argument] = change(keywords[argument])
    getattr(ops, name)(**keywords)
    with policy(target="infiniops"), pytest.raises(NoProviderError, match=words):
        getattr(ops, name)(**keywords)


def test_stride_of_an_axis_of_size_1_is_refused_and_the_remedy_mends_it():
    batch = Batch([1], [5], page_size=256, device=DEVICE)
    batch.table = batch.table.repeat(2, 3)[:1, :2]
    with policy(target="infiniops"):
        for mend in (torch.Tensor.contiguous, torch.clone):
            batch.table = mend(batch.table)
            with pytest.raises(NoProviderError, match=r"clone\(memory_format=torch.contiguous_format\)"):
                by_ops(batch)
        batch.table = batch.table.clone(memory_format=torch.contiguous_format)
        by_ops(batch)
    assert_matches(batch.out, batch.expected())


def test_rotation_of_no_queries_and_keys_is_refused_for_upstream():
    positions, query, key, *rest = EXAMPLES["rotary_embedding"](2).args
    with policy(target="infiniops"):
        ops.rotary_embedding(positions[:0], query[:0], None, *rest)
        with pytest.raises(NoProviderError, match="empty-batch"):
            ops.rotary_embedding(positions[:0], query[:0], key[:0], *rest)


@pytest.mark.parametrize("name", sorted(name for name in EXAMPLES if not name.startswith("flash_attn")))
def test_call_inside_upstreams_contract_runs_as_ever(name):
    example = EXAMPLES[name](3)
    with policy(target="infiniops"):
        getattr(ops, name)(*example.args)
    example.assert_written()
