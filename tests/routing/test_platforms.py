"""Where upstream has each operator."""

import pytest

from infinishim.routing.catalogue import CATALOGUE, ENTRIES, availability, missing_on, platform_named, whereabouts

GPUS = ["nvidia", "iluvatar", "metax", "moore"]


def test_paged_attention_loses_three_platforms_by_moving():
    assert list(availability("paged_attention_infinilm")) == GPUS
    assert whereabouts("flash_attn_with_kvcache") == "nvidia with WITH_LINKED=ON and a flash-attn wheel"
    assert [name for name in GPUS if missing_on("flash_attn_varlen_func", name)] == GPUS[1:]


def test_a_stock_cpu_build_has_two_legacy_operators_and_four_of_their_successors():
    legacy = [entry for entry in ENTRIES if entry.kind == "deprecated"]
    assert {entry.name for entry in legacy if availability(entry.name).get("cpu") == ""} == {
        "causal_softmax_infinilm", "top_k_top_p_sample_infinilm",
    }  # fmt: skip
    assert {entry.successor for entry in legacy if availability(entry.successor).get("cpu") == ""} == {
        "causal_softmax", "relu", "silu_and_mul", "top_k_top_p_sampling_from_logits",
    }  # fmt: skip


def test_an_operator_that_needs_a_build_option_is_not_missing():
    assert missing_on("gelu", "ascend") is None
    assert whereabouts("gelu") == "nvidia, iluvatar, metax, moore; cambricon, ascend, hygon, cpu with WITH_TORCH=ON"


def test_entry_points_share_their_twins_recipes():
    assert CATALOGUE["infinicore.nn.functional.rope"].twin.name == "rotary_embedding_infinilm"
    assert CATALOGUE["infinicore.kv_caching"].successor == "reshape_and_cache_flash"
    assert CATALOGUE["infinicore.mha_varlen"].twin is None


def test_unknown_platform_is_refused_with_the_known_ones():
    assert platform_named("MetaX") == "metax"
    with pytest.raises(ValueError, match="--platform is 'cuda'; needs one of nvidia, iluvatar"):
        platform_named("cuda")
