import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from infinishim.cache import plan_capacity
from infinishim.cli.main import build
from support.configs import DEEPSEEK_V3, PLAIN, QWEN3_NEXT_80B, SMALL_HYBRID

SETTINGS = {"memory_bytes": 16 * 2**30, "state_slots": 258, "block_size": 128, "dtype": torch.bfloat16}


def plan(config=QWEN3_NEXT_80B, **changes):
    found = plan_capacity(config, **SETTINGS | changes)
    return found.num_blocks, found.block_bytes, found.state_bytes


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_80b_model_in_16_gib():
    assert plan() == (2220, 3145728, 10195697664)


def test_unequal_key_and_value_sizes_on_two_ranks():
    config = QWEN3_NEXT_80B | {"linear_num_key_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 192}
    assert plan(config, tp_size=2, ssm_dtype=torch.float32) == (6151, 1572864, 7504109568)


def test_kv_heads_are_repeated_when_there_are_more_ranks():
    assert plan(tp_size=8)[1:] == (3145728 // 2, 10195697664 // 8)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "multimodal", "text_config": QWEN3_NEXT_80B, "vision_config": {"num_hidden_layers": 27}},
        without(QWEN3_NEXT_80B, "full_attention_interval"),
        without(QWEN3_NEXT_80B, "num_hidden_layers")
        | {"layer_types": ["linear_attention"] * 36 + ["full_attention"] * 12},
        without(QWEN3_NEXT_80B, "head_dim") | {"hidden_size": 4096},
        QWEN3_NEXT_80B | {"head_dim": None, "hidden_size": 4096.0, "layer_types": None},
    ],
    ids=["nested", "usual-interval", "layer-types", "no-head-dim", "nulls"],
)
def test_other_spellings_of_a_config_plan_the_same(config):
    assert plan(config) == plan()


def test_configs_own_ssm_dtype_is_the_default():
    config = SMALL_HYBRID | {"mamba_ssm_dtype": "float32"}
    assert plan(config) == plan(SMALL_HYBRID, ssm_dtype="float32") != plan(config, ssm_dtype="bfloat16")


def test_plain_model_has_no_state_and_counts_sliding_layers_in_full():
    config = without(PLAIN, "num_key_value_heads") | {"layer_types": ["sliding_attention", "full_attention"]}
    assert plan(config, state_slots=0) == plan(config) == (2**34 // 49152, 2 * 128 * 2 * 2 * 4 * 12, 0)


def test_kv_channels_is_the_head_size_where_head_dim_is_missing():
    assert plan(PLAIN | {"kv_channels": 128}) == plan(PLAIN | {"head_dim": 128}) != plan(PLAIN)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, "fp8", torch.int8])
def test_8_bits_halve_the_blocks_and_leave_the_states_in_the_models_dtype(dtype):
    assert plan(dtype=dtype) == (4440, 3145728 // 2, 10195697664)
    assert plan(SMALL_HYBRID | {"dtype": "float32"}, dtype=dtype)[2] == plan(SMALL_HYBRID, dtype="float32")[2]


@pytest.mark.parametrize("tp_size", [1, 8])
def test_latent_cache_is_one_head_on_every_rank_and_holds_no_values_of_its_own(tp_size):
    assert plan(DEEPSEEK_V3, tp_size=tp_size)[1:] == (61 * 128 * 576 * 2, 0)


def test_requests_are_limited_by_slots_or_by_blocks():
    capacity = plan_capacity(QWEN3_NEXT_80B, **SETTINGS)
    assert [capacity.max_requests(tokens) for tokens in (100, 1280, 1281, 10**6)] == [258, 222, 201, 0]


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (without(QWEN3_NEXT_80B, "linear_value_head_dim"), {}, "no linear_value_head_dim"),
        (without(SMALL_HYBRID, "layer_types"), {}, "no full_attention_interval"),
        (without(PLAIN, "hidden_size"), {}, "no hidden_size"),
        (PLAIN | {"hidden_size": 50}, {}, "hidden_size is 50; needs a multiple"),
        (PLAIN | {"num_key_value_heads": 3}, {}, "num_attention_heads is 4; needs a multiple"),
        (PLAIN | {"num_hidden_layers": "2"}, {}, "num_hidden_layers is '2'"),
        (PLAIN | {"head_dim": True}, {}, "head_dim is True"),
        (PLAIN | {"kv_lora_rank": 512}, {}, "kv_lora_rank"),
        (PLAIN | {"lru_width": 2560}, {}, "lru_width"),
        (PLAIN | {"per_layer_config": {"01": {"head_dim": 512}}}, {}, "per_layer_config"),
        (PLAIN | {"layer_types": ["mamba", "full_attention"]}, {}, r"layer_types\[0\] is 'mamba'"),
        (PLAIN | {"layer_types": ["full_attention"]}, {}, "layer_types has 1 entries"),
        (SMALL_HYBRID | {"linear_num_value_heads": 5}, {}, "linear_num_value_heads is 5"),
        (SMALL_HYBRID, {"tp_size": 4}, "tp_size is 4; .* linear_num_value_heads, 6"),
        (QWEN3_NEXT_80B, {"tp_size": 3}, "tp_size is 3"),
        (QWEN3_NEXT_80B, {"ssm_dtype": torch.float32}, "needs at least 19938017280"),
        (QWEN3_NEXT_80B, {"state_slots": 0}, "state_slots is 0"),
        (PLAIN, {"block_size": 0}, "block_size is 0"),
        (PLAIN, {"dtype": torch.float8_e5m2}, "dtype is torch.float8_e5m2"),
        (SMALL_HYBRID, {"ssm_dtype": "int8"}, "ssm_dtype is 'int8'"),
        ("config.json", {}, "needs the mapping"),
    ],
)
def test_bad_input_is_a_value_error_that_names_the_cause(config, changes, message):
    with pytest.raises(ValueError, match=message):
        plan(config, **changes)


@pytest.fixture
def config_file(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(QWEN3_NEXT_80B))
    return path


def command(*arguments):
    return CliRunner().invoke(build(("plan",)), ["plan", *map(str, arguments)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_command_reads_a_model_folder_in_any_usual_encoding(config_file, encoding):
    config_file.write_text(json.dumps(QWEN3_NEXT_80B | {"_name": "modèle"}, ensure_ascii=False), encoding=encoding)
    result = command(config_file.parent, "--memory", "16 GiB", "--state-slots", 258, "--block-size", 128)
    assert "2220 x 3.00 MiB" in result.output
    assert "69 at once, of 4096 tokens" in result.output


def test_command_sizes_the_pools_for_the_most_requests_without_importing_torch(config_file):
    program = "import sys; sys.modules['torch'] = None; from infinishim.cli.main import main; main()"
    arguments = ["plan", config_file, "--memory", "17.2GB", "--format", "json"]
    report = json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments]))
    assert report["state_slots"] == report["max_requests"] == 17_200_000_000 // (39518208 + 32 * 3145728)


@pytest.mark.parametrize(
    ("text", "memory", "message"),
    [
        ("{", "1GiB", "is not JSON"),
        ("[]", "1GiB", "needs the mapping"),
        (None, "16G", "--memory"),
        (None, "1MB", "budget"),
    ],
)
def test_command_ends_bad_input_with_one_line(config_file, text, memory, message):
    if text is not None:
        config_file.write_text(text)
    result = command(config_file, "--memory", memory)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.output
