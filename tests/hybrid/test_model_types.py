"""`plan_capacity` against transformers' causal language models, and the models that InfiniLM serves.

Every class's config is read. `INFINISHIM_ALL_MODELS=1` also runs every class, which takes minutes; by default a few do.
"""

import functools
import inspect
import os

import pytest

from infinishim.cache import plan_capacity
from infinishim.cache.model_types import _known

transformers = pytest.importorskip("transformers")

from support.model_caches import cached_elements, loaded, saved, small_settings  # noqa: E402

CAUSAL = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PLANNED = [kind for kind in CAUSAL if "refused" not in _known().get(kind, {})]
WITHOUT_A_DEFAULT = ("gemma4_assistant", "musicgen", "musicgen_melody")
USUAL = ("gpt2", "mimo_v2_flash", "deepseek_v3", "qwen3_next")
RUN = [kind for kind in PLANNED if kind in USUAL or os.environ.get("INFINISHIM_ALL_MODELS")]


def planned(config):
    """Elements for a token, and for a request's state."""
    found = plan_capacity(config, memory_bytes=2**50, state_slots=1, block_size=1, dtype="float32", ssm_dtype="float32")
    return found.block_bytes // 4, found.state_bytes // 4


def planned_or_refused(config):
    try:
        return planned(config)
    except ValueError:
        return None


def decoder(settings):
    return settings.get("text_config") or settings


def changed(settings, drop=(), **changes):
    inner = {key: value for key, value in decoder(settings).items() if key not in drop} | changes
    return settings | {"text_config": inner} if settings.get("text_config") else inner


small = functools.cache(small_settings)


@pytest.mark.parametrize("kind", RUN)
def test_plan_is_what_the_model_caches_with_or_without_keys_that_its_class_may_not_read(kind):
    settings = small(kind)
    assert planned(settings) == cached_elements(loaded(settings))
    for keys in ({"head_dim": 96}, {"num_key_value_heads": 3}, {"v_head_dim": 32, "kv_channels": 32}):
        if absent := {key: value for key, value in keys.items() if key not in decoder(settings)}:
            stray = changed(settings, **absent)
            try:
                cached = cached_elements(loaded(stray))
            except (RuntimeError, AttributeError):  # half of the class reads the key, so no such model exists
                continue
            assert planned_or_refused(stray) in (None, cached), absent


def test_a_key_that_is_left_out_has_its_classes_default_or_is_asked_for():
    wrong = []
    for kind in PLANNED:
        for key in decoder(small(kind)):
            if any(word in key for word in ("head", "layer", "hidden_size", "kv", "n_embd", "d_model", "query")):
                partial = changed(small(kind), drop=[key])
                try:
                    whole = saved(loaded(partial))
                except Exception:  # the class's default does not fit the other sizes
                    continue
                if planned_or_refused(partial) not in (None, planned_or_refused(whole)):
                    wrong.append((kind, key))
    assert not wrong


def test_a_config_of_nothing_but_its_type_is_planned_as_its_class_fills_it_in_or_refused():
    found = {kind: planned_or_refused({"model_type": kind}) for kind in PLANNED}
    filled = {kind: planned(saved(transformers.AutoConfig.for_model(kind))) for kind in PLANNED if found[kind]}
    assert {kind: found[kind] for kind in filled} == filled
    assert "gemma3" in filled


def test_a_size_is_read_under_every_name_that_its_class_takes():
    wrong, tried = [], set()
    for kind in PLANNED:
        config = loaded(small(kind)).get_text_config()
        usual = {"num_hidden_layers", "hidden_size", "num_attention_heads"}
        others = [pair for pair in config.attribute_map.items() if usual & set(pair)]
        others += [("n_embed", "hidden_size")] * ('"n_embed"' in inspect.getsource(type(config).__post_init__))
        for other, key in others:
            renamed = changed(small(kind), drop=[key], **{other: getattr(config, key)})
            assert getattr(loaded(renamed).get_text_config(), key) == getattr(config, key)
            tried.add(other)
            if planned(renamed) != planned(small(kind)):
                wrong.append((kind, other))
    assert not wrong
    assert {"n_embed", "hidden_size"} <= tried


def test_a_model_type_that_is_not_known_is_planned_from_its_keys_alone_or_refused():
    """As for a class that comes with a model's weights. MiMo doubles some layers' heads, and no key tells."""
    wrong = []
    for kind in CAUSAL:
        if kind not in ("mimo_v2_flash", *WITHOUT_A_DEFAULT):
            settings = saved(transformers.AutoConfig.for_model(kind))
            stranger = changed(settings, model_type="stranger")
            if planned_or_refused(stranger) not in (None, planned_or_refused(settings)):
                wrong.append(kind)
    assert not wrong


GEMMA_3_12B = {"hidden_size": 3840, "num_attention_heads": 16, "num_hidden_layers": 48, "num_key_value_heads": 8}
LLAMA_LIKE = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
LATENT = {"num_hidden_layers": 61, "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
CHATGLM = {
    "model_type": "chatglm", "num_layers": 28, "hidden_size": 4096, "num_attention_heads": 32, "kv_channels": 128,
    "multi_query_attention": True, "multi_query_group_num": 2,
}  # fmt: skip
GROUPED = "deepseek ernie4_5_moe_vl fm9g fm9g7b internlm3 minicpm minicpm4 minicpm_eagle minicpmv videonsa"


@pytest.mark.parametrize(
    ("config", "half_precision_bytes"),
    [
        ({"model_type": "gemma3", "text_config": GEMMA_3_12B | {"model_type": "gemma3_text"}}, 393_216),
        ({"model_type": "gemma3", "text_config": GEMMA_3_12B}, 393_216),
        ({"model_type": "mimo_v2_flash", "layer_types": ["full_attention"] * 9 + ["sliding_attention"] * 39}, 222_720),
        ({"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}, 36_864),
        ({"model_type": "bloom", "n_layer": 24, "num_attention_heads": 16, "n_embed": 1024}, 98_304),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 524_288),
        (
            {"model_type": "qwen3_vl", "text_config": LLAMA_LIKE | {"hidden_size": 2560, "num_key_value_heads": 8}},
            2**17,
        ),
        ({"model_type": "kimi_k25", "text_config": LATENT | {"model_type": "kimi_k2"}}, 61 * 576 * 2),
        (CHATGLM, 28 * 2 * 2 * 128 * 2),
        (LLAMA_LIKE | {"model_type": "baichuan"}, 524_288),
        *((LLAMA_LIKE | {"model_type": kind, "num_key_value_heads": 2}, 32_768) for kind in GROUPED.split()),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_bytes_of_a_token(config, half_precision_bytes):
    assert 2 * planned(config)[0] == half_precision_bytes


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"model_type": "minicpm_sala"}, "mixer_types"),
        ({"model_type": "kimi_k3"}, "linear_attn_config"),
        ({"model_type": "gpt2", "n_layer": 12}, "n_layer is 12 and its num_hidden_layers is 32"),
        ({"model_type": "new", "text_config": LLAMA_LIKE}, "no num_key_value_heads"),
        ({"model_type": "mamba"}, "state_size"),
        ({"model_type": "mllama"}, "cross_attention_layers"),
        ({"model_type": "deepseek_v2"}, "kv_lora_rank"),
        ({"model_type": "mimo_v2_flash"}, "layer_types"),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, "attn_type"),
        (CHATGLM | {"num_layers": 32, "multi_query_attention": False}, "multi_query_attention"),
        (LATENT | {"index_head_dim": 128}, "index_head_dim"),
        ({"model_type": "new", "swa_num_key_value_heads": 8}, "swa_num_key_value_heads"),
        (LATENT | {"model_type": "glm4_moe_lite", "head_dim": 96}, "head_dim is 96 and its qk_rope_head_dim is 64"),
        (LATENT | {"model_type": "llama"}, "kv_lora_rank"),
        (LATENT | {"use_mla": False}, "use_mla"),
        ({"model_type": "new", "num_layers": 16}, "has num_layers"),
        ({"model_type": "new", "use_cla": True}, "use_cla"),
        ({"model_type": "new", "block_configs": [{"attention": None}] * 32}, "block_configs"),
        ({"model_type": "new", "widths": [1, 2] * 16}, "widths"),
    ],
)
def test_refusal_names_the_key(changes, key):
    with pytest.raises(ValueError, match=key):
        planned(LLAMA_LIKE | changes)
