"""Convolution over one, two or three spatial axes, in torch."""

import torch
from torch import Tensor

from infinishim.core.expect import Sizes, expect, expect_one_dtype, expect_writable
from infinishim.core.specs import TensorSpec
from infinishim.kernels.torch_call import FLOAT_DTYPES, TorchCall, widened


def convolve(
    input: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    out: TensorSpec,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
) -> TorchCall:
    """Cross-correlation with zero padding, in float32 or wider and never TF32, rounded once."""
    axes = input.ndim - 2
    expect(1 <= axes <= 3, "the shape of input", input.shape, "(batch, channels) and 1 to 3 spatial axes")
    sizes = Sizes()
    sizes.match(weight, " ".join(("filters", "group_channels", *(f"kernel{at}" for at in range(axes)))))
    sizes.match(bias, "filters")
    expect(weight.numel, "the shape of weight", weight.shape, "no empty axis")
    for name, values, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        fits = len(values) == axes and min(values) >= least
        expect(fits, name, values, f"one integer of at least {least} for each of {axes} spatial axes")
    fits = groups > 0 and sizes["filters"] % groups == 0
    expect(fits, "groups", groups, f"a positive divisor of weight's {sizes['filters']} filters")
    channels = groups * sizes["group_channels"]
    expect(input.shape[1] == channels, "the shape of input", input.shape, f"{channels} channels to fit weight")
    extents = tuple(
        (input.shape[2 + at] + 2 * padding[at] - dilation[at] * (weight.shape[2 + at] - 1) - 1) // stride[at] + 1
        for at in range(axes)
    )
    fits = min(extents + input.shape[2:]) > 0
    expect(fits, "the shape of input", input.shape, "spatial axes that hold the dilated kernel once padded")
    shape = (input.shape[0], sizes["filters"], *extents)
    expect(out.shape == shape, "the shape of out", out.shape, f"{shape} for stride {stride}, padding {padding}")
    expect_one_dtype(FLOAT_DTYPES, input, weight, bias, out)
    expect_writable(out)

    def run(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        # The public functions take TF32 from a process-wide switch; this one takes it per call.
        result = torch._convolution(
            widened(input), widened(weight), None if bias is None else widened(bias), stride, padding, dilation,
            transposed=False, output_padding=(0,) * axes, groups=groups, benchmark=False, deterministic=False,
            cudnn_enabled=torch.backends.cudnn.enabled, allow_tf32=False,
        )  # fmt: skip
        out.copy_(result)

    return TorchCall(run, (input, weight, bias), out)
