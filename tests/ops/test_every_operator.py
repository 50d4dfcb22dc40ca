"""What holds for all of `infini.ops`, tried on one example of each operator."""

import types
import warnings

import pytest
import torch

from infinishim import legacy
from infinishim.compat.infini import ops
from infinishim.routing import InfiniLMDeprecationWarning, InvalidCallError, explain, policy
from support import DEVICE
from support.operators import EXAMPLES

every_operator = pytest.mark.parametrize("name", EXAMPLES)
DEPRECATED = [name for name in EXAMPLES if name.endswith("_infinilm")]
STAY_ON_LEGACY = {
    "kv_caching_infinilm": "no-replacement",
    "random_sample_infinilm": "no-replacement",
    "rotary_embedding_infinilm": "rotary-tables",
}


def class_of(name):
    return getattr(ops, "".join(part.capitalize() for part in name.split("_")))


class Duck:
    """Has only what InfiniOps asks of a tensor."""

    def __init__(self, tensor):
        self.shape, self.data_ptr, self.stride = list(tensor.shape), tensor.data_ptr, lambda: list(tensor.stride())
        self.dtype = str(tensor.dtype).replace("torch", "duck")
        self.device = types.SimpleNamespace(type=tensor.device.type, index=None)


def snapshot(example):
    return {name: arg.clone() for name, arg in example.keywords.items() if torch.is_tensor(arg)}


def assert_unchanged(example, before):
    for name, tensor in before.items():
        torch.testing.assert_close(example.keywords[name], tensor, rtol=0, atol=0, equal_nan=True)


def test_module_lists_a_function_and_a_class_per_operator():
    assert len(DEPRECATED) == 19
    assert set(dir(ops)) == {*EXAMPLES, *(class_of(name).__name__ for name in EXAMPLES)}
    assert sorted(legacy.__all__) == sorted(DEPRECATED)


def test_operator_outside_the_scope_says_so():
    assert not hasattr(ops, "Gemm")
    with pytest.raises(AttributeError, match="gemm is outside infinishim's scope"):
        _ = ops.gemm


@every_operator
def test_positional_call_returns_none_and_writes_only_its_outputs(name):
    for index in (None, *class_of(name).active_implementation_indices(DEVICE)):
        example = EXAMPLES[name](3)
        inputs = {key: tensor for key, tensor in snapshot(example).items() if key not in example.expected}
        assert getattr(ops, name)(*example.args, stream=0, implementation_index=index) is None
        example.assert_written()
        assert_unchanged(example, inputs)


@every_operator
def test_keywords_are_upstreams_and_optional_ones_may_be_left_out(name):
    example = EXAMPLES[name](3)
    getattr(ops, name)(**{key: value for key, value in example.keywords.items() if value is not None})
    example.assert_written()


@every_operator
def test_class_computes_nothing_until_called_on_other_tensors(name):
    first, second = EXAMPLES[name](3), EXAMPLES[name](3)
    before = snapshot(first)
    operator = class_of(name)(*first.args)
    assert class_of(name).clear_cache() is None
    assert operator(*second.args) is None
    assert_unchanged(first, before)
    second.assert_written()


@every_operator
def test_invalid_call_raises_and_writes_nothing(name):
    example = EXAMPLES[name](3)
    before, spoiled = snapshot(example), list(example.expected)[-1]
    args = {**example.keywords, spoiled: example.keywords[spoiled].to(torch.complex64)}.values()
    for call in (getattr(ops, name), class_of(name)):
        with pytest.raises(InvalidCallError, match=f"^{name}: {spoiled} is complex64; needs"):
            call(*args)
    with pytest.raises(InvalidCallError, match="implementation_index is 5"):
        getattr(ops, name)(*example.args, implementation_index=5)
    with pytest.raises(InvalidCallError, match="stream is -1"):
        getattr(ops, name)(*example.args, stream=-1)
    assert_unchanged(example, before)


@every_operator
def test_duck_typed_tensors_are_written_in_place(name):
    example = EXAMPLES[name](3)
    getattr(ops, name)(*(Duck(arg) if torch.is_tensor(arg) else arg for arg in example.args))
    example.assert_written()


@every_operator
def test_inference_mode_and_autocast_change_nothing(name):
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        example = EXAMPLES[name](3)
        getattr(ops, name)(*example.args)
    example.assert_written()


@every_operator
@pytest.mark.parametrize("providers", [None, ["native"]], ids=["default", "native"])
def test_verification_raises_no_false_alarm(name, providers):
    example = EXAMPLES[name](2)
    with warnings.catch_warnings(), policy(verify=1, on_mismatch="raise", check=True, providers=providers):
        warnings.simplefilter("error", RuntimeWarning)
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        getattr(ops, name)(*example.args)
    example.assert_written()


@every_operator
def test_compiles_to_one_graph_for_any_batch_size(name):
    function = getattr(ops, name)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: function(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
        example = EXAMPLES[name](rows)
        with torch.compiler.set_stance(stance):
            compiled(*example.args)
        example.assert_written()


@pytest.mark.parametrize("name", DEPRECATED)
def test_legacy_operator_routes_when_views_suffice_and_warns_at_the_caller(name):
    example = EXAMPLES[name](3)
    decision = explain(getattr(ops, name), *example.args)
    assert decision.route == ("legacy" if name in STAY_ON_LEGACY else "canonical")
    assert next((reason.code for reason in decision.reasons), None) == STAY_ON_LEGACY.get(name)
    with pytest.warns(DeprecationWarning) as caught:
        getattr(ops, name)(*example.args)
    assert [w.filename for w in caught if w.category is InfiniLMDeprecationWarning] == [__file__]


@pytest.mark.parametrize("name", DEPRECATED)
def test_legacy_route_gives_the_same_answer(name):
    routed, direct = EXAMPLES[name](3), EXAMPLES[name](3)
    with policy(providers=[]):
        assert explain(getattr(ops, name), *routed.args).route == "legacy"
        getattr(ops, name)(*routed.args)
    assert getattr(legacy, name)(**direct.keywords) is None
    routed.assert_written()
    direct.assert_written()


@pytest.mark.parametrize("device", ["cpu", "cuda", "npu", "nvidia", "iluvatar", "moore", "cambricon"])
def test_every_operator_is_active_on_each_device_name(device):
    assert all(class_of(name).active_implementation_indices(device) == [0] for name in DEPRECATED)
    assert ops.RotaryEmbedding.active_implementation_indices(device) == [0, 1]
    assert ops.FlashAttnVarlenFunc.active_implementation_indices(device) == [0 if device == "iluvatar" else 16]


@pytest.mark.parametrize("device", ["tpu", "", "cuda:0", None, []])
def test_unknown_device_has_no_implementation(device):
    assert ops.Relu.active_implementation_indices(device) == []


def test_instance_call_is_blamed_on_its_caller():
    example = EXAMPLES["relu_infinilm"](3)
    operator = ops.ReluInfinilm(*example.args)
    with pytest.warns(InfiniLMDeprecationWarning) as caught:
        operator(*example.args)
    assert caught[0].filename == __file__
