"""Attention straight from its definition, to verify the real implementations against.

It deliberately shares no code with them, not even the reading of lengths.
"""

import torch
from torch import Tensor

from infinishim.core.platform import Platform
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.dispatch.comparing.compact_copy import indexed
from infinishim.dispatch.modes import without_autocast
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.cache_write.reference import stored

_SCORES_AT_ONCE = 2**24


def _attend(
    op: AttentionProblem, q: Tensor, own: Tensor, k: Tensor, v: Tensor, slopes: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor]:
    """Queries (n, H, D) at positions `own` over keys (Lk, Hk, D): out (n, H, Dv) and lse (H, n)."""
    scores = torch.einsum("ikgd,jkd->kgij", q.unflatten(1, (op.kv_heads, -1)), k).flatten(0, 1) * op.scale
    if op.softcap:
        scores = op.softcap * torch.tanh(scores / op.softcap)
    ahead = torch.arange(len(k), device=k.device) - own[:, None]
    scores = scores - slopes[:, None, None] * ahead.abs()
    if op.window_left >= 0:
        scores[:, ahead < -op.window_left] = -torch.inf
    if op.window_right >= 0:
        scores[:, ahead > op.window_right] = -torch.inf
    lse = torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
    lse[lse == -torch.inf] = torch.inf
    weights = (scores - lse[..., None]).exp().unflatten(0, (op.kv_heads, -1))
    return torch.einsum("kgij,jkd->ikgd", weights, v).flatten(1, 2), lse


def _turn(op: AttentionProblem, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pair = torch.arange(cos.shape[1], device=x.device)
    first, second = (2 * pair, 2 * pair + 1) if op.interleaved else (pair, pair + len(pair))
    a, b, x = x[..., first], x[..., second], x.clone()
    x[..., first] = a * cos[:, None] - b * sin[:, None]
    x[..., second] = a * sin[:, None] + b * cos[:, None]
    return x


def prepare(op: AttentionProblem, platform: Platform) -> Runner:
    exact = torch.float64 if platform.vendor in ("cpu", "nvidia") else torch.float32

    def run(args: Arguments) -> None:
        q, k, v, out, lse, alibi = viewer(op.q, op.k, op.v, op.out, op.lse, op.alibi)(args)
        table, lens, cu_q, cu_k = viewer(op.table, op.kv_lens, op.cu_q, op.cu_k)(args)
        batch_idx, leftpad = viewer(op.batch_idx, op.leftpad)(args)
        k_new, v_new, cos, sin = viewer(op.k_new, op.v_new, op.cos, op.sin)(args)
        slopes = (q.new_zeros(op.heads) if alibi is None else alibi).to(exact).expand(op.batch, op.heads)
        sinks, k_scale, v_scale = viewer(op.sinks, op.k_scale, op.v_scale)(args)
        sinks = (q.new_full((op.heads,), -torch.inf) if sinks is None else sinks).to(exact)
        new = 0 if k_new is None else k_new.shape[1]
        for b in range(op.batch):
            if lens is not None:
                length = max(int(lens[b]), 0)
            else:
                length = op.kv_len if cu_k is None else int(cu_k[b + 1]) - int(cu_k[b])
            token = torch.arange(min(length + new, op.capacity), device=q.device)
            if table is not None:
                where = (table[b].long()[token // k.shape[1]], token % k.shape[1])
            elif k.ndim == 4:
                where = (torch.full_like(token, b if batch_idx is None else int(batch_idx[b])), token)
            else:
                where = (int(cu_k[b]) + token,)  # type: ignore[assignment]
            rows = b if cu_q is None else slice(int(cu_q[b]), int(cu_q[b + 1]))
            queries = q[rows].to(exact)
            if k_new is not None:
                keys = k_new[b].to(exact)
                if cos is not None:
                    keys = _turn(op, keys, cos[length : length + new], sin[length : length + new])
                    count = len(queries) if op.window_left >= 0 or op.window_right >= 0 else 1
                    queries = _turn(op, queries, cos[length : length + count], sin[length : length + count])
                    queries = queries.to(q.dtype).to(exact)  # as keys are; sharp scores magnify this rounding
                tail = tuple(index[length:] for index in where)
                k[tail], v[tail] = stored(keys.to(q.dtype), k_scale, k.dtype), stored(v_new[b], v_scale, v.dtype)
            kept = tuple(index[0 if leftpad is None else int(leftpad[b]) :] for index in where)
            keys, values = indexed(k, kept).to(exact), indexed(v, kept).to(exact)
            if k_scale is not None:
                keys, values = keys * k_scale[:, None], values * v_scale[:, None]
            own = torch.arange(len(queries), device=q.device) + len(keys) - len(queries)
            step = max(1, _SCORES_AT_ONCE // (op.heads * (len(keys) + 1)))
            for start in range(0, len(queries), step):
                part = slice(start, start + step)
                out[rows][part], total = _attend(op, queries[part], own[part], keys, values, slopes[b], sinks)
                if lse is not None:
                    (lse[b] if cu_q is None else lse[:, rows])[:, part] = total

    return without_autocast(run, platform)
