"""Launch a Triton kernel on a prepared call's tensors with as little host work as possible.

`kernel[grid](...)` inspects every argument on every call. A `Launch` does that once, from specs, and
then only hands addresses to the driver.

Triton compiles one variant for integers that are 1, one for multiples of 16 and one for the rest. List in
`do_not_specialize` every parameter that follows the batch size, token count, table width or pool size.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from infinishim.core.call import LiveValue
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.specs import ALIGNMENT, TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.driver import Enqueued, Layout, direct_runner, layout_of

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

_VARIANTS: dict[object, dict[Hashable, Any]] = {}
"""Each kernel's compiled variants and their layouts; for one that did not fit, the arguments of `OutOfResources`."""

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

    An argument that is a `TensorSpec` or a `LiveValue` becomes `args[position]` on each call; the others are
    fixed. The parameter of a live one is annotated `tl.int64` or `tl.float32`.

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
        self.options = {"enable_fp_fusion": True, **(options or {})}  # Triton 3.10 turns it off by default
        self.arguments = arguments
        self.compiled: Any = None
        """Triton's compiled kernel; None under the interpreter."""

        if len(arguments) != len(kernel.arg_names):
            raise TypeError(f"{kernel} and its arguments differ in {set(arguments) ^ set(kernel.arg_names)}")
        self._values = [arguments[name] for name in kernel.arg_names]
        self.device_index = _device_index(device)
        self.layout: Layout | None = None
        """None if it cannot go straight to the driver."""
        if isinstance(kernel, triton.JITFunction):
            self.compiled, self.layout = self._compile()

    def __call__(self, args: Arguments) -> None:
        self._alone(args)

    @functools.cached_property
    def _alone(self) -> Runner:
        return Steps([self]).run

    def through_triton(self, args: Arguments) -> None:
        values = [_given(value, args) for value in self._values]
        with self._on_device():
            contextvars.copy_context().run(self._with_allocator, values)

    def _with_allocator(self, values: list[Any]) -> None:
        if self.compiled is not None and getattr(self.compiled.metadata, "global_scratch_size", None):
            triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
        self.kernel[self.grid](*values, **self.options)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.device_index < 0 else torch.cuda.device(self.device_index)

    def _compile(self) -> tuple[Any, Layout | None]:
        variants = _VARIANTS.setdefault(self.kernel.fn, {})
        key = (self.device_index, *self.options.items(), *_variant_key(self.kernel, self._values))
        variant: Any = variants.get(key)
        if variant is None:
            values = [_stand_in(*each) for each in zip(self.kernel.params, self._values, strict=True)]
            with self._on_device():
                compiled = self.kernel.run(*values, grid=self.grid, warmup=True, **self.options)
                try:
                    compiled[self.grid]  # Loads it onto the device.
                    variant = compiled, layout_of(compiled)
                except OutOfResources as error:
                    variant = None, (error.required, error.limit, error.name)
            variants[key] = variant
        if variant[0] is None:
            raise OutOfResources(*variant[1])
        return variant


def _stand_in(parameter: Any, value: Any) -> Any:
    """What a kernel is compiled for."""
    if type(value) is LiveValue:
        return 0.5 if "f" in str(parameter.annotation) else 2**40 + 1
    return _Pointer(value) if type(value) is TensorSpec else value


def _given(value: Any, args: Arguments) -> Any:
    if type(value) is TensorSpec:
        return args[value.position].view(getattr(torch, value.dtype))
    return args[value.position] if type(value) is LiveValue else value


class Steps:
    """Runners that run in order, with an uninitialised tensor among their arguments for each spec of `scratch`.

    Every call takes its scratch from torch's caching allocator and hands it back. That allocator reuses a
    block only behind its stream's earlier work, and gives a graph under capture memory from the graph's
    own pool. So streams, threads and graphs never share scratch, and none is held between calls.
    """

    def __init__(self, steps: Iterable[Runner], scratch: Sequence[TensorSpec] = ()) -> None:
        self.steps: list[Runner] = []
        self.scratch = list(scratch)
        for step in steps:
            self.steps += step.steps if isinstance(step, Steps) else [step]
            self.scratch += step.scratch if isinstance(step, Steps) else []
        self.scratch.sort(key=lambda spec: spec.position)

    def __call__(self, args: Arguments) -> None:
        self.run(args)

    @functools.cached_property
    def run(self) -> Runner:
        launches = [step for step in self.steps if isinstance(step, Launch)]
        enqueued = [Enqueued(each.compiled, each.layout, each.grid, each.arguments) for each in launches if each.layout]
        if not enqueued or len(enqueued) < len(self.steps):
            return self._one_by_one
        return direct_runner(enqueued, self.scratch, launches[0].device_index, self._one_by_one)

    def _one_by_one(self, args: Arguments) -> None:
        for spec in self.scratch:
            buffer = torch.empty(spec.numel, dtype=getattr(torch, spec.dtype), device=spec.device)
            args = (*args[: spec.position], *[None] * (spec.position - len(args)), buffer)
        for step in self.steps:
            step.through_triton(args) if isinstance(step, Launch) else step(args)


@triton.jit
def _idle(count: tl.tensor) -> None:
    pass


@functools.cache
def needs_tritons_launcher(device: str) -> bool:
    """Whether this Triton's kernels cannot go straight to the driver. False for a device of another machine."""
    if not (device.startswith("cuda") and _device_index(device) < torch.cuda.device_count()):
        return False
    return Launch(_idle, (1,), device, count=2).layout is None


def first_fitting(configs: Iterable[Config], build: Callable[[Config], Built]) -> Built:
    """`build(config)` for the first of `configs` that the device has the shared memory for."""
    shortage = None
    for config in configs:
        try:
            return build(config)
        except OutOfResources as error:
            shortage = f"the smallest needs {error.required} of {error.name}, and there is {error.limit}"
    raise ProviderRefusedError(f"no tile size of the Triton kernel fits this device: {shortage}")


def in_order(*launches: Runner) -> Steps:
    """One runner that makes `launches` one after the other."""
    return Steps(launches)


def stride_unit(*specs: TensorSpec) -> int:
    """Elements in 16 bytes if every row of `specs` starts on such a boundary, else 1.

    A kernel that takes unspecialised strides in this unit, and multiplies them by it as a constexpr,
    gets wide loads without compiling anything for the strides themselves.
    """
    for spec in specs:
        if not spec.is_aligned:
            return 1
    return ALIGNMENT // max(spec.itemsize for spec in specs)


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
