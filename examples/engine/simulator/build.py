"""Build the simulator of InfiniOps, and programs that link to it."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent

_LEGACY = (
    # infinishim: ignore, this writes the simulator and calls nothing
    "paged_attention", "paged_attention_prefill", "paged_caching", "kv_caching", "rotary_embedding", "random_sample",
    "top_k_top_p_sample", "topksoftmax", "gelu", "gelutanh", "relu", "sigmoid", "silu_and_mul", "softmax",
    "scaled_softmax", "causal_softmax", "rearrange", "zeros", "conv",
)  # fmt: skip
_CANONICAL = (
    "flash_attn_with_kvcache", "flash_attn_varlen_func", "reshape_and_cache_flash", "rotary_embedding",
    "top_k_top_p_sampling_from_logits", "topk_softmax", "gelu", "relu", "sigmoid", "silu_and_mul", "softmax",
    "scaled_softmax", "causal_softmax", "copy", "fill", "convolution",
)  # fmt: skip
_HEADER = """\
#pragma once
#include "operator.h"
namespace infini::ops {{
struct {name} : Operator<{name}> {{
    static constexpr const char *kName = "{name}";
    static constexpr std::size_t kImplementation = {implementation};
}};
}}
"""


def compiler() -> list[str]:
    """The command in $CXX, or else `c++`; empty if there is no such program."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if shutil.which(command[0]) else []


def _compile(prefix: Path, *arguments: object) -> None:
    command = [*compiler(), "-std=c++17", f"-I{prefix / 'include'}", *map(str, arguments)]
    subprocess.run(command, check=True)


def install(prefix: Path) -> None:
    """Make `prefix`/include, with a header for each operator as InfiniOps has, and `prefix`/libinfiniops.so."""
    include = prefix / "include"
    shutil.copytree(HERE / "include", include, dirs_exist_ok=True)
    for folder in ("base", "infini"):
        (include / folder).mkdir(exist_ok=True)
    # infinishim: ignore, this writes the simulator and calls nothing
    operators = [*(f"{stem}_infinilm" for stem in _LEGACY), *_CANONICAL]
    for operator in operators:
        name, implementation = operator.title().replace("_", ""), 16 if operator.startswith("flash") else 0
        (include / f"base/{operator}.h").write_text(_HEADER.format(name=name, implementation=implementation))
    (include / "infini/ops.h").write_text("".join(f'#include "base/{operator}.h"\n' for operator in operators))
    _compile(prefix, "-shared", "-fPIC", HERE / "library.cc", "-o", prefix / "libinfiniops.so")


def link(prefix: Path, program: Path, *arguments: object) -> None:
    """Build `program` from sources and options, against what `install` put in `prefix`."""
    _compile(prefix, *arguments, "-o", program, f"-L{prefix}", f"-Wl,-rpath,{prefix.resolve()}", "-linfiniops")
