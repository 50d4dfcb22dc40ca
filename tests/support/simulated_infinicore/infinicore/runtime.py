"""Tensors and the stream. On a CPU, queued work waits for a sync; on a GPU it starts late, on a side stream."""

import ctypes
import enum
from types import SimpleNamespace

import torch

calls = []
state = SimpleNamespace(recording=False, pending=[], stream=torch.cuda.Stream() if torch.cuda.is_available() else None)

DType = enum.Enum("DType", "float16 float32 int32 int64")
float16, float32, int32, int64 = DType


def device(type, index):
    return SimpleNamespace(type=type, index=index)


class Tensor:
    def __init__(self, values):
        self.values = values
        self.shape = list(values.shape)
        self.dtype = DType[str(values.dtype).removeprefix("torch.")]
        self.device = device(values.device.type, values.device.index or 0)

    def stride(self):
        return list(self.values.stride())

    def data_ptr(self):
        return self.values.data_ptr()


def empty(size, *, dtype, device):
    return Tensor(torch.empty(size, dtype=getattr(torch, dtype.name), device=device.type))


def strided_from_blob(data_ptr, size, strides, *, dtype, device):
    element = getattr(torch, dtype.name)
    length = element.itemsize * (1 + sum((n - 1) * step for n, step in zip(size, strides, strict=True)))
    if device.type == "cpu":
        memory = torch.frombuffer((ctypes.c_char * length).from_address(data_ptr), dtype=torch.uint8)
    else:
        interface = {"shape": (length,), "typestr": "|u1", "data": (data_ptr, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return Tensor(memory.view(element).as_strided(size, strides))


def enqueue(work):
    if state.stream is None:
        state.pending.append(work)
        return
    with torch.cuda.stream(state.stream):
        torch.cuda._sleep(200_000_000)
        work()


def sync_stream():
    while state.pending:
        state.pending.pop(0)()
    if state.stream is not None:
        state.stream.synchronize()


def capsule(address):
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return make(("PyCapsule_New", ctypes.pythonapi))(address, None, None)


def get_stream():
    return capsule(state.stream.cuda_stream) if state.stream is not None else None


def set_device(device):
    """There is only one."""


def is_graph_recording():
    return state.recording
