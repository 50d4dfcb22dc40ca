"""The provider `infiniops`, and policies beside an installed InfiniOps, against a simulator of it."""

import importlib
import sys

import pytest
import torch
from typer.testing import CliRunner

from infinishim import canonical
from infinishim.canonical.providers import infiniops, registry
from infinishim.canonical.providers.infiniops.launch import prepare
from infinishim.canonical.providers.infiniops.library import kernel, would_clash
from infinishim.cli.main import build
from infinishim.compat import install, uninstall
from infinishim.compat.infini import ops as stand_in
from infinishim.routing import InvalidCallError, NoProviderError, VerificationError, explain, policy
from infinishim.routing.catalogue import ENTRIES, OPS
from infinishim.routing.operators import route_named
from support import DEVICE
from support.operators import EXAMPLES
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call
from support.upstream import INFINICORE, INFINIOPS, Aborted, importable

pytestmark = pytest.mark.usefixtures("fresh_router")

CURRENT = [entry.name for entry in ENTRIES if entry.module == OPS and entry.kind == "current"]


@pytest.fixture(autouse=True)
def _both_packages():
    with importable(INFINIOPS, INFINICORE):
        yield
        uninstall()


@pytest.fixture
def bare():
    return importlib.import_module("infini.ops")


@pytest.fixture
def ops(bare):
    install()
    return bare


def called(ops):
    return [name for name, _ in ops.calls]


def draw(sample, k=(8,), p=(1.0,), seed=7):
    logits = torch.randn(16, 40, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    out = torch.empty(16, dtype=torch.int32, device=DEVICE)
    sample(logits, k and torch.tensor(k), p and torch.tensor(p), seed, 3, out)
    return out.tolist()


def migrated_decode(ops, batch):
    ops.flash_attn_with_kvcache(
        batch.q[:, None], batch.k_paged, batch.v_paged, None, None, None, None, batch.lens, None, None, batch.table,
        None, None, True, (-1, -1), 0.0, True, 0, False, batch.out[:, None], None,
    )  # fmt: skip


@pytest.mark.parametrize("name", CURRENT)
def test_canonical_name_that_the_build_lacks_is_supplied_until_uninstall(bare, name):
    own = getattr(bare, name, None)
    install()
    assert getattr(bare, name) is (own or getattr(stand_in, name))
    uninstall()
    assert getattr(bare, name, None) is own


def test_canonical_operator_built_only_for_another_device_runs_ours(bare):
    bare.devices[:] = ["npu"]
    example = EXAMPLES["relu"](2)
    with pytest.raises(ValueError, match="no implementation"):
        bare.relu(*example.args)
    install()
    bare.relu(*example.args)
    example.assert_written()


@pytest.mark.parametrize("installed", [True, False])
def test_upstreams_canonical_kernel_runs_instead_of_plain_torch(installed):
    if installed:
        install()
    example = EXAMPLES["relu_infinilm"](2)
    stand_in.relu_infinilm(*example.args)
    example.assert_written()
    assert called(sys.modules["infini.ops"]) == ["relu"]
    assert explain(stand_in.relu_infinilm, *example.args).provider == "infiniops"


def test_upstreams_legacy_kernel_runs_where_it_has_no_canonical_one(ops):
    example = EXAMPLES["causal_softmax_infinilm"](2)
    ops.causal_softmax_infinilm(*example.args)
    example.assert_written()
    assert called(ops) == ["causal_softmax_infinilm"]
    assert explain(ops.causal_softmax_infinilm, *example.args).refusals["sdpa"][0].code == "last-resort"


def test_plain_torch_takes_that_call_if_legacy_fallback_is_off(ops):
    example = EXAMPLES["causal_softmax_infinilm"](2)
    with policy(fallback=False):
        ops.causal_softmax_infinilm(*example.args)
    example.assert_written()
    assert ops.calls == []


def test_torchs_operator_behind_upstreams_bindings_is_not_worth_the_detour(ops):
    example = EXAMPLES["gelu_infinilm"](2)
    ops.gelu_infinilm(*example.args)
    example.assert_written()
    assert ops.calls == []


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        (["cpu"], "for flash_attn_with_kvcache, relu, reshape_and_cache_flash, top_k_top_p_sampling_from_logits "),
        (["npu"], "| unavailable: its build has no kernel for cpu"),
    ],
)
def test_info_goes_by_what_the_build_has_for_the_device(bare, devices, words):
    bare.devices[:] = devices
    registry.status.cache_clear()
    rows = CliRunner().invoke(build(), ["info", "--device", "cpu"]).output.splitlines()
    assert words in next(row for row in rows if row.startswith("| infiniops"))


def test_call_that_is_not_of_infini_ops_does_not_import_it():
    batch = Batch([1], [5], device=DEVICE)
    canonical.flash_attn_with_kvcache(
        batch.q[:, None], batch.k_paged, batch.v_paged, cache_seqlens=batch.lens, block_table=batch.table
    )
    assert "infini.ops" not in sys.modules


def test_stand_in_leaves_room_for_a_native_infinicore(tmp_path, request):
    (tmp_path / "infinicore/lib").mkdir(parents=True)
    (tmp_path / "infinicore/__init__.py").touch()
    sys.path.insert(0, str(tmp_path))
    would_clash.cache_clear()
    request.addfinalizer(would_clash.cache_clear)
    example = EXAMPLES["relu_infinilm"](2)
    stand_in.relu_infinilm(*example.args)
    example.assert_written()
    assert "infini.ops" not in sys.modules


@pytest.mark.parametrize("seed", [7, 2**63 + 5])
@pytest.mark.parametrize("filters", [{}, {"k": (4,) * 16}, {"p": None}, {"k": None}], ids=str)
@pytest.mark.parametrize("has_canonical", [True, False])
def test_seeded_program_draws_the_same_tokens_under_install(bare, has_canonical, filters, seed):
    if not has_canonical:
        del bare.top_k_top_p_sampling_from_logits, bare.TopKTopPSamplingFromLogits
    expected = draw(bare.top_k_top_p_sample_infinilm, seed=seed, **filters)
    install()
    assert draw(bare.top_k_top_p_sample_infinilm, seed=seed, **filters) == expected
    with policy(providers=["sdpa"]):
        assert (draw(bare.top_k_top_p_sample_infinilm, seed=seed) != expected) and len(bare.calls) == 2


def test_seed_that_no_overload_takes_is_an_invalid_call(ops):
    with pytest.raises(InvalidCallError, match="seed is"):
        draw(ops.top_k_top_p_sample_infinilm, seed=2**64)
    assert ops.calls == []


def test_cache_write_reaches_upstream_as_views(ops):
    example = EXAMPLES["paged_caching_infinilm"](3)
    with policy(providers=["infiniops"], fallback=False):
        ops.paged_caching_infinilm(*example.args)
    example.assert_written()
    assert called(ops) == ["reshape_and_cache_flash"]


@pytest.mark.parametrize("lengths", [[300], [300, 5]])
def test_decode_reaches_the_overload_for_a_tensor_of_lengths(bare, lengths):
    batch = Batch([1] * len(lengths), lengths, page_size=256, device=DEVICE, alibi=True)
    args = decode_call(batch)[1:]
    _, operation = route_named("infini.ops.paged_attention_infinilm").operator.describe(args)
    call = infiniops.attention.spell(operation)  # as the provider does on an NVIDIA GPU
    prepare(call, kernel(call.name, DEVICE))(args)
    assert_matches(batch.out, batch.expected())
    assert bare.lengths_kept == set()
    migrated_decode(bare, batch)
    assert bare.lengths_kept == ({300} if len(lengths) == 1 else set())


def test_release_with_another_signature_is_passed_over(ops):
    ops.relu = lambda input: None
    example = EXAMPLES["relu_infinilm"](2)
    with pytest.warns(RuntimeWarning, match="the installed relu has another signature"):
        ops.relu_infinilm(*example.args)
    example.assert_written()


def test_verification_compares_upstreams_kernel_with_torch(ops):
    ops.error = 1.0
    with policy(verify=1.0, on_mismatch="raise"), pytest.raises(VerificationError):
        ops.relu_infinilm(*EXAMPLES["relu_infinilm"](2).args)


def test_target_stops_a_migrated_call_before_upstream_aborts(ops):
    batch = Batch([1, 1], [5, 20], page_size=16, device=DEVICE)
    with pytest.raises(Aborted):
        migrated_decode(ops, batch)
    with policy(target="infiniops"), pytest.raises(NoProviderError, match="block-size"):
        migrated_decode(ops, batch)
    with pytest.raises(Aborted):
        migrated_decode(ops, batch)


@pytest.mark.parametrize("providers", [None, [], ["infiniops", "sdpa"]])
@pytest.mark.parametrize(
    "name",
    ["paged_attention_infinilm", "causal_softmax_infinilm", "top_k_top_p_sample_infinilm", "relu_infinilm", "relu"],
)
def test_batch_invariant_call_never_reaches_upstream(ops, name, providers):
    example = EXAMPLES[name](2)
    with policy(batch_invariant=True, providers=providers, verify=1.0):
        getattr(ops, name)(*example.args)
    example.assert_written()
    assert ops.calls == []


def test_batch_invariant_call_that_only_infinicore_could_take_raises():
    install()
    core = importlib.import_module("infinicore")
    core.state.recording = True
    with policy(batch_invariant=True), pytest.raises(NoProviderError, match="batch_invariant=False"):
        core.paged_attention(*decode_call(Batch([1], [5], device=DEVICE))[1:-1])
    assert core.calls == []
