"""Every operator that the shim stands in for. It feeds the router, stand-ins, scanners, codemod and docs.

Needs no torch.
"""

from typing import Literal, NamedTuple

from infinishim.core.reasons import Reason

OPS = "infini.ops"
CORE = "infinicore"
FUNCTIONAL = "infinicore.nn.functional"


class Recipe(NamedTuple):
    """The way off a legacy operator whose calls no canonical one takes as they are."""

    operator: str
    """The canonical `infini.ops` operator that does the work."""
    steps: str
    changes: str = ""
    """How results differ, if they do. `migrate` then needs `--unsafe-fixes`."""


class Entry(NamedTuple):
    module: str
    name: str
    kind: Literal["deprecated", "entry-point", "current"]
    """A `*_infinilm` operator; an InfiniCore function that can reach one; or a name that is here to stay."""
    replacement: str | None = None
    """The canonical `infini.ops` operator that takes over, if there is one."""
    routes: str = ""
    """When a call takes the canonical route."""
    traps: str = ""
    """What goes wrong in a migration by hand."""
    cpp_class: str = ""
    """An entry point's class in `infinicore::op`."""

    @property
    def qualified(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def class_name(self) -> str:
        """An `infini.ops` operator's class, in Python and in C++."""
        return "".join(part.capitalize() for part in self.name.split("_"))

    @property
    def recipe(self) -> Recipe | None:
        return _RECIPES.get(self.twin.name) if self.twin else None

    @property
    def successor(self) -> str | None:
        """The canonical operator that migrated code calls, by a replacement or by a recipe."""
        return self.replacement or (self.recipe.operator if self.recipe else None)

    @property
    def twin(self) -> "Entry | None":
        """The deprecated operator that this is, or that does this entry point's work. `mha_*` never had one."""
        if self.kind != "entry-point":
            return self if self.kind == "deprecated" else None
        return CATALOGUE.get(f"{OPS}.{'rotary_embedding' if self.name == 'rope' else self.name}_infinilm")


def _deprecated(stem: str, replacement: str | None, routes: str = "always", traps: str = "") -> Entry:
    return Entry(OPS, f"{stem}_infinilm", "deprecated", replacement, routes, traps)


def _entry_point(qualified: str, cpp_class: str, replacement: str | None, routes: str, traps: str = "") -> Entry:
    module, _, name = qualified.rpartition(".")
    return Entry(module, name, "entry-point", replacement, routes, traps, cpp_class)


_KVCACHE = "flash_attn_with_kvcache"
_VARLEN = "flash_attn_varlen_func"
_RESHAPE = "reshape_and_cache_flash"
_ATTENDS = "int32 indices, equal key and value sizes up to 256, last strides 1"
_WRITES = "int64 slots, equal key and value sizes, last strides 1"
_ROTATES = "never: the replacement needs one joined table. Both run the same kernel"
_ROTARY_TRAPS = "`is_neox` means the opposite; cos comes first; in place only; int64 positions, one per token"
_SCALE = "`scale` defaults to 1.0"

_CURRENT_OPS = (
    _KVCACHE, _VARLEN, _RESHAPE, "rotary_embedding", "top_k_top_p_sampling_from_logits", "top_k_top_p_sampler",
    "topk_softmax", "gelu", "relu", "sigmoid", "silu_and_mul", "softmax", "scaled_softmax", "causal_softmax",
    "copy", "fill", "convolution",
)  # fmt: skip
_LINEAR_ATTENTION = (
    "causal_conv1d", "recurrent_gated_delta_rule", "chunk_gated_delta_rule", "fused_gated_delta_net_gating",
)  # fmt: skip

ENTRIES = (
    _deprecated("paged_attention", _KVCACHE, _ATTENDS, "Caches swap axes 1 and 2; q and out gain an axis"),
    _deprecated("paged_attention_prefill", _VARLEN, _ATTENDS, "`seq_lens` is the total; offsets replace it"),
    _deprecated("paged_caching", _RESHAPE, _WRITES, "Caches swap axes 1 and 2; two unused scales are required"),
    _deprecated("kv_caching", None, "never"),
    _deprecated("rotary_embedding", "rotary_embedding", _ROTATES, _ROTARY_TRAPS),
    _deprecated("random_sample", None, "never", "Top-p is a share of the whole vocabulary, not of the top k"),
    _deprecated(
        "top_k_top_p_sample", "top_k_top_p_sampling_from_logits", "both `k` and `p` given",
        "Seeds become signed; `k` and `p` need one entry per row"
    ),
    _deprecated("topksoftmax", "topk_softmax", "contiguous tensors, not float64", "Needs an int32 scratch output"),
    _deprecated("gelu", "gelu", traps='`approximate=""` becomes `"none"`'),
    _deprecated("gelutanh", "gelu", traps='Pass `approximate="tanh"`'),
    _deprecated("relu", "relu"),
    _deprecated("sigmoid", "sigmoid"),
    _deprecated("silu_and_mul", "silu_and_mul"),
    _deprecated("softmax", "softmax"),
    _deprecated("scaled_softmax", "scaled_softmax", traps="The replacement is deprecated too"),
    _deprecated("causal_softmax", "causal_softmax", traps="The replacement is deprecated too"),
    _deprecated("rearrange", "copy", traps="`copy` broadcasts"),
    _deprecated("zeros", "fill", traps="Pass `value=0.0`"),
    _deprecated("conv", "convolution", traps="`padding` and `stride` swap places"),
    _entry_point(f"{CORE}.paged_attention", "PagedAttention", _KVCACHE, _ATTENDS, _SCALE),
    _entry_point(
        f"{CORE}.paged_attention_prefill", "PagedAttentionPrefill", _VARLEN, _ATTENDS,
        f"`history_lens` is the total length; {_SCALE}",
    ),
    _entry_point(f"{CORE}.paged_caching", "PagedCaching", _RESHAPE, _WRITES, "The caches come first"),
    _entry_point(f"{CORE}.kv_caching", "KVCaching", None, "never", "The caches come first"),
    _entry_point(f"{CORE}.mha_varlen", "MultiheadAttentionVarlen", _VARLEN, _ATTENDS, f"Always causal; {_SCALE}"),
    _entry_point(f"{CORE}.mha_kvcache", "MhaKVCache", _KVCACHE, _ATTENDS, f"Always causal; {_SCALE}"),
    _entry_point(f"{FUNCTIONAL}.rope", "RoPE", "rotary_embedding", _ROTATES, "`GPT_J` is legacy `is_neox=True`"),
    _entry_point(f"{FUNCTIONAL}.random_sample", "RandomSample", None, "never"),
    *(Entry(OPS, name, "current") for name in _CURRENT_OPS),
    *(Entry(FUNCTIONAL, name, "current") for name in _LINEAR_ATTENTION),
)  # fmt: skip

CATALOGUE = {entry.qualified: entry for entry in ENTRIES}

_RECIPES = {
    "kv_caching_infinilm": Recipe(_RESHAPE, "treat each sequence's cache as one page, and compute the tokens' slots"),
    "rotary_embedding_infinilm": Recipe(
        "rotary_embedding", "join the tables, cosines first; copy the input to the output; rotate that in place"
    ),
    "random_sample_infinilm": Recipe(
        "top_k_top_p_sampling_from_logits",
        "divide the logits by the temperature, and sample them as a batch of one",
        "it draws its own random number, so the tokens differ",
    ),
}

# Where upstream has each operator, as of InfiniOps 1f6f9c2353cc.

PLATFORMS = ("nvidia", "iluvatar", "metax", "moore", "cambricon", "ascend", "hygon", "cpu")


class Kernel(NamedTuple):
    """One of upstream's implementations of an operator."""

    implementation: int
    platforms: tuple[str, ...]
    option: str = ""
    """What the build needs besides the platform's own switch."""


_GPUS = PLATFORMS[:4]
_TORCH = "WITH_TORCH=ON"
_LINKED = "WITH_LINKED=ON"
_ATEN = Kernel(8, PLATFORMS, _TORCH)
_SAMPLERS = ("top_k_top_p_sample_infinilm", "top_k_top_p_sampling_from_logits", "top_k_top_p_sampler")

KERNELS: dict[str, tuple[Kernel, ...]] = {
    **{entry.name: (Kernel(0, _GPUS),) for entry in ENTRIES if entry.module == OPS},
    # Varlen also has implementation 8 on NVIDIA, which takes no block table and so replaces nothing.
    **dict.fromkeys((_KVCACHE, _VARLEN), (Kernel(16, ("nvidia",), f"{_LINKED} and a flash-attn wheel"),)),
    **dict.fromkeys(_SAMPLERS, (Kernel(0, ("ascend", "cpu")),)),
    **dict.fromkeys(("scaled_softmax", "scaled_softmax_infinilm"), (Kernel(0, ("ascend",)),)),
    **dict.fromkeys(("causal_softmax", "causal_softmax_infinilm"), (Kernel(0, (*_GPUS, "cpu")),)),
    **dict.fromkeys(("gelu", "sigmoid", "softmax"), (Kernel(0, _GPUS), _ATEN)),
    "relu": (Kernel(0, (*_GPUS, "cpu")), _ATEN),
    "rotary_embedding": (Kernel(0, _GPUS), Kernel(1, PLATFORMS, _TORCH)),
    _RESHAPE: (Kernel(0, (*_GPUS, "cambricon")),),
    "silu_and_mul": (Kernel(0, (*_GPUS, "cambricon", "cpu")), Kernel(16, ("metax", "moore", "cambricon"), _LINKED)),
    "topk_softmax": (Kernel(0, _GPUS), Kernel(16, ("nvidia",), _LINKED)),
}
"""By the name of the `infini.ops` operator, legacy or canonical. Those of a stock build come first."""


def platform_named(name: str) -> str:
    """Checks the value of `--platform`."""
    if name.lower() not in PLATFORMS:
        raise ValueError(f"--platform is {name!r}; needs one of {', '.join(PLATFORMS)}")
    return name.lower()


def kernel_on(operator: str, platform: str) -> Kernel | None:
    return next((kernel for kernel in KERNELS[operator] if platform in kernel.platforms), None)


def availability(operator: str) -> dict[str, str]:
    """The platforms that have an `infini.ops` operator, each with the build option that it needs there, if any."""
    return {platform: kernel.option for platform in PLATFORMS if (kernel := kernel_on(operator, platform))}


def whereabouts(operator: str) -> str:
    """`availability`, in words: "nvidia, metax; cpu with WITH_TORCH=ON"."""
    groups: dict[str, list[str]] = {}
    for platform, option in availability(operator).items():
        groups.setdefault(option, []).append(platform)
    return "; ".join(", ".join(names) + (f" with {option}" if option else "") for option, names in groups.items())


def missing_on(operator: str, platform: str) -> Reason | None:
    """Why a call cannot move to this canonical operator on a platform, if upstream has no kernel for it there."""
    if kernel_on(operator, platform):
        return None
    message = f"upstream has no {operator} for {platform}; it exists for {whereabouts(operator)}"
    return Reason("platform", message, f"keep this call on legacy for {platform}")
