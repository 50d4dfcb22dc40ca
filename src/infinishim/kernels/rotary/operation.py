"""Rotary embedding, in torch and through its kernel."""

from collections.abc import Iterator

import torch

from infinishim.core.expect import expect, expect_dtype, expect_one_dtype, expect_writable
from infinishim.core.operation import TritonOperation, do_nothing
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.index_range import prepare_range_check
from infinishim.kernels.rotary.problem import RotaryProblem
from infinishim.kernels.torch_call import FLOAT_DTYPES, INTEGER_DTYPES, widened


class Rotary(RotaryProblem, TritonOperation):
    """See `RotaryProblem` for its fields and their meaning."""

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
        from infinishim.kernels.rotary.kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.pairs and (self.x.numel or (self.key and self.key.numel)) else do_nothing

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", f"computes {self.out.name} through temporaries")

    def prepare_check(self, thorough: bool) -> Runner:
        return prepare_range_check(self.positions, self.cos.shape[0] - 1, f"a row of {self.cos.name}")
