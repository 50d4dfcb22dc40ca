"""The samplers, joined to their implementations."""

import torch

from infinishim.core.call import LiveValue
from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import MODEL_DTYPES, Sizes, expect, expect_dtype, expect_writable
from infinishim.core.operation import TritonOperation
from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.sampling.sorting import draw, pick, pick_as_core
from infinishim.kernels.torch_call import FLOAT_DTYPES, INTEGER_DTYPES, TorchCall

_LARGEST_VOCABULARY = 2**22
"""What the kernels' histogram can count."""


class Sample(TorchCall):
    """A sampler: two correct ones may pick different tokens. Its first operand is the logits."""

    comparable = False

    def prepare_check(self, thorough: bool) -> Runner | None:
        logits: TensorSpec = self.operands[0]

        def check(args: Arguments) -> None:
            found = args[logits.position].isnan()
            if found.any():
                raise InvalidCallError(
                    f"{logits.name}{found.nonzero()[0].tolist()} is NaN ({int(found.sum())} in all); "
                    "needs a number, or -inf to ban the token"
                )

        return check if thorough else None


class SampleRows(Sample, TritonOperation):
    """A call of `sample_rows` that the kernels take."""

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.sampling.launches import prepare

        logits, k, p, seed, offset = self.operands
        return prepare(logits, k, p, seed, offset, self.out, platform)


def _expect_tokens(logits: TensorSpec, out: TensorSpec) -> None:
    expect_dtype(FLOAT_DTYPES, logits)
    expect_dtype(INTEGER_DTYPES, out)
    expect_writable(out)
    vocabulary = logits.shape[-1]
    expect(vocabulary, f"the shape of {logits.name}", logits.shape, "at least one token")
    fits = vocabulary - 1 <= torch.iinfo(getattr(torch, out.dtype)).max
    expect(fits, out.name, out.dtype, f"a dtype that holds token {vocabulary - 1}")


def sample_at(logits: TensorSpec, scalars: tuple[LiveValue, ...], out: TensorSpec, as_core: bool = False) -> Sample:
    """One token, at the caller's random number. `scalars` are that number, top-p, top-k and the temperature."""
    Sizes().match(logits, "vocabulary")
    expect(out.numel == 1, f"the shape of {out.name}", out.shape, "one element")
    _expect_tokens(logits, out)
    return Sample(pick_as_core if as_core else pick, (logits, *scalars), out)


def sample_rows(
    logits: TensorSpec,
    k: TensorSpec | None,
    p: TensorSpec | None,
    seed: LiveValue | None,
    offset: LiveValue | None,
    out: TensorSpec,
) -> Sample:
    """One token per row: top-k, then top-p over what is left, then a draw."""
    sizes = Sizes()
    sizes.match(logits, "batch vocabulary")
    sizes.match(out, "batch")
    for spec in filter(None, (k, p)):
        fits = spec.shape in ((), (1,), out.shape)
        expect(fits, f"the shape of {spec.name}", spec.shape, f"(1,) or {out.shape}")
        expect(spec.device in ("cpu", logits.device), spec.name, f"on {spec.device}", f"cpu or {logits.device}")
    expect_dtype(("int32", "int64"), k)
    expect_dtype(FLOAT_DTYPES, p)
    _expect_tokens(logits, out)
    fused = logits.dtype in MODEL_DTYPES and sizes["vocabulary"] <= _LARGEST_VOCABULARY
    return (SampleRows if fused else Sample)(draw, (logits, k, p, seed, offset), out)
