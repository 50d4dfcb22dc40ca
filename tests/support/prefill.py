"""Describe a `Batch` as an `Attention`, in each form that the prefill kernels take."""

import pytest
import torch

from infinishim.dispatch.arguments import describe
from infinishim.dispatch.detect import platform_of
from infinishim.kernels.attention import Attention
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches


def llama_batch(q_lens, kv_lens, **options):
    model = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16}
    return Batch(q_lens, kv_lens, device=DEVICE, **{**model, **options})


def attention(**fields):
    """The operation with these fields, tensors among them, and the arguments to run it on."""
    tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    specs = {name: describe(name, at, tensor) for at, (name, tensor) in enumerate(tensors.items())}
    return Attention(**{**fields, **specs}), list(tensors.values())


def suits_hopper(op, platform):
    from infinishim.kernels.attention import hopper

    return hopper.is_hopper(platform) and not any(hopper.obstacles(op))


def on_hopper(fields):
    """The call's launches and its arguments. Skips the test on a device that Hopper's kernel does not suit."""
    op, args = attention(**fields)
    platform = platform_of(op.q.device)
    if not suits_hopper(op, platform):
        pytest.skip("needs a Hopper GPU")
    return op.prepare_triton(platform), args


def prepare_prefill(op, platform):
    """Those of Hopper's kernel, or else of the portable prefill kernel. Nothing is appended."""
    from infinishim.kernels.attention.hopper import trial
    from infinishim.kernels.attention.prefill import portable

    if not suits_hopper(op, platform) or trial.fault(op, platform):
        return portable.prepare(op, platform)
    from infinishim.kernels.attention.hopper import launches

    return launches.prepare(op, platform)


def kernel_names(steps):
    return [launch.kernel.fn.__name__ for launch in steps.steps]


def paged_fields(batch, **changes):
    """Causal attention of packed queries over the batch's pages."""
    return {
        "q": batch.q, "k": batch.k_paged, "v": batch.v_paged, "out": batch.out, "scale": batch.scale,
        "table": batch.table, "kv_lens": batch.lens, "cu_q": batch.cu_q, "alibi": batch.slopes,
        "window_right": 0, **changes,
    }  # fmt: skip


def batched_fields(batch, **changes):
    """The same for batched queries, of which every sequence has equally many."""
    rows = (len(batch.q_lens), -1)
    queries = {"q": batch.q.unflatten(0, rows), "out": batch.out.unflatten(0, rows), "cu_q": None}
    return paged_fields(batch, **{**queries, **changes})


def packed_fields(batch, **changes):
    """The same over packed keys."""
    keys = {"k": torch.cat(batch.keys), "v": torch.cat(batch.values), "cu_k": batch.cu_k}
    return paged_fields(batch, **{**keys, "table": None, "kv_lens": None, **changes})


def dense_fields(batch, rows, pads, **changes):
    """The same for batched queries; sequence b is in cache row `rows[b]`, behind `pads[b]` slots of NaN."""

    def cache(sequences):
        length = max(pads) + max(batch.kv_lens) + 1
        memory = sequences[0].new_full((max(rows) + 2, length, *sequences[0].shape[1:]), torch.nan)
        for row, pad, tokens in zip(rows, pads, sequences, strict=True):
            memory[row, pad : pad + len(tokens)] = tokens
        return memory

    def indices(values):
        return torch.tensor(values).to(batch.lens.dtype).to(batch.q.device)

    dense = {
        "q": batch.q.unflatten(0, (len(rows), -1)), "out": batch.out.unflatten(0, (len(rows), -1)),
        "k": cache(batch.keys), "v": cache(batch.values), "table": None, "cu_q": None,
        "kv_lens": indices([pad + length for pad, length in zip(pads, batch.kv_lens, strict=True)]),
        "batch_idx": indices(rows), "leftpad": indices(pads),
    }  # fmt: skip
    return paged_fields(batch, **{**dense, **changes})


def assert_paged_call_matches(prepare, batch, code=None, batched=False, **changes):
    """Check `out` and `lse` of `prepare(fields)()`, on caches that are first quantised if there is a `code`."""
    scales = batch.quantise(code) if code else {}
    lse = torch.full(batch.q.shape[1::-1], torch.nan, device=batch.q.device)
    if batched:
        fields = batched_fields(
            batch, lse=lse.unflatten(1, (len(batch.q_lens), -1)).transpose(0, 1), **scales, **changes
        )
    else:
        fields = paged_fields(batch, lse=lse, **scales, **changes)
    prepare(fields)()
    window = (fields.get("window_left", -1), fields["window_right"])
    options = {name: fields.get(name) for name in ("softcap", "sinks")}
    expected, expected_lse = batch.expected_with_lse(causal=False, window=window, **options)
    assert_matches(batch.out, expected)
    tolerance = 1e-3 if "softcap" in changes else 1e-4  # the hardware's tanh has 11 bits
    torch.testing.assert_close(lse.double(), expected_lse, rtol=tolerance, atol=tolerance)
