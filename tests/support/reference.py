"""Attention in float64, written from the definition."""

import torch

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5}


def attend(q, k, v, *, scale, causal=True, window=(-1, -1), softcap=0.0, slopes=None, sinks=None):
    """One sequence: q (Lq, H, D), k (Lk, Hk, D), v (Lk, Hk, Dv) give out (Lq, H, Dv) and lse (H, Lq)."""
    q, k, v = q.double(), k.double(), v.double()
    group = q.shape[1] // k.shape[1]
    scores = torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(group, 1)) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    own = torch.arange(len(q), device=q.device) + len(k) - len(q)
    ahead = torch.arange(len(k), device=q.device)[None, :] - own[:, None]
    if slopes is not None:
        scores = scores - slopes.double()[:, None, None] * ahead.abs()
    left, right = window[0], 0 if causal else window[1]
    if left >= 0:
        scores = scores.masked_fill(ahead < -left, -torch.inf)
    if right >= 0:
        scores = scores.masked_fill(ahead > right, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
        v = torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    lse = scores.logsumexp(-1)
    blind = lse == -torch.inf
    weights = (scores - lse[..., None]).exp().masked_fill(blind[..., None], 0)
    out = torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(group, 1))
    return out, lse.masked_fill(blind, torch.inf)


def rotate(x, cos, sin, interleaved):
    """x (L, H, D) turned by the angles in cos and sin (L, r / 2), as complex numbers."""
    x, half = x.double().clone(), cos.shape[1]
    real = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    imag = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    turned = torch.complex(x[..., real], x[..., imag]) * torch.complex(cos.double(), sin.double())[:, None]
    x[..., real], x[..., imag] = turned.real, turned.imag
    return x


def nearest_code(values, scale, dtype):
    """The 8-bit value nearest to each `values / scale`, found among all 256. A tie goes to the even code."""
    codes = torch.arange(256, dtype=torch.uint8, device=values.device)
    codes = torch.cat([codes[::2], codes[1::2]])
    numbers = codes.view(dtype).double().nan_to_num(torch.inf)
    quotients = (values.float() / scale.reshape(-1, 1)).double().clamp(-1e4, 1e4)
    return codes[(quotients[..., None] - numbers).abs().argmin(-1)].view(dtype)


def assert_matches(actual, expected):
    """`actual` equals the float64 `expected` within the rounding of its dtype. NaN never passes."""
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(
        actual.double(), expected.to(actual.device).reshape(actual.shape), rtol=tolerance, atol=tolerance
    )
