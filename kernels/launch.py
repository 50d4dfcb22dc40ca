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

from ..core.errors import ProviderRefusedError
from ..core.specs import ALIGNMENT, TensorSpec
from ..core.views import Arguments

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

_KNOWN_LAUNCHER = (3, 6)
"""The Triton release whose C launcher `_bind` calls directly."""
_STREAM = 3
"""Where that launcher takes the stream: behind the three sizes of the grid."""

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
        rules, variants = _kernel_state(self.kernel)
        key = (
            self._index,
            *self.options.items(),
            *[rule(v) for rule, v in zip(rules, self._values, strict=True)],
        )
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
        compiled = self.compiled
        launcher = compiled.run
        if TRITON_VERSION != _KNOWN_LAUNCHER or type(launcher).__name__ != "CudaLauncher":
            return
        if launcher.global_scratch_size or launcher.profile_scratch_size:
            return
        head = [
            *self.grid, 0, compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl,
            None, None, compiled.packed_metadata, None, None, None,
        ]  # fmt: skip
        self._direct = launcher.launch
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


_Rule = Callable[[Any], Hashable]
_STATE: dict[object, tuple[list[_Rule], dict[Hashable, Any]]] = {}


def _kernel_state(kernel: Any) -> tuple[list[_Rule], dict[Hashable, Any]]:
    """What each parameter of a kernel contributes to the choice of a variant, and the variants so far."""
    if kernel.fn not in _STATE:
        rules = [_exact if p.is_constexpr else _kind if p.do_not_specialize else _class for p in kernel.params]
        _STATE[kernel.fn] = (rules, {})
    return _STATE[kernel.fn]


def _exact(value: Any) -> Hashable:
    return value


def _kind(value: Any) -> Hashable:
    kind = type(value)
    if kind is int:
        return -(2**31) <= value < 2**31
    return value.dtype if kind is TensorSpec else kind


def _class(value: Any) -> Hashable:
    kind = type(value)
    if kind is int:
        return -(2**31) <= value < 2**31, value == 1, value % 16 == 0
    return (value.dtype, not value.misalignment) if kind is TensorSpec else kind
