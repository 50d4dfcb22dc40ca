"""Launch a Triton kernel on a prepared call's tensors with as little host work as possible.

`kernel[grid](...)` inspects every argument on every call. A `Launch` does that once, from specs, and
then only hands addresses to the C function that Triton built for the compiled kernel.

Triton compiles one variant for integers that are 1, one for multiples of 16 and one for the rest. List in
`do_not_specialize` every parameter that follows the batch size, token count, table width or pool size.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

from infinishim.core.errors import ProviderRefusedError
from infinishim.core.specs import ALIGNMENT, TensorSpec
from infinishim.core.views import Arguments

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

_KNOWN_KERNELS = ((3, 3), (3, 7))
"""The first and last Triton release whose compiled kernels `_bind` knows how to call."""
_KNOWN_LAUNCHER = (3, 6)
"""The release in which it goes on to the C function underneath."""
_STREAM = 3
"""Where both take the stream: behind the three sizes of the grid."""

_VARIANTS: dict[object, dict[Hashable, Any]] = {}
"""Each kernel's compiled variants or, for one that did not fit, the arguments of `OutOfResources`."""

Config = TypeVar("Config")
Built = TypeVar("Built")


class _Pointer:
    """Stands for a tensor while compiling."""

    def __init__(self, spec: TensorSpec) -> None:
        self.dtype, self._address = getattr(torch, spec.dtype), spec.misalignment

    def data_ptr(self) -> int:
        return self._address


class Launch:
    """One kernel with its grid and arguments; `launch(args)` enqueues it on the device's current stream.

    An argument that is a `TensorSpec` becomes `args[spec.position]` on each call; the others are fixed.
    Building one compiles the kernel unless an earlier launch needed the same variant, and raises
    Triton's `OutOfResources` if the device cannot hold it.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        device: str,
        /,
        *,
        options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.options = dict(options or {})
        self.arguments = arguments
        self.compiled: Any = None
        """Triton's compiled kernel; None under the interpreter."""

        if len(arguments) != len(kernel.arg_names):
            raise TypeError(f"{kernel} and its arguments differ in {set(arguments) ^ set(kernel.arg_names)}")
        self._values = [arguments[name] for name in kernel.arg_names]
        self._tensors = [(at, v.position) for at, v in enumerate(self._values) if type(v) is TensorSpec]
        self._index = _device_index(device)
        self._direct: Callable[..., None] | None = None
        if isinstance(kernel, triton.JITFunction):
            self.compiled = self._compile()
            self._bind()

    def __call__(self, args: Arguments) -> None:
        direct, index = self._direct, self._index
        values = self._values.copy()
        if direct is None:
            for at, position in self._tensors:
                values[at] = args[position]
            with self._on_device():
                self.kernel[self.grid](*values, **self.options)
            return
        for at, position in self._tensors:
            values[at] = args[position].data_ptr()
        values[_STREAM] = torch._C._cuda_getCurrentRawStream(index)
        if torch._C._cuda_getDevice() == index:
            direct(*values)
        else:
            with self._on_device():
                direct(*values)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._index < 0 else torch.cuda.device(self._index)

    def _compile(self) -> Any:
        variants = _VARIANTS.setdefault(self.kernel.fn, {})
        key = (self._index, *self.options.items(), *_variant_key(self.kernel, self._values))
        compiled = variants.get(key)
        if compiled is None:
            values = [_Pointer(v) if type(v) is TensorSpec else v for v in self._values]
            with self._on_device():
                compiled = self.kernel.run(*values, grid=self.grid, warmup=True, **self.options)
                try:
                    compiled[self.grid]  # Loads it onto the device.
                except OutOfResources as error:
                    compiled = (error.required, error.limit, error.name)
            variants[key] = compiled
        if type(compiled) is tuple:
            raise OutOfResources(*compiled)
        return compiled

    def _bind(self) -> None:
        """Put the launcher's own parameters ahead of the kernel's, if this Triton's are known."""
        compiled, (oldest, newest) = self.compiled, _KNOWN_KERNELS
        launcher = compiled.run
        if not oldest <= TRITON_VERSION <= newest or type(launcher).__name__ != "CudaLauncher":
            return
        self._direct, head = launcher, [*self.grid, 0, compiled.function]
        if TRITON_VERSION == _KNOWN_LAUNCHER and not launcher.global_scratch_size + launcher.profile_scratch_size:
            self._direct = launcher.launch
            head += [launcher.launch_cooperative_grid, launcher.launch_pdl, None, None]
        head += [compiled.packed_metadata, None, None, None]  # Without Triton's profiling hooks.
        self._values = head + self._values
        self._tensors = [(at + len(head), position) for at, position in self._tensors]


def first_fitting(configs: Iterable[Config], build: Callable[[Config], Built]) -> Built:
    """`build(config)` for the first of `configs` that the device has the shared memory for."""
    shortage = None
    for config in configs:
        try:
            return build(config)
        except OutOfResources as error:
            shortage = f"the smallest needs {error.required} of {error.name}, and there is {error.limit}"
    raise ProviderRefusedError(f"no tile size of the Triton kernel fits this device: {shortage}")


def in_order(*launches: Callable[[Arguments], object]) -> Callable[[Arguments], object]:
    """One runner that makes `launches` one after the other."""
    if len(launches) == 1:
        return launches[0]

    def run(args: Arguments) -> None:
        for launch in launches:
            launch(args)

    return run


def stride_unit(*specs: TensorSpec) -> int:
    """Elements in 16 bytes if every row of `specs` starts on such a boundary, else 1.

    A kernel that takes unspecialised strides in this unit, and multiplies them by it as a constexpr,
    gets wide loads without compiling anything for the strides themselves.
    """
    for spec in specs:
        if not spec.is_aligned:
            return 1
    return ALIGNMENT // specs[0].itemsize


def last_stride(spec: TensorSpec | None) -> int | None:
    """The stride of the last axis, as 1 wherever it makes no difference."""
    return None if spec is None else 1 if spec.shape[-1] <= 1 else spec.strides[-1]


def padded(size: int, least: int = 1) -> int:
    """The smallest power of two that is at least `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()


@functools.cache
def _device_index(device: str) -> int:
    parsed = torch.device(device)
    return -1 if parsed.type == "cpu" else parsed.index or 0


def _variant_key(kernel: Any, values: list[Any]) -> list[Hashable]:
    """All that Triton looks at when it picks a kernel's variant for `values`."""
    key: list[Hashable] = []
    for parameter, value in zip(kernel.params, values, strict=True):
        kind = type(value)
        if value is None or parameter.is_constexpr:
            key.append(value)
        elif kind is int:
            narrow = -(2**31) <= value < 2**31
            key.append(narrow if parameter.do_not_specialize else (narrow, value == 1, value % 16 == 0))
        elif kind is TensorSpec:
            key.append(value.dtype if parameter.do_not_specialize else (value.dtype, not value.misalignment))
        else:
            key.append(kind.__name__)
    return key
