"""Stands in for `infinicore`: its attention, cache, rope, sampling and linear-attention entry points, and layers.

They take torch tensors or `infinicore.Tensor`s without a copy, and return the kind that they were given.
"""

from infinishim.compat.infinicore import nn, ops, utils
from infinishim.compat.infinicore._scope import out_of_scope
from infinishim.compat.infinicore.context import (
    get_stream,
    is_graph_recording,
    set_device,
    start_graph_recording,
    stop_graph_recording,
    sync_device,
    sync_stream,
)
from infinishim.compat.infinicore.device import device
from infinishim.compat.infinicore.dtype import (
    bfloat16,
    bool,
    cdouble,
    cfloat,
    chalf,
    complex32,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8,
    float16,
    float32,
    float64,
    half,
    int,
    int8,
    int16,
    int32,
    int64,
    long,
    short,
    uint8,
    uint16,
    uint32,
    uint64,
)
from infinishim.compat.infinicore.ops.add import add
from infinishim.compat.infinicore.ops.kv_caching import kv_caching
from infinishim.compat.infinicore.ops.matmul import matmul
from infinishim.compat.infinicore.ops.mha_kvcache import mha_kvcache
from infinishim.compat.infinicore.ops.mha_varlen import mha_varlen
from infinishim.compat.infinicore.ops.mul import mul
from infinishim.compat.infinicore.ops.paged_attention import paged_attention
from infinishim.compat.infinicore.ops.paged_attention_prefill import paged_attention_prefill
from infinishim.compat.infinicore.ops.paged_caching import paged_caching
from infinishim.compat.infinicore.tensor import (
    Tensor,
    empty,
    from_blob,
    from_list,
    from_numpy,
    from_torch,
    strided_empty,
    strided_from_blob,
    zeros,
)

__all__ = [
    "Tensor",
    "add",
    "bfloat16",
    "bool",
    "cdouble",
    "cfloat",
    "chalf",
    "complex32",
    "complex64",
    "complex128",
    "device",
    "double",
    "dtype",
    "empty",
    "float",
    "float8",
    "float16",
    "float32",
    "float64",
    "from_blob",
    "from_list",
    "from_numpy",
    "from_torch",
    "get_stream",
    "half",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_graph_recording",
    "kv_caching",
    "long",
    "matmul",
    "mha_kvcache",
    "mha_varlen",
    "mul",
    "nn",
    "ops",
    "paged_attention",
    "paged_attention_prefill",
    "paged_caching",
    "set_device",
    "short",
    "start_graph_recording",
    "stop_graph_recording",
    "strided_empty",
    "strided_from_blob",
    "sync_device",
    "sync_stream",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "utils",
    "zeros",
]
__getattr__ = out_of_scope("infinicore")
