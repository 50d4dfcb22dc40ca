"""Hand compiled Triton kernels straight to the CUDA driver.

Triton's launcher converts each of some 70 arguments on every call. Here they are laid out in memory once, and a
call writes only the addresses that change. What a kernel takes is checked against its PTX, not assumed from
Triton's version.
"""

import ctypes
import functools
import operator
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from infinishim.core.call import LiveValue
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner

_FORMATS = {"i1": "b", "u1": "b", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_SLOT = 8
"""Bytes that each parameter's value gets."""
_BOUNDARY = 256
"""Each scratch buffer starts on a multiple of this."""
_MOST_SHARED = 8
"""CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES."""
_EARLY_LAUNCH = 6
"""CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION."""
_EARLY = (ctypes.c_int * 18)(_EARLY_LAUNCH, 0, 1)


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p), ("attributes", ctypes.c_void_p), ("attribute_count", ctypes.c_uint),
    )  # fmt: skip


class Layout(NamedTuple):
    """The parameters of a compiled kernel."""

    formats: tuple[tuple[str, str], ...]
    """The name and `struct` format of each that was not compiled in."""
    trailing: int
    """Pointers that Triton adds behind them, of which the first is to its own scratch."""


class Enqueued(NamedTuple):
    compiled: Any
    layout: Layout
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    shared: int
    """Bytes of shared memory for each program."""


@functools.cache
def _launch_function() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
    except (OSError, AttributeError):
        return None


@functools.cache
def allow_shared(function: int, size: int) -> bool:
    """Let a loaded kernel be launched with `size` bytes of shared memory, and say whether the driver agreed."""
    return not ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(ctypes.c_void_p(function), _MOST_SHARED, size)


def layout_of(compiled: Any) -> Layout | None:
    """None for a kernel that must go through Triton's launcher."""
    metadata = compiled.metadata
    special = ("launch_cooperative_grid", "profile_scratch_size", "instrumentation_mode")
    if type(compiled.run).__name__ != "CudaLauncher" or "ptx" not in compiled.asm or _launch_function() is None:
        return None
    if metadata.num_ctas != 1 or any(getattr(metadata, name, None) for name in special):
        return None
    kinds = {name: kind for name, kind in compiled.src.signature.items() if kind != "constexpr"}
    formats = tuple((name, "Q" if kind[0] == "*" else _FORMATS.get(kind, "")) for name, kind in kinds.items())
    head = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", head)]
    trailing = len(sizes) - len(formats)
    expected = [struct.calcsize(form) for _, form in formats] + [8] * trailing
    known = all(type(name) is str for name in kinds) and trailing in (0, 1, 2)
    return Layout(formats, trailing) if known and sizes == expected else None


class _Block:
    """The parameters of some launches. The slots that change come first, and the launches share them."""

    def __init__(self, launches: Sequence[Enqueued], slots: dict[object, int]) -> None:
        self.stream = 0
        size = len(slots) + sum(len(each.layout.formats) + 1 for each in launches)
        self.memory = ctypes.create_string_buffer(size * _SLOT)
        self.configs, self.calls = [], []
        start, free = ctypes.addressof(self.memory), len(slots)
        for number, (compiled, layout, grid, arguments, shared) in enumerate(launches):
            places = []
            for name, form in layout.formats:
                value = arguments[name]
                if type(value) is TensorSpec or type(value) is LiveValue:
                    places.append(slots[value.position])
                else:
                    struct.pack_into(form, self.memory, free * _SLOT, value)
                    places.append(free)
                    free += 1
            places += [slots.get(("triton", number), free), free][: layout.trailing]
            free += 1
            metadata = compiled.metadata
            config = _Config(grid, (32 * metadata.num_warps, 1, 1), shared, 0, ctypes.addressof(_EARLY))
            config.attribute_count = bool(getattr(metadata, "launch_pdl", False))
            pointers = (ctypes.c_void_p * len(places))(*[start + place * _SLOT for place in places])
            self.configs.append(config)
            self.calls.append((ctypes.byref(config), ctypes.c_void_p(compiled.function), pointers, None))


def direct_runner(launches: Sequence[Enqueued], scratch: Sequence[TensorSpec], index: int, slowly: Runner) -> Runner:
    """A runner that makes `launches` in order on device `index`, or has `slowly` do so where it cannot."""
    launches = [each for each in launches if all(each.grid)]
    sizes: dict[object, int] = {spec.position: spec.extent for spec in scratch}
    tensors: dict[int, None] = {}
    live: dict[int, str] = {}
    for number, (compiled, layout, grid, arguments, _) in enumerate(launches):
        if own := getattr(compiled.metadata, "global_scratch_size", 0):
            sizes["triton", number] = own * grid[0] * grid[1] * grid[2]
        for name, form in layout.formats:
            value = arguments[name]
            if type(value) is LiveValue:
                live[value.position] = f"{form}{_SLOT - struct.calcsize(form)}x"
            elif type(value) is TensorSpec and value.position not in sizes:
                tensors[value.position] = None
    if not tensors:
        return slowly
    offsets, total = [], 0
    for size in sizes.values():
        offsets.append(total)
        total += -(-size // _BOUNDARY) * _BOUNDARY
    # `itemgetter` gives a tuple only for two items or more, so the first tensor is read twice.
    positions = (next(iter(tensors)), *tensors)
    slots: dict[object, int] = {key: at for at, key in enumerate((None, *tensors, *sizes, *live))}
    pack = struct.Struct(f"={len(positions) + len(sizes)}Q{''.join(live.values())}").pack_into
    given, address_of, launch = operator.itemgetter(*positions), torch.Tensor.data_ptr, _launch_function()
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    allocate, release = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    idle: list[_Block] = []  # a thread takes a block for the length of its call

    def run(args: Arguments) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return run(args)
        try:
            block = idle.pop()
        except IndexError:
            block = _Block(launches, slots)
        stream = current_stream(index)
        if stream != block.stream:
            block.stream = stream
            for config in block.configs:
                config.stream = stream
        base = allocate(total, stream) if total else 0
        try:
            scalars = [args[position] for position in live] if live else ()
            pack(block.memory, 0, *map(address_of, given(args)), *map(base.__add__, offsets), *scalars)
            for call in block.calls:
                if error := launch(*call):
                    if call is not block.calls[0]:
                        raise RuntimeError(f"CUDA error {error} from cuLaunchKernelEx")
                    slowly(args)  # Triton gives a new thread its context, or names the error
                    break
        finally:
            if base:
                release(base)
        idle.append(block)

    return run
