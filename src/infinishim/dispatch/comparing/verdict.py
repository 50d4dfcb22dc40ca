"""How far one implementation's outputs are from another's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infinishim.core.call import Call
from infinishim.core.expect import CODED_DTYPES
from infinishim.core.signature import Parameter
from infinishim.core.views import Arguments

TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 4e-3, "float64": 4e-3}
"""By the coarsest dtype of a call. Float32 leaves room for kernels that multiply in TF32."""

GROSS = 1e9
"""The error of a NaN or an infinity on one side only. Finite, because JSON has no other numbers."""

_NARROW_ROW = 8


class Verdict(NamedTuple):
    error: float
    tolerance: float
    argument: str
    """The output with the largest error."""

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def relative_error(actual: Tensor, expected: Tensor, coded: bool = False) -> float:
    """The largest difference in any row (a head, say), as a share of that row's largest expected value.

    Row by row, so that neither another sequence nor the garbage in an unused slot can drown a wrong one.
    `coded` tensors are 8-bit caches.
    """
    if coded:
        # A value near a boundary may round to either of two neighbouring codes.
        apart = actual.view(torch.int8).int() - expected.view(torch.int8).int()
        actual, expected = actual.float().where(apart.abs() > 1, expected.float()), expected.float()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    if not expected.is_floating_point():
        return GROSS
    wide = torch.promote_types(expected.dtype, torch.float32)
    actual, expected, same = torch.atleast_1d(actual.to(wide), expected.to(wide), same)
    difference = (actual - expected).abs().masked_fill(same, 0).amax(-1)
    size = expected.abs().nan_to_num(0, 0).amax(-1)
    # Terms can cancel to nearly nothing, the more easily the fewer values a row has.
    floor = 1.0 if expected.shape[-1] < _NARROW_ROW else max(0.05 * float(size[difference != 0].median()), 1e-5)
    return min(float((difference / size.clamp(min=floor)).nan_to_num(GROSS, GROSS).max()), GROSS)


def compare(
    parameters: Sequence[Parameter], call: Call, actual: Callable[[int], Tensor], expected: Arguments
) -> Verdict:
    """Compare every tensor that the call writes: `actual(position)` with `expected[position]`."""
    coded = CODED_DTYPES if any(spec.dtype in TOLERANCES for spec in call.tensors) else ()
    error, argument = max(
        (relative_error(actual(spec.position), expected[spec.position], spec.dtype in coded), spec.name)
        for spec in call.tensors
        if "written" in parameters[spec.position].marks
    )
    return Verdict(error, max(TOLERANCES.get(spec.dtype, 0.0) for spec in call.tensors), argument)
