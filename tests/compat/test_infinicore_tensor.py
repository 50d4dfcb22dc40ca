"""The stand-in's Tensor, dtypes, devices and context."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from infinishim.compat import infinicore
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches

HERE = infinicore.device(DEVICE, 0)
NAMES = [
    "float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32", "bool",
    "complex32", "complex64", "complex128",
]  # fmt: skip


def borrowed(tensor):
    dtype, device = infinicore.utils.to_infinicore_dtype(tensor.dtype), infinicore.device(tensor.device.type, 0)
    if tensor.is_contiguous():
        return infinicore.from_blob(tensor.data_ptr(), list(tensor.shape), dtype=dtype, device=device)
    size, strides = list(tensor.shape), list(tensor.stride())
    return infinicore.strided_from_blob(tensor.data_ptr(), size, strides, dtype=dtype, device=device)


def read(tensor):
    """The way out that upstream's callers have: a copy into a view of torch's memory."""
    result = torch.zeros(tensor.shape, dtype=infinicore.utils.to_torch_dtype(tensor.dtype), device=tensor.device.type)
    assert borrowed(result).copy_(tensor) is None
    infinicore.sync_stream()
    return result


def test_dtypes_print_compare_hash_and_convert():
    dtypes = [getattr(infinicore, name) for name in NAMES]
    assert len({*dtypes, infinicore.float8}) == len(NAMES) + 1
    for name, dtype in zip(NAMES, dtypes, strict=True):
        assert str(dtype) == f"infinicore.{name}"
        assert infinicore.utils.to_torch_dtype(dtype) is getattr(torch, name)
        assert infinicore.utils.to_infinicore_dtype(getattr(torch, name)) == dtype != getattr(torch, name)
        assert pickle.loads(pickle.dumps(dtype)) == copy.deepcopy(dtype) == dtype
    assert str(infinicore.float8) == "infinicore.float8"


def test_device_has_an_int_index_and_is_unhashable():
    device = infinicore.device
    assert (device().type, device().index, device("cuda").index) == ("cpu", 0, 0)
    assert device("cuda:1") == device("cuda", 1) == device(device("cuda", 1)) != device("cuda", 0)
    assert str(device("cuda", 1)) == "cuda:1"
    with pytest.raises(TypeError):
        hash(device())


def test_metadata_comes_as_lists():
    tensor = infinicore.strided_empty([2, 3], [1, 4], dtype=infinicore.bfloat16, device=HERE)
    assert (tensor.shape, tensor.size(), tensor.stride()) == ([2, 3], [2, 3], [1, 4])
    assert (tensor.ndim, tensor.numel(), tensor.size(1), tensor.stride(1)) == (2, 6, 3, 4)
    assert (tensor.dtype, tensor.device, tensor.is_contiguous()) == (infinicore.bfloat16, HERE, False)
    assert read(infinicore.zeros([2], dtype=infinicore.int64, device=HERE)).tolist() == [0, 0]
    assert infinicore.empty([], dtype=infinicore.int32, device=HERE).shape == []


@pytest.mark.parametrize("wrap", [borrowed, infinicore.from_torch])
@pytest.mark.parametrize(
    "cut", [lambda t: t, lambda t: t[1:, ::2].T, lambda t: t[1, 2], lambda t: t[:1].expand(3, 6), lambda t: t[:0]],
    ids=["whole", "strided", "0-d", "broadcast", "empty"],
)  # fmt: skip
def test_wrapping_shares_memory_and_layout(wrap, cut):
    memory = torch.zeros(4, 6, device=DEVICE)
    source = cut(memory)
    tensor = wrap(source)
    memory.normal_()
    assert (tensor.data_ptr(), tensor.shape, tensor.device) == (source.data_ptr(), list(source.shape), HERE)
    assert torch.equal(read(tensor), source)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_copy_into_a_strided_blob_writes_only_its_elements(dtype):
    memory = torch.zeros(2, 4, dtype=dtype, device=DEVICE)
    borrowed(memory[:, 1::2]).copy_(infinicore.from_torch(torch.ones(2, 2, dtype=dtype)))
    assert (memory != 0).tolist() == [[False, True, False, True]] * 2


@pytest.mark.parametrize(
    ("method", "args"),
    [("permute", [[2, 0, 1]]), ("view", [[6, 1]]), ("as_strided", [[2, 2], [1, 3]]), ("narrow", [2, 1, 2]),
     ("squeeze", [1]), ("unsqueeze", [0]), ("contiguous", [])],
)  # fmt: skip
def test_views_equal_torchs_and_share_memory(method, args):
    source = torch.randn(3, 1, 3, device=DEVICE)[1:]
    view, expected = getattr(borrowed(source), method)(*args), getattr(source, method)(*args)
    assert (view.data_ptr(), view.stride()) == (expected.data_ptr(), list(expected.stride()))
    assert torch.equal(read(view), expected)


def test_attention_runs_on_raw_pointers():
    b = Batch([1, 1], [5, 20], device=DEVICE, strided=True, token_major=True)
    out = infinicore.paged_attention(*map(borrowed, (b.q, b.k_cache, b.v_cache, b.table, b.lens)), scale=b.scale)
    assert out.device == HERE
    assert_matches(read(out), b.expected())


def test_contiguous_and_to_copy_when_they_must():
    source = torch.randn(2, 3, device=DEVICE)
    packed = infinicore.from_torch(source.T).contiguous()
    assert packed.stride() == [2, 1]
    assert torch.equal(read(packed.to(infinicore.device("cpu", 0))), source.T.cpu())


def test_from_torch_and_its_views_keep_the_source_alive():
    source = torch.ones(4, requires_grad=True)
    alive, tensor = weakref.ref(source), infinicore.from_torch(source)
    assert tensor._torch_ref is source
    view = tensor.narrow(0, 1, 2)
    del source, tensor
    gc.collect()
    view.copy_(torch.zeros(2))
    assert alive().tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: infinicore.empty([2]).copy_(infinicore.empty([1])), r"src has shape \[1\]; needs \[2\]"),
        (lambda: infinicore.empty([2]).copy_([1, 2]), "src is of type list"),
        (lambda: infinicore.empty([2], dtype=torch.float16), "dtype is torch.float16; needs one of infinicore's"),
        (lambda: infinicore.from_blob(0, [2]), "data_ptr is 0"),
        (lambda: infinicore.strided_from_blob(64, [2, 2], [1]), "needs as many of each"),
        (lambda: infinicore.strided_from_blob(64, [2], [-1]), "none negative"),
        (lambda: infinicore.from_torch([1]), "needs a torch.Tensor"),
        (lambda: infinicore.device("cuda:0", 1), "needs one index"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("module", [infinicore, infinicore.ops, infinicore.nn, infinicore.nn.functional])
def test_operator_outside_our_scope_says_so(module):
    with pytest.raises(AttributeError, match=r"infinicore\S*\.kron is outside the scope of infinishim"):
        module.kron  # noqa: B018


def test_recorded_calls_wait_for_the_graph_but_sampling_does_not():
    cache, rows = torch.zeros(2, 1, 1, 2, 4, device=DEVICE), torch.ones(1, 1, 4, device=DEVICE)
    slots, seen = torch.tensor([1], device=DEVICE), torch.zeros_like(cache)
    infinicore.start_graph_recording()
    try:
        assert infinicore.is_graph_recording()
        infinicore.paged_caching(*map(borrowed, (cache[0], cache[1], rows, rows, slots)))
        borrowed(seen).copy_(borrowed(cache))
        assert infinicore.nn.functional.random_sample(torch.arange(7.0), 0.0, 1.0, 1, 1.0) == 6
    finally:
        graph = infinicore.stop_graph_recording()
    assert not infinicore.is_graph_recording() and not cache.any()
    rows.fill_(5)
    graph.run()
    assert seen[:, 0, 0, :, 0].tolist() == [[0, 5], [0, 5]]


def test_stream_is_torchs_current_one():
    infinicore.set_device(HERE)
    infinicore.sync_device()
    assert infinicore.get_stream() == (torch.cuda.current_stream().cuda_stream if DEVICE == "cuda" else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("sync", [infinicore.sync_stream, infinicore.sync_device])
def test_syncs_wait_for_the_device(sync):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert infinicore.get_stream() == stream.cuda_stream
        torch.cuda._sleep(100_000_000)
        sync()
    assert stream.query()
