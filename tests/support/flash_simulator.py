"""Simulators of the FlashAttention packages on the CPU. They keep the real argument orders, checks and traps."""

import importlib.metadata
import sys
import types

import torch

from infinishim.core.platform import Platform
from infinishim.dispatch import arguments

from .reference import attend


def _check(holds, message):
    if not holds:
        raise RuntimeError(message)


def _attend_all(q, k, v, out, cu_q, cu_k, lengths, table, slopes=None, **options):
    """Packed or batched queries over paged, packed or dense keys."""
    _check(all(x is None or x.dtype == torch.int32 for x in (cu_q, cu_k, lengths, table)), "indices must be int32")
    _check(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16")
    for b in range(len(q) if cu_q is None else len(cu_q) - 1):
        if table is not None:
            keys, values = (cache[table[b].long()].flatten(0, 1) for cache in (k, v))
        else:
            keys, values = (cache[b] if cu_k is None else cache[cu_k[b] :] for cache in (k, v))
        length = lengths[b] if lengths is not None else len(keys) if cu_k is None else cu_k[b + 1] - cu_k[b]
        rows = b if cu_q is None else slice(cu_q[b], cu_q[b + 1])
        out[rows] = attend(q[rows], keys[:length], values[:length], slopes=slopes, **options)[0]


class FlashAttention2Simulator:
    """The extension module `flash_attn_2_cuda`. `calls` holds the (q, k, v, out) of each call."""

    def __init__(self):
        self.calls = []
        self.failure = None

    def _enter(self, q, k, v, out, table):
        self.calls.append((q, k, v, out))
        if self.failure:
            raise self.failure
        _check(table is None or k.shape[1] % 256 == 0, "block size must be divisible by 256")

    def fwd_kvcache(
        self, q, k, v, k_new, v_new, lengths, cos, sin, batch_idx, leftpad, table, slopes, out, scale, causal,
        left, right, softcap, interleaved, num_splits, /,
    ):  # fmt: skip
        self._enter(q, k, v, out, table)
        _check(all(x is None for x in (k_new, v_new, cos, sin, batch_idx, leftpad)), "beyond the simulator")
        (batch, queries, heads, size), kv_heads = q.shape, k.shape[2]
        result = torch.empty_like(q)
        options = {"scale": scale, "causal": causal, "window": (left, right), "softcap": softcap}
        _attend_all(q, k, v, result, None, None, lengths, table, slopes, **options)
        if queries == 1 and heads > kv_heads and max(left, right) < 0 and slopes is None:
            result = result.view(batch, kv_heads, -1, size).transpose(1, 2)
        _check(out.shape == result.shape, "out has the wrong shape")
        return out.copy_(result), None

    def varlen_fwd(
        self, q, k, v, out, cu_q, cu_k, lengths, leftpad, table, slopes, max_q, max_k, dropout, scale, zero_tensors,
        causal, left, right, softcap, return_softmax, generator, /,
    ):  # fmt: skip
        self._enter(q, k, v, out, table)
        _check(cu_k is not None and max_q >= cu_q.diff().max(), "bad offsets or bounds")
        if max_q == 1 and q.shape[1] > k.shape[-2] and slopes is None:
            _check(len(q) == len(cu_q) - 1, "shape is invalid for input")
            out = torch.empty_like(q)
        options = {"scale": scale, "causal": causal, "window": (left, right), "softcap": softcap}
        _attend_all(q, k, v, out, cu_q, cu_k, lengths, table, slopes, **options)
        return out, None, None, None


def simulate_fa3_fwd(
    q, k, v, *, out=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_k=None, max_seqlen_q=None, max_seqlen_k=None,
    page_table=None, softmax_scale=None, is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0,
    num_splits=0,
):  # fmt: skip
    _check(page_table is None or cu_seqlens_k is None, "no key offsets with a page table")
    _check(num_splits <= 256, "num_splits > 256 not supported")
    _check(cu_seqlens_q is None or max_seqlen_q is not None, "packed queries need max_seqlen_q")
    options = {"causal": is_causal, "window": (window_size_left, window_size_right), "softcap": softcap}
    _attend_all(q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, scale=softmax_scale, **options)
    return out, None, None, None


def simulate_fa4_fwd(
    q, k, v, qv=None, *, out=None, max_seqlen_q=None, page_table=None, causal=False, window_size_left=None,
    window_size_right=None, **rest,
):  # fmt: skip
    _check(-1 not in (window_size_left, window_size_right), "-1 is a bound here, not the lack of one")
    left, right = (-1 if bound is None else bound for bound in (window_size_left, window_size_right))
    return simulate_fa3_fwd(
        q, k, v, out=out, max_seqlen_q=max_seqlen_q, page_table=page_table, is_causal=causal, window_size_left=left,
        window_size_right=right, **rest,
    )  # fmt: skip


def simulate_torch_kernel(out, q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, window, gqa, lengths, table, splits):
    """The operator under torch's real `varlen_attn_out`."""
    _check(max_q >= 2 and splits == 1, "would leave rows of out unwritten")
    _check(table is None or (lengths is not None and cu_k is not None), "a table needs seqused_k and cu_seq_k")
    _attend_all(q, k, v, out, cu_q, cu_k, lengths, table, scale=scale, causal=causal, window=window)


def pretend_hopper(monkeypatch, capability=(9, 0)):
    """Make CPU tensors look, to the rules, as if they were on an H100 without Triton. Needs `fresh_router`."""
    monkeypatch.setattr(arguments, "platform_of", lambda device: Platform("nvidia", "cpu", capability, 132))


def install_module(monkeypatch, name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)


def install_fa2(monkeypatch, version="2.8.3"):
    simulator = FlashAttention2Simulator()
    pretend_hopper(monkeypatch)
    monkeypatch.setattr("infinishim.canonical.providers.fa2._after_2_8_3", False)  # loading sets it; undo that after
    install_module(monkeypatch, "flash_attn", __version__=version, flash_attn_with_kvcache=None)
    install_module(monkeypatch, "flash_attn_2_cuda", fwd_kvcache=simulator.fwd_kvcache, varlen_fwd=simulator.varlen_fwd)
    return simulator


def install_fa3(monkeypatch, forward=simulate_fa3_fwd, switches=()):
    pretend_hopper(monkeypatch)
    install_module(monkeypatch, "flash_attn_config", CONFIG={"build_flags": dict(switches)})
    install_module(monkeypatch, "flash_attn_interface")
    monkeypatch.setattr(torch.ops.flash_attn_3, "fwd", forward, raising=False)


def install_fa4(monkeypatch, forward=simulate_fa4_fwd):
    pretend_hopper(monkeypatch)
    install_module(monkeypatch, "flash_attn.cute.interface", _flash_attn_fwd=forward)
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "4.0.0b43" if name == "flash-attn-4" else real(name)
    )


def install_torch_kernel(monkeypatch):
    pretend_hopper(monkeypatch)
    importlib.import_module("torch.nn.attention.varlen")
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_out", simulate_torch_kernel)
