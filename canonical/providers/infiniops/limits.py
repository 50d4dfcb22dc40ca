"""What upstream's canonical operators assert, or assume, beyond our own contracts.

`canonical.targets` has the rules for attention and for the cache that it writes. Each function here takes the
platform and then one operator's arguments.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from infinishim.canonical.providers.infiniops.call import Derived, OpsCall
from infinishim.core.expect import either
from infinishim.core.options import unsupported
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec

Spec = TensorSpec | None

HALF = ("float16", "bfloat16")
MODEL = (*HALF, "float32")
FLOAT = (*MODEL, "float64")
REPACK = "pass its clone(memory_format=torch.contiguous_format); contiguous() and clone() keep such a stride"
_COPYABLE = (*FLOAT, "bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))


def _dtype(allowed: Sequence[str], *specs: Spec) -> Iterator[Reason]:
    for spec in filter(None, specs):
        if spec.dtype not in allowed:
            needed = either(allowed)
            yield Reason("dtype", f"{spec.name} is {spec.dtype}; needs {needed}", f"make {spec.name} {needed}")


def _contiguous(*specs: Spec) -> Iterator[Reason]:
    for spec in filter(None, specs):
        if not spec.is_strictly_contiguous:
            message = f"{spec.name} has strides {spec.strides}; needs to be contiguous, in axes of size 1 too"
            yield Reason("not-contiguous", message, REPACK if spec.is_contiguous else "pass contiguous tensors")


def _dense(*specs: Spec) -> Iterator[Reason]:
    for spec in filter(None, specs):
        if spec.strides[-1] != 1:
            message = f"{spec.name} has last stride {spec.strides[-1]}; needs 1"
            yield Reason("last-stride", message, "make the last axis the innermost one")


def _shape(spec: TensorSpec, needed: str) -> Reason:
    return Reason("feature", f"{spec.name} has shape {spec.shape}; needs {needed}", f"reshape {spec.name}")


def _any_call(platform: Platform, *arguments: Any) -> Iterable[Reason]:
    return ()


def _copy(platform: Platform, source: TensorSpec, *rest: Any) -> Iterator[Reason]:
    return _dtype(_COPYABLE, source)


def _silu_and_mul(platform: Platform, input: TensorSpec, out: TensorSpec) -> Iterator[Reason]:
    return _dtype(MODEL if platform.vendor == "cambricon" else FLOAT, input)


def _softmax(platform: Platform, input: TensorSpec, dim: int, dtype: str | None, out: TensorSpec) -> Iterator[Reason]:
    if not input.ndim:
        yield _shape(input, "at least one axis")
    if dtype is not None:  # the binding cannot convert one
        yield unsupported("dtype")


def _scaled_softmax(platform: Platform, input: TensorSpec, scale: float, out: TensorSpec) -> Iterator[Reason]:
    yield from _dtype(MODEL, input)
    yield from _contiguous(input, out)


def _causal_softmax(platform: Platform, input: TensorSpec, out: TensorSpec) -> Iterator[Reason]:
    if input.ndim > 3:
        yield _shape(input, "two or three axes")
    if platform.is_accelerator:
        yield from _dtype(MODEL, input)
        yield from _dense(input, out)


def _convolution(platform: Platform, input: TensorSpec, *rest: Any) -> Iterator[Reason]:
    return _dtype(MODEL, input)


def _topk_softmax(
    platform: Platform, gating: TensorSpec, bias: Spec, is_padding: Spec, renormalize: bool, *outputs: TensorSpec
) -> Iterator[Reason]:
    yield from _dtype(MODEL, gating)
    yield from _contiguous(gating, bias, is_padding, *outputs)


def sampler_limits(platform: Platform, logits: TensorSpec, k: Spec, p: Spec, out: TensorSpec) -> Iterator[Reason]:
    """Those that upstream's three samplers of rows share."""
    yield from _dtype(("int32",), out)
    for spec in filter(None, (k, p)):
        if not spec.ndim:
            yield _shape(spec, "one axis")
        if platform.vendor == "ascend" and spec.device != "cpu":
            yield Reason("device", f"{spec.name} is on {spec.device}; needs the cpu", f"keep {spec.name} on the cpu")
    if platform.vendor == "ascend":
        yield from _dtype(HALF, logits)
        yield from _contiguous(logits, k, p, out)


def _sampling_from_logits(
    platform: Platform, logits: TensorSpec, k: TensorSpec, p: TensorSpec, indices: None, order: str,
    deterministic: bool, *rest: Any,
) -> Iterator[Reason]:  # fmt: skip
    out = rest[-1]
    yield from sampler_limits(platform, logits, k, p, out)
    yield from (_shape(spec, str(out.shape)) for spec in (k, p) if spec.ndim and spec.shape != out.shape)
    if not deterministic:
        yield unsupported("deterministic=False")


def _rotary_embedding(
    platform: Platform, positions: TensorSpec, query: TensorSpec, key: Spec, table: TensorSpec, head_size: int,
    *rest: Any,
) -> Iterator[Reason]:  # fmt: skip
    if positions.dtype != "int64":
        message = f"{positions.name} is {positions.dtype}; needs int64"
        yield Reason("index-dtype", message, "build the positions as int64")
    yield from _contiguous(positions)
    yield from _dtype(MODEL, query, table)
    yield from _dtype((query.dtype,), key)
    yield from _dense(query, key, table)
    if key is not None and not positions.numel:
        message = f"{positions.name} is empty; needs a token when {key.name} is given"
        yield Reason("empty-batch", message, "skip the call for an empty batch")
    elif key is not None and (not key.numel or query.numel % key.numel):
        yield _shape(key, f"a number of heads that divides {query.name}'s")
    for spec in filter(None, (query, key)):
        # The kernel steps from token to token, across sequences too, by the stride of axis 1.
        if positions.ndim == 2 and spec.shape[0] > 1 and spec.strides[0] != spec.shape[1] * spec.strides[1]:
            message = f"{spec.name} has strides {spec.strides}; needs one stride from token to token"
            yield Reason("not-contiguous", message, "flatten the batch into the tokens")


def _reshape_and_cache_flash(
    platform: Platform, key: Spec, value: Spec, slots: Spec, k_scale: TensorSpec, v_scale: TensorSpec, kind: str,
    *caches: Spec,
) -> Iterator[Reason]:  # fmt: skip
    yield from _dtype(MODEL, key)
    if k_scale.shape != v_scale.shape:
        yield _shape(v_scale, f"{k_scale.name}'s {k_scale.shape}")
    # The contract's own rules pass over a last axis of size 1, and upstream does not.
    yield from _dense(*(spec for spec in (key, value, slots, *caches) if spec and spec.shape[-1] == 1))


LIMITS: dict[str, Callable[..., Iterable[Reason]]] = {
    "causal_softmax": _causal_softmax,
    "convolution": _convolution,
    "copy": _copy,
    "fill": _copy,
    "gelu": _any_call,
    "relu": _any_call,
    "reshape_and_cache_flash": _reshape_and_cache_flash,
    "rotary_embedding": _rotary_embedding,
    "scaled_softmax": _scaled_softmax,
    "sigmoid": _any_call,
    "silu_and_mul": _silu_and_mul,
    "softmax": _softmax,
    "top_k_top_p_sampler": sampler_limits,
    "top_k_top_p_sampling_from_logits": _sampling_from_logits,
    "topk_softmax": _topk_softmax,
}


def broken_limits(call: OpsCall, platform: Platform) -> Iterable[Reason]:
    arguments = (each.spec if isinstance(each, Derived) else each for each in call.arguments)
    return LIMITS.get(call.name, _any_call)(platform, *arguments)
