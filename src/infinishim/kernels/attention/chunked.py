"""Attention in plain torch, a tile of queries and keys at a time, so that memory never grows with a length."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from infinishim.core.platform import Platform
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.dispatch.modes import without_autocast
from infinishim.kernels.attention.gather import Gatherer
from infinishim.kernels.attention.lengths import Span, spans
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.quantised import encoded

QUERY_TILE = 256
KEY_TILE = 1024
FUSED_KEYS = 8192
"""The most keys given to torch's fused CPU kernel, which must see all of a query's keys at once."""


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A turned copy of x, which is (L, H, D), by the angles in cos and sin, which are (L or 1, r / 2)."""
    half = cos.shape[1]
    left = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    right = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin, first, second = cos[:, None].float(), sin[:, None].float(), x[..., left], x[..., right]
    turned = x.clone()
    turned[..., left] = first * cos - second * sin
    turned[..., right] = first * sin + second * cos
    return turned


class _Run:
    """One call's tensors, and the steps that use them."""

    def __init__(self, op: AttentionProblem, fused: bool, args: Arguments) -> None:
        self.op, self.fused = op, fused
        k, v, table = viewer(op.k, op.v, op.table)(args)
        self.sinks, self.k_scale, self.v_scale = viewer(op.sinks, op.k_scale, op.v_scale)(args)
        self.cache_dtype = k.dtype
        if table is not None:
            table = table.long().clamp(0, len(k) - 1)
        self.keys, self.values = Gatherer(k, table), Gatherer(v, table)

    def attend(
        self, sequence: int, span: Span, q: Tensor, out: Tensor, lse: Tensor | None, slopes: Tensor | None
    ) -> None:
        """One sequence: q is (Lq, H, D), out (Lq, H, Dv), lse (H, Lq) and slopes (H,)."""
        op = self.op
        for start in range(0, len(q), QUERY_TILE):
            rows = slice(start, min(start + QUERY_TILE, len(q)))
            own = range(rows.start + span.end - len(q), rows.stop + span.end - len(q))
            seen = range(
                span.first if op.window_left < 0 else max(span.first, own[0] - op.window_left),
                span.end if op.window_right < 0 else min(span.end, own[-1] + op.window_right + 1),
            )
            # The heads of a group become rows, so that their keys are read once: (Hk, G * rows, D).
            folded = q[rows].transpose(0, 1).reshape(op.kv_heads, -1, op.head_dim)
            if self.fused and 0 < len(seen) <= FUSED_KEYS and own[0] >= span.first:
                result = self._fused(folded, own, sequence, span, seen)
            else:
                result, total = self._online(folded, own, sequence, span, seen, slopes)
                if lse is not None:
                    lse[:, rows] = total.view(op.heads, -1)
            out[rows] = result.reshape(op.heads, len(own), -1).transpose(0, 1)

    def _hidden(self, own: range, tile: range, device: torch.device) -> Tensor | None:
        """A (rows, keys) mask of the keys outside each query's window, unless there are none."""
        left, right = self.op.window_left, self.op.window_right
        behind = 0 <= left < own[-1] - tile[0]
        ahead = 0 <= right < tile[-1] - own[0]
        if not behind and not ahead:
            return None
        offsets = _offsets(own, tile, device)
        return (offsets < -left) & behind | (offsets > right) & ahead

    def _fused(self, q: Tensor, own: range, sequence: int, span: Span, seen: range) -> Tensor:
        k, v = self.keys.read(sequence, span, seen), self.values.read(sequence, span, seen, "second")
        hidden = self._hidden(own, seen, q.device)
        if hidden is None:
            return scaled_dot_product_attention(q[None], k[None], v[None], scale=self.op.scale)
        q = q.view(1, self.op.heads, len(own), -1)
        return scaled_dot_product_attention(q, k[None], v[None], ~hidden, scale=self.op.scale, enable_gqa=True)

    def _online(
        self, q: Tensor, own: range, sequence: int, span: Span, seen: range, slopes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, accumulated over tiles of keys in float32."""
        op = self.op
        q = q.float() * (op.scale if self.k_scale is None else op.scale * self.k_scale[:, None, None])
        peak = q.new_full((*q.shape[:2], 1), torch.finfo(torch.float32).min)
        total = torch.zeros_like(peak)
        if self.sinks is not None:
            sinks = self.sinks.repeat_interleave(len(own)).view_as(peak)
            peak = torch.maximum(peak, sinks)
            total = (sinks - peak).exp_()
        result = q.new_zeros(*q.shape[:2], op.value_dim)
        for start in seen[::KEY_TILE]:
            tile = range(start, min(start + KEY_TILE, seen.stop))
            scores = q @ self.keys.read(sequence, span, tile).float().transpose(1, 2)
            if op.softcap:
                scores.div_(op.softcap).tanh_().mul_(op.softcap)
            by_head = scores.view(op.heads, len(own), len(tile))
            if slopes is not None:
                by_head.addcmul_(slopes[:, None, None], _offsets(own, tile, q.device).abs(), value=-1)
            if (hidden := self._hidden(own, tile, q.device)) is not None:
                by_head.masked_fill_(hidden, -torch.inf)
            previous, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            decay = (previous - peak).exp_()
            weights = scores.sub_(peak).exp_()
            total = total * decay + weights.sum(-1, keepdim=True)
            result = torch.baddbmm(result * decay, weights, self.values.read(sequence, span, tile).float())
        if self.v_scale is not None:
            result *= self.v_scale[:, None, None]
        blind = total == 0
        return result / total.masked_fill(blind, 1), (peak + total.log()).masked_fill_(blind, torch.inf)


def _offsets(own: range, tile: range, device: torch.device) -> Tensor:
    """How far each key is ahead of each query: (rows, keys)."""
    keys = torch.arange(tile.start, tile.stop, device=device)
    return keys - torch.arange(own.start, own.stop, device=device)[:, None]


def prepare(op: AttentionProblem, platform: Platform) -> Runner:
    tensors = viewer(op.q, op.out, op.lse, op.alibi, op.k_new, op.v_new, op.cos, op.sin)
    plain = not (op.alibi or op.lse or op.softcap or op.sinks or op.k_scale) and op.scale > 0
    fits_fused = op.head_dim == op.value_dim and all(spec.last_is_dense for spec in op.data)
    # With one query per sequence, the fused kernel beats two products only where it saves widening bfloat16.
    pays = not platform.is_accelerator and (not op.is_decode or op.q.dtype == "bfloat16")
    fused = plain and fits_fused and pays

    def run(args: Arguments) -> None:
        q, out, lse, alibi, k_new, v_new, cos, sin = tensors(args)
        this = _Run(op, fused, args)
        sequences = list(enumerate(spans(op, args)))

        def turned(x: Tensor, position: int, count: int) -> Tensor:
            if cos is None:
                return x
            at = torch.arange(position, position + count, device=x.device).clamp_(max=len(cos) - 1)
            return _rotate(x, cos[at], sin[at], op.interleaved)

        if k_new is not None:
            for sequence, span in sequences:
                keys = turned(k_new[sequence], span.cached, k_new.shape[1])
                this.keys.write(sequence, span, encoded(keys, this.k_scale, this.cache_dtype))
                this.values.write(sequence, span, encoded(v_new[sequence], this.v_scale, this.cache_dtype))
        windowed = max(op.window_left, op.window_right) >= 0
        for sequence, span in sequences:
            packed = op.cu_q is not None
            rows = span.queries if packed else sequence
            this.attend(
                sequence,
                span,
                turned(q[rows], span.cached, q.shape[1] if windowed else 1),
                out[rows],
                None if lse is None else lse[:, rows] if packed else lse[rows],
                alibi if alibi is None or alibi.ndim == 1 else alibi[sequence],
            )

    return without_autocast(run, platform)
