"""The one description that both forms of rotary embedding are reduced to."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...core.expect import expect, expect_dtype, expect_one_dtype, expect_writable
from ...core.operation import TritonOperation, do_nothing
from ...core.platform import Platform
from ...core.reasons import Reason
from ...core.specs import TensorSpec
from ...core.views import Arguments, Runner, viewer
from ..index_range import prepare_range_check
from ..torch_call import FLOAT_DTYPES, INTEGER_DTYPES, widened


@dataclass
class Rotary(TritonOperation):
    """`(x, y)` becomes `(x cos - y sin, x sin + y cos)`, in float32 or wider, rounded once.

    Only dims `offset` to `offset + 2 * pairs` of each head are written. All strides are free. A position
    outside the tables takes their nearest row.
    """

    x: TensorSpec
    """(batch, tokens, heads, head_dim), as are `out`, which may be the same view, and `key`."""
    out: TensorSpec
    positions: TensorSpec
    """(batch, tokens) of any integer dtype."""
    cos: TensorSpec
    """One row per position; the cosines are its first `pairs` columns."""
    sin: TensorSpec
    """The sines are its last `pairs` columns, so one table can serve as both."""
    pairs: int
    interleaved: bool
    """Whether pair `i` is dims `(2i, 2i + 1)` rather than `(i, i + pairs)`."""
    key: TensorSpec | None = None
    """More heads, turned in place."""
    offset: int = 0
    inverse: bool = False

    def validated(self) -> "Rotary":
        expect_one_dtype(FLOAT_DTYPES, self.x, self.out, self.key)
        expect_dtype(FLOAT_DTYPES, self.cos, self.sin)
        expect_dtype(INTEGER_DTYPES, self.positions)
        expect_writable(self.out, self.key)
        has_rows = self.cos.shape[0] or not self.positions.numel
        expect(has_rows, f"the shape of {self.cos.name}", self.cos.shape, "a row for each position")
        return self

    def prepare_torch(self, platform: Platform) -> Runner:
        tensors = viewer(self.x, self.out, self.key, self.positions, self.cos, self.sin)
        pairs, start, end = self.pairs, self.offset, self.offset + 2 * self.pairs
        if self.interleaved:
            first, second = slice(start, end, 2), slice(start + 1, end, 2)
        else:
            first, second = slice(start, start + pairs), slice(start + pairs, end)

        def run(args: Arguments) -> None:
            x, out, key, positions, cos, sin = tensors(args)
            rows = positions.long().clamp(0, len(cos) - 1).unsqueeze(-1)
            cos, sin = widened(cos[:, :pairs][rows]), widened(sin[:, -pairs:][rows])
            if self.inverse:
                sin = -sin
            for source, target in ((x, out), (key, key)):
                if source is not None:
                    a, b = source[..., first], source[..., second]
                    target[..., first], target[..., second] = (
                        torch.addcmul(a * cos, b, sin, value=-1),
                        torch.addcmul(a * sin, b, cos),
                    )

        return run

    def prepare_triton(self, platform: Platform) -> Runner:
        from .kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.pairs and (self.x.numel or (self.key and self.key.numel)) else do_nothing

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", f"computes {self.out.name} through temporaries")

    def prepare_check(self, thorough: bool) -> Runner:
        return prepare_range_check(self.positions, self.cos.shape[0] - 1, f"a row of {self.cos.name}")
