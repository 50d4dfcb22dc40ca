"""`attn_implementation="infinishim"` against transformers' eager attention, on small models with random weights."""

import pytest
import torch

from infinishim.routing import InvalidCallError
from support import DEVICE
from support.reference import assert_matches

transformers = pytest.importorskip("transformers")

from infinishim.compat.transformers import register  # noqa: E402
from infinishim.compat.transformers.layouts import layout_of_mask  # noqa: E402

SMALL = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None,
    "bos_token_id": 1,
}  # fmt: skip
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8,
               "tie_word_embeddings": False},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "phimoe": {"sliding_window": 4, "num_local_experts": 2},  # its window is in the mask alone
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 32,
                    "qk_rope_head_dim": 16, "head_dim": 16, "v_head_dim": 32, "first_k_dense_replace": 2},
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "moe_layers": []},
    "bert": {},
    "modernbert": {"local_attention": 4, "num_attention_heads": 2, "cls_token_id": 1, "sep_token_id": 2,
                   "initializer_range": 1.0},
}  # fmt: skip
ENCODERS = ["bert", "modernbert"]
DECODERS = [name for name in MODELS if name not in ENCODERS]
PADDING = {
    "none": ["1111111111", "1111111111"],
    "left": ["0000001111", "1111111111"],
    "right": ["1110000000", "0111111110"],
    "holes": ["1100110111", "0111101111"],
}


@pytest.fixture(autouse=True)
def _registered():
    register()


def small(name):
    config = transformers.AutoConfig.for_model(name, **{**SMALL, **MODELS[name]})
    kind = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="infinishim", experts_implementation="eager")
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.data.normal_(2, 2)
    return model.to(DEVICE).eval()


def batch(padding="none"):
    mask = torch.tensor([list(map(int, row)) for row in PADDING[padding]], device=DEVICE)
    return {"input_ids": torch.randint(1, 64, mask.shape, device=DEVICE), "attention_mask": mask}


@torch.no_grad()
def ours_and_eager(model, run):
    ours = run()
    assert model.config._attn_implementation == "infinishim"
    model.set_attn_implementation("eager")
    return ours, run()


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, atol=5e-4, rtol=5e-4)


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("name", MODELS)
def test_a_forward_pass_matches_eager(name, padding):
    model, inputs = small(name), batch(padding)
    assert_close(*ours_and_eager(model, lambda: model(**inputs)[0][inputs["attention_mask"].bool()]))


@pytest.mark.parametrize(
    ("padding", "cache"), [("none", None), ("left", None), ("holes", None), ("none", "static"), ("left", "static")]
)
@pytest.mark.parametrize("name", DECODERS)
def test_generate_matches_eager(name, padding, cache):
    if (name, cache) == ("llama4_text", "static"):
        pytest.importorskip("transformers", "5.27", reason="its own chunked mask fails with a static cache")
    model, inputs = small(name), batch(padding)
    options = {"cache_implementation": cache, "disable_compile": True, "do_sample": False, "max_new_tokens": 5}
    ours, eager = ours_and_eager(
        model, lambda: model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    )
    assert_close(ours.logits, eager.logits)
    assert torch.equal(ours.sequences, eager.sequences)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "phimoe"])
def test_generate_batch_gives_the_tokens_of_eager_generate(name):
    model = small(name)
    prompts = [torch.randint(1, 64, (length,)).tolist() for length in (3, 21, 9)]
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    ours = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    assert model.config._attn_implementation == "infinishim"
    model.set_attn_implementation("eager")
    for prompt in prompts:
        eager = model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=6, do_sample=False)
        assert ours[tuple(prompt)] == eager[0, len(prompt) :].tolist()


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_keeps_its_mask_while_continuous_batching_has_the_model(cache):
    model, inputs = small("gemma2"), batch("left")
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    model.init_continuous_batching(continuous_batching_config=batching)
    options = {"cache_implementation": cache, "disable_compile": True, "do_sample": False, "max_new_tokens": 3}
    ours = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    model.set_attn_implementation("eager")
    assert_close(
        ours.logits, model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
    )


def test_a_compiled_decoding_step_is_one_graph_that_serves_every_position():
    model, inputs, graphs = small("llama"), batch("left"), []

    def keep(graph, example_inputs):
        graphs.append(graph)
        return graph

    compiling = transformers.CompileConfig(fullgraph=True, backend=keep, mode=None)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 4, "do_sample": False}
    ours = model.generate(**inputs, **options, cache_implementation="static", compile_config=compiling)
    assert len(graphs) == 1 and "infinishim" in graphs[0].code
    model.set_attn_implementation("eager")
    assert torch.equal(ours, model.generate(**inputs, **options))


@pytest.mark.parametrize(("by_offsets", "use_cache"), [(False, False), (True, False), (True, True)])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(by_offsets, use_cache):
    model, tokens = small("gemma2"), batch()["input_ids"][:1]
    offsets = torch.tensor([0, 3, 10], device=DEVICE)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} if by_offsets else {}
    positions = torch.tensor([[*range(3), *range(7)]], device=DEVICE)
    ours = model(tokens, position_ids=positions, use_cache=use_cache, **packing).logits
    model.set_attn_implementation("eager")
    assert_close(ours, torch.cat([model(part).logits for part in tokens.split([3, 7], 1)], 1))


def test_a_mask_that_the_caller_wrote_out_is_followed():
    model, tokens = small("llama"), batch()["input_ids"]
    visible = (torch.rand(2, 1, 10, 10) < 0.5) | torch.eye(10, dtype=torch.bool)
    mask = torch.where(visible, 0, -torch.inf).to(DEVICE)
    assert_close(*ours_and_eager(model, lambda: model(tokens, attention_mask=mask).logits))


@pytest.mark.parametrize("seed", range(6))
def test_any_boolean_mask_has_a_layout(seed):
    torch.manual_seed(seed)
    flips = torch.nn.functional.one_hot(torch.randint(6, (3, 24)), 6) * (torch.rand(3, 24, 1) < (seed + 1) / 6)
    visible = (flips.cumsum(1) % 2).bool().to(DEVICE)
    q, k, v = (torch.randn(3, tokens, 2, 32, device=DEVICE) for tokens in (24, 6, 6))
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()).masked_fill(~visible[:, None], -torch.inf)
    want = torch.einsum("bhij,bjhd->bihd", (scores / 4).softmax(-1).nan_to_num(), v.double())
    assert_matches(layout_of_mask(visible).attend(q, k, v, softmax_scale=0.25), want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature_per_head": 2.0}, "LlamaAttention passes temperature_per_head"),
        ({"position_bias": torch.ones(1)}, "LlamaAttention passes position_bias"),
        ({"output_attentions": True}, "passes output_attentions"),
        ({"attention_mask": torch.full((2, 1, 10, 10), -0.5)}, "holds a bias"),
        ({"attention_mask": torch.zeros(2, 4, 10, 10)}, r"needs to broadcast to \(2, 1, 10, 10\)"),
        ({"cu_seq_lens_q": torch.tensor([0, 20])}, "needs both or neither"),
        (dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 20])), "needs one or the other"),
    ],
)
def test_what_is_not_implemented_is_an_error(arguments, message):
    with pytest.raises(InvalidCallError, match=message):
        small("llama")(**{**batch("left"), **arguments})


def test_a_model_that_does_its_own_attention_is_told_so():
    config = transformers.BloomConfig(vocab_size=64)
    model = transformers.AutoModel.from_config(config, attn_implementation="infinishim").to(DEVICE)
    with pytest.raises(InvalidCallError, match="computes with its mask"):
        model(**batch())


def test_training_is_an_error():
    model, inputs = small("bert"), batch()
    with pytest.raises(NotImplementedError, match="forward only"):
        model(**inputs)[0].sum().backward()
    with pytest.raises(InvalidCallError, match=r"dropout is 0\.1.*model\.eval"):
        model.train()(**inputs)


def test_autocast_applies_as_in_torchs_own_attention():
    model, inputs = small("llama"), batch()
    with torch.autocast(torch.device(DEVICE).type, torch.float16):
        ours, eager = ours_and_eager(model, lambda: model(**inputs).logits)
    torch.testing.assert_close(ours, eager, atol=0.05, rtol=0.05)
