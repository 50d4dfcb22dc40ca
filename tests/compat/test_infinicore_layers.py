"""The stand-in's arithmetic, layers and modules."""

import math

import numpy as np
import pytest
import torch

from infinishim.compat import infinicore as core
from infinishim.compat.infinicore import nn
from infinishim.compat.infinicore.nn import functional
from support import DEVICE
from support.operators import assert_near, causal_softmax, ints, randn, sigmoid, spread
from support.reference import rotate

HERE = core.device(DEVICE, 0)
wrap = core.from_torch


def values(tensor):
    """Read as a caller would, by address."""
    out = torch.empty(tensor.shape, dtype=core.utils.to_torch_dtype(tensor.dtype))
    core.from_blob(out.data_ptr(), tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return out


def normalised(x, weight, eps):
    return x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * weight


OPERATIONS = {
    "add": (core.add, lambda a, b: a + b, (2, 3), (2, 3)),
    "mul": (core.mul, lambda a, b: a * b, (2, 3), (2, 3)),
    "scale": (lambda a, **out: core.mul(a, 3, **out), lambda a: 3 * a, (2, 3)),
    "matmul": (lambda a, b, **out: core.matmul(a, b, alpha=0.5, **out), lambda a, b: a @ b / 2, (2, 3, 4), (2, 4, 5)),
    "matmul-shared": (core.matmul, lambda a, b: a @ b, (2, 3, 4), (4, 5)),
    "matmul-flat": (core.matmul, lambda a, b: a @ b, (3, 4), (4, 5)),
    "linear": (functional.linear, lambda x, w: x @ w.T, (2, 3, 4), (5, 4)),
    "linear-bias": (
        lambda *args, **out: functional.linear(*args, alpha=2.0, **out), lambda x, w, b: 2 * x @ w.T + b,
        (3, 4), (5, 4), (5,),
    ),
    "rms_norm": (
        lambda x, w, **out: functional.rms_norm(x, [4], w, 0.5, **out), lambda x, w: normalised(x, w, 0.5),
        (2, 3, 4), (4,),
    ),
    "silu": (functional.silu, lambda x: x * sigmoid(x), (2, 3)),
    "causal_softmax": (functional.causal_softmax, causal_softmax, (2, 3, 5)),
}  # fmt: skip


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_on_strided_tensors_returns_a_new_one_or_fills_out(name, dtype, tolerance):
    function, reference, *shapes = OPERATIONS[name]
    operands = [spread(randn(*shape, dtype=dtype)) for shape in shapes]
    expected = reference(*(operand.double() for operand in operands))
    result = function(*map(wrap, operands))
    assert type(result) is core.Tensor and result.is_contiguous()
    assert_near(values(result), expected, tolerance)
    out = spread(randn(*expected.shape, dtype=dtype).fill_(math.nan))
    assert function(*operands, out=out) is out
    assert_near(out, expected, tolerance)


@pytest.mark.parametrize("name", OPERATIONS)
def test_recorded_operation_runs_on_what_its_tensors_hold_later(name):
    function, reference, *shapes = OPERATIONS[name]
    operands = [randn(*shape) for shape in shapes]
    core.start_graph_recording()
    try:
        result = function(*map(wrap, operands))
    finally:
        graph = core.stop_graph_recording()
    operands[0].add_(randn(*shapes[0]))
    graph.run()
    assert_near(values(result), reference(*(operand.double() for operand in operands)), 1e-5)


def test_operators_on_tensors_and_only_plus_equals_writes():
    a, b = randn(2, 2), randn(2, 2)
    first, x, y = a.clone(), wrap(a), wrap(b)
    assert_near(values(2 * (x + y) * y @ x * 0.5), (a + b) * b @ a, 1e-5)
    assert torch.equal(a, first)
    x += y
    assert x.data_ptr() == a.data_ptr()
    assert torch.equal(a, first + b)


def test_alpha_scales_before_half_precision_can_overflow():
    big = wrap(torch.full((1, 1, 4), 200.0, dtype=torch.float16, device=DEVICE))
    assert values(core.matmul(big, big.permute([0, 2, 1]), alpha=0.125)).item() == 20000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + wrap(randn(2, 4)), r"other has shape \[2, 4\]; needs input's \[2, 3\]"),
        (lambda x: x * wrap(randn(2, 3, dtype=torch.float16)), "other is torch.float16"),
        (lambda x: x + 1, "other is of type int"),
        (lambda x: x @ x, r"other has shape \[2, 3\]; needs \[3, columns\]"),
        (lambda x: core.add(x, x, out=wrap(randn(6))), r"out has shape \[6\]; needs \[2, 3\]"),
        (lambda x: functional.linear(x, wrap(randn(5, 4))), "needs a last axis of 4"),
        (lambda x: functional.embedding(x, x), "needs int32 or int64"),
        (lambda x: functional.rms_norm(x, [2], wrap(randn(3))), "normalized_shape is"),
        (lambda x: nn.Embedding(4, 4, padding_idx=0), "padding_idx is 0"),
        (lambda x: nn.RoPE(8, 1e4, 7), "rotary_dim is 7"),
        (lambda x: nn.ModuleList([x]), "module is of type Tensor"),
        (lambda x: core.from_list(3, dtype=core.int32), "data is of type int"),
        (lambda x: core.from_list([0, -1], dtype=core.uint8), "data holds -1; needs 0 to 255"),
        (lambda x: core.from_numpy([1]), "np_array is of type list"),
        (lambda x: core.utils.infinicore_to_numpy_dtype(core.float8), "one that numpy has"),
    ],
)
def test_bad_operand_is_named(call, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        call(wrap(randn(2, 3)))


def test_lists_and_arrays_are_copied_in():
    assert values(core.from_list([[2**40, 1]], dtype=core.int64)).tolist() == [[2**40, 1]]
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    same, cast = core.from_numpy(array), core.from_numpy(array, dtype=core.float16, device=HERE)
    array[:] = 0
    assert (same.dtype, same.stride(), cast.dtype) == (core.int32, [2, 1], core.float16)
    assert values(same).tolist() == values(cast).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert core.utils.infinicore_to_numpy_dtype(core.int64) is np.int64


@pytest.mark.parametrize("algo", functional.RopeAlgo)
def test_rope_layer_rotates_one_tensor_in_place_and_a_pair_into_new_ones(algo):
    layer, x, positions = nn.RoPE(16, 100.0, 8, device=HERE), randn(1, 3, 2, 8), ints([[9, 0, 15]])
    angles = torch.tensor([[at / 100 ** (pair / 4) for pair in range(4)] for at in (9, 0, 15)], device=DEVICE)
    expected = rotate(x[0], angles.cos(), angles.sin(), algo == functional.RopeAlgo.GPT_J)[None]
    for rotated in layer(wrap(x), wrap(x), wrap(positions), algo=algo):
        assert_near(values(rotated), expected, 1e-5)
    layer(wrap(x), wrap(positions), algo=algo)
    assert_near(x, expected, 1e-5)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4, device=HERE)
        self.layers = nn.ModuleList([nn.Linear(4, 4, bias=True, device=HERE), nn.Linear(4, 3, device=HERE)])
        self.norm = nn.RMSNorm(3, device=HERE)
        self.register_buffer("steps", core.zeros([1], device=HERE))
        self.register_buffer("scratch", core.zeros([1], device=HERE), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers[:2]:
            x = layer(x)
        return self.norm(x)


SHAPES = {
    "steps": (1,), "embed.weight": (7, 4), "layers.0.weight": (4, 4), "layers.0.bias": (4,), "layers.1.weight": (3, 4),
    "norm.weight": (3,),
}  # fmt: skip


def checkpoint(dtype=torch.float32):
    return {key: wrap(randn(*shape, dtype=dtype)) for key, shape in SHAPES.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_loaded_model_computes_with_the_checkpoints_weights(dtype):
    model, state = Model(), checkpoint(dtype)
    assert model.load_state_dict(state) == ([], [])
    _, table, first, bias, second, gain = (values(tensor).double() for tensor in state.values())
    expected = normalised((table[[[6, 0]],] @ first.T + bias) @ second.T, gain, 1e-6)
    assert_near(values(model(core.from_list([[6, 0]], dtype=core.int64))), expected, 1e-4)
    assert list(model.state_dict()) == list(SHAPES)
    assert [name for name, _ in model.named_parameters()] == list(SHAPES)[1:]
    assert [name for name, _ in model.named_buffers()] == ["steps", "scratch"]
    assert [name for name, _ in model.named_modules()] == ["", "embed", "layers", "layers.0", "layers.1", "norm"]


def test_checkpoint_that_does_not_fit_loads_nothing():
    model, state = Model(), checkpoint()
    state["extra"] = state.pop("embed.weight")
    with pytest.raises(RuntimeError, match=r"embed.weight is missing\s+extra is unexpected"):
        model.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"norm.weight has shape \[4\]; needs \[3\]"):
        model.load_state_dict({**state, "norm.weight": wrap(randn(4))}, strict=False)
    assert values(model.steps).item() == 0
    assert model.load_state_dict(state, strict=False) == (["embed.weight"], ["extra"])
    assert torch.equal(values(model.steps), values(state["steps"]))
