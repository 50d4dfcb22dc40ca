"""Launch a Triton kernel on a prepared call's tensors with as little host work as possible.

`kernel[grid](...)` inspects every argument on every call. A `Launch` does that once, from specs, and
then only hands addresses to the driver.

Triton compiles one variant for integers that are 1, one for multiples of 16 and one for the rest. List in
`do_not_specialize` every parameter that follows the batch size, token count, table width or pool size.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from infinishim.core.call import LiveValue
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.specs import ALIGNMENT, TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.driver import Enqueued, Layout, allow_shared, direct_runner, layout_of
from infinishim.kernels.variants import settle_cache_key, stand_in, variant_key

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

_VARIANTS: dict[Hashable, Any] = {}
"""Each variant's compiled kernel and layout; for one that did not fit, None and the arguments of `OutOfResources`."""
_gathered: contextvars.ContextVar[list["Launch"] | None] = contextvars.ContextVar("gathered", default=None)

Config = TypeVar("Config")
Built = TypeVar("Built")


class Launch:
    """One kernel with its grid and arguments; `launch(args)` enqueues it on the device's current stream.

    An argument that is a `TensorSpec` or a `LiveValue` becomes `args[position]` on each call; the others are
    fixed. The parameter of a live one is annotated `tl.int64` or `tl.float32`.

    `reserve` is the least shared memory that a program should take, in bytes, to keep further ones off its
    multiprocessor. Only speed depends on it.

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
        reserve: int = 0,
        **arguments: Any,
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.options = {"enable_fp_fusion": True, **(options or {})}  # Triton 3.10 turns it off by default
        self.arguments = arguments
        self._reserve = reserve
        self.compiled: Any = None
        """Triton's compiled kernel; None under the interpreter."""

        if len(arguments) != len(kernel.arg_names):
            raise TypeError(f"{kernel} and its arguments differ in {set(arguments) ^ set(kernel.arg_names)}")
        self._values = [arguments[name] for name in kernel.arg_names]
        self.device_index = _device_index(device)
        self.layout: Layout | None = None
        """None if it cannot go straight to the driver."""
        self.variant: Hashable = None
        """Equal for launches that share their compiled kernel."""
        if isinstance(kernel, triton.JITFunction):
            self.variant = (kernel.fn, self.device_index, *self.options.items(), *variant_key(kernel, self._values))
            if (gathered := _gathered.get()) is None:
                self._load()
            else:
                gathered.append(self)

    __call__: Any = property(operator.attrgetter("_alone"))  # which spares a Python frame

    @functools.cached_property
    def _alone(self) -> Runner:
        return Steps([self]).run

    def enqueued(self, layout: Layout) -> Enqueued:
        shared = self.compiled.metadata.shared
        if self._reserve > shared and allow_shared(self.compiled.function, self._reserve):
            shared = self._reserve
        return Enqueued(self.compiled, layout, self.grid, self.arguments, shared)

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

    def _compile(self) -> Any:
        settle_cache_key(self.kernel)
        values = [stand_in(*each) for each in zip(self.kernel.params, self._values, strict=True)]
        with self._on_device():
            return self.kernel.run(*values, grid=self.grid, warmup=True, **self.options)

    def _load(self) -> None:
        variant: Any = _VARIANTS.get(self.variant)
        if variant is None:
            compiled = self._compile()
            if hasattr(compiled, "result"):  # From 3.7 on, Triton keeps a thread's future if another thread failed.
                compiled = compiled.result()
            try:
                with self._on_device():
                    compiled[self.grid]  # Loads it onto the device.
                    variant = compiled, layout_of(compiled)
            except OutOfResources as error:
                variant = None, (error.required, error.limit, error.name)
            _VARIANTS[self.variant] = variant
        if variant[0] is None:
            raise OutOfResources(*variant[1])
        self.compiled, self.layout = variant


@contextlib.contextmanager
def compiled_together() -> Iterator[list[Launch]]:
    """Gather the launches that are built inside, and compile them side by side at the end."""
    launches: list[Launch] = []
    token = _gathered.set(launches)
    try:
        yield launches
    finally:
        _gathered.reset(token)
    new = [launch for launch in launches if launch.variant not in _VARIANTS]
    if len(new) > 1 and TRITON_VERSION >= (3, 6):
        # Python starts no pool once its main thread has ended. Loading compiles what is left, and raises its errors.
        with contextlib.suppress(RuntimeError):
            contextvars.Context().run(_compile_in_threads, new)  # After an error, Triton leaves its mode on.
    for launch in launches:
        launch._load()


def _compile_in_threads(launches: list[Launch]) -> None:
    with concurrent.futures.ThreadPoolExecutor(len(launches)) as pool, triton.AsyncCompileMode(pool):
        for launch in launches:
            launch._compile()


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

    __call__: Any = property(operator.attrgetter("run"))  # which spares a Python frame

    @functools.cached_property
    def run(self) -> Runner:
        launches = [step for step in self.steps if isinstance(step, Launch)]
        enqueued = [each.enqueued(each.layout) for each in launches if each.layout]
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
