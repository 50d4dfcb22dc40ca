"""Rotary position embedding with flash-attn's arguments, in plain torch."""

import torch
from torch import Tensor

from infinishim.core.errors import InvalidCallError


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequence = torch.bucketize(tokens, cu_seqlens[1:-1].long(), right=True)
    return tokens - cu_seqlens[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn the first `2 * pairs` features of each head. As in flash-attn, a token beyond the tables stays as it is.

    Args:
        x: (batch, tokens, heads, head_dim), or (tokens, heads, head_dim) with `cu_seqlens`.
        cos, sin: (positions, pairs).
        interleaved: Whether a pair is (2i, 2i + 1) rather than (i, i + pairs).
        seqlen_offsets: The position of each sequence's first token: one int, or (batch,).
        max_seqlen: Has no effect.
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise InvalidCallError(f"x is {tuple(x.shape)}; needs 4 dimensions, or 3 with cu_seqlens")
    if cos.ndim != 2 or cos.shape != sin.shape or not len(cos) or 2 * cos.shape[1] > x.shape[-1]:
        seen = f"cos and sin are {tuple(cos.shape)} and {tuple(sin.shape)}"
        raise InvalidCallError(f"{seen}; needs one shape, with rows of at most {x.shape[-1] // 2} angles")
    rows, pairs = cos.shape
    positions = _positions(x, seqlen_offsets, cu_seqlens)[..., None]
    beyond, positions = (positions >= rows)[..., None], positions.clamp(max=rows - 1)
    cos, sin = cos[positions].float().masked_fill(beyond, 1), sin[positions].float().masked_fill(beyond, 0)
    left = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    right = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    first, second = x[..., left], x[..., right]
    turned = x if inplace else x.clone()
    turned[..., left], turned[..., right] = first * cos - second * sin, first * sin + second * cos
    return turned


apply_rotary_emb_func = apply_rotary_emb
