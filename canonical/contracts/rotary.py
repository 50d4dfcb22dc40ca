"""Canonical rotary embedding."""

from infinishim.core.expect import Sizes, expect
from infinishim.core.signature import Input, Output, Written
from infinishim.core.specs import TensorSpec
from infinishim.kernels.rotary import Rotary


def _by_head(spec: TensorSpec, positions: TensorSpec, head_size: int) -> TensorSpec:
    """View queries or keys as (batch, tokens, heads, head_size)."""
    lead, rest = spec.shape[: positions.ndim], spec.shape[positions.ndim :]
    flat = len(rest) == 1 and rest[0] % head_size == 0
    expect(
        lead == positions.shape and (flat or rest[1:] == (head_size,)),
        f"the shape of {spec.name}",
        spec.shape,
        f"positions' {positions.shape} followed by (heads * {head_size},) or (heads, {head_size})",
    )
    if flat:
        *outer, step = spec.strides
        spec = spec.as_strided((*lead, rest[0] // head_size, head_size), (*outer, head_size * step, step))
    return spec if positions.ndim == 2 else spec.unsqueeze(0)


def rotary_embedding(
    positions: Input,
    query: Written,
    key: Output | None,
    cos_sin_cache: Input,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
) -> Rotary:
    Sizes().match(positions, "batch tokens" if positions.ndim > 1 else "tokens")
    Sizes().match(cos_sin_cache, "positions rotary_dim")
    pairs, odd = divmod(cos_sin_cache.shape[1], 2)
    expect(head_size > 0, "head_size", head_size, "a positive integer")
    fits = not odd and 2 * pairs <= head_size
    expect(fits, "the shape of cos_sin_cache", cos_sin_cache.shape, f"an even width of at most {head_size}")
    room = head_size - 2 * pairs
    expect(0 <= rope_dim_offset <= room, "rope_dim_offset", rope_dim_offset, f"0 to {room} to fit the head")
    heads = _by_head(query, positions, head_size)
    return Rotary(
        heads, heads, positions if positions.ndim == 2 else positions.unsqueeze(0), cos_sin_cache, cos_sin_cache,
        pairs, interleaved=not is_neox, key=key and _by_head(key, positions, head_size), offset=rope_dim_offset,
        inverse=inverse,
    ).validated()  # fmt: skip
