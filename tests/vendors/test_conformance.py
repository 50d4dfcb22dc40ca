"""`infinishim info` and its conformance suite."""

import pytest
import torch

from infinishim.canonical.conformance import CASES, check
from infinishim.canonical.providers import Platform, registry
from infinishim.dispatch.detect import default_device

# A provider that is right and declares nothing: to the watcher, a torch operator is one opaque kernel.
HONEST = """
import torch
from infinishim.canonical.providers import *

def kernel(op, args):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        op.prepare_torch(Platform("cpu", "cpu"))(args)

def prepare(op, platform):
    kept = []
    def run(args):
        args = list(args)
        q, k, v, out, lengths = viewer(op.q, op.k, op.v, op.out, op.kv_lens)(args)
        {before}
        kernel(op, args)
        {after}
    return run

costs = [lambda op, platform: [Reason(*cost) for cost in {costs}]]
PROVIDER = Provider("mine", "", {{Attention: Implementation(prepare, costs=costs)}}, Platform("cpu", "cpu"))
"""


@pytest.fixture
def mine(install):
    """A function that installs `HONEST` with some lines added, and returns it."""

    def make(before="", after="", costs=()):
        install("mine", HONEST.format(before=before, after=after, costs=costs))
        return registry.provider("mine")

    return make


def case(name):
    return next(case for case in CASES if case.name == name)


def outcomes(result):
    return {name: cells[1] for name, cells in result.rows.items()}


def test_info_gives_versions_the_device_and_each_providers_state(info):
    result = info()
    assert result.exit_code == 0
    assert f"torch {torch.__version__}" in result.stdout and "Device: cpu, platform cpu" in result.stdout
    assert set(result.rows) == set(registry.names())
    assert result.rows["sdpa"][1].startswith("available")
    assert result.rows["ascend"][1] == "unavailable: torch_npu is not installed; the device is cpu; needs ascend"
    assert result.rows["ascend"][2] == result.rows["iluvatar"][2] == "has not run on its hardware"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--check", "nope"], "--check names 'nope'; needs names from native"),
        (["--check", "ascend"], "ascend cannot run on cpu: torch_npu is not installed"),
        (["--check", "iluvatar"], "the device is cpu; needs iluvatar"),
        (["--check", "sdpa", "--only", "nothing"], "needs part of the name of a case"),
        (["--check", "sdpa", "--only", "int64"], "took none of the cases"),
        (["--only", "decode"], "without --check"),
        (["--device", "cuda:99"], "device is 'cuda:99'"),
        (["--device", "meta"], "device is 'meta'"),
    ],
)
def test_a_check_that_cannot_be_made_exits_with_2_and_says_why(info, options, message):
    result = info(*options)
    assert result.exit_code == 2
    assert message in result.output


def test_sdpa_passes_every_case_that_is_canonical(info):
    result = info("--check", "sdpa")
    assert result.exit_code == 0, result.output
    assert [name for name, outcome in outcomes(result).items() if outcome != "pass"] == ["decode, int64 indices"]


def test_ascend_passes_on_the_simulator(info, cann):
    result = info("--check", "ascend")
    assert result.exit_code == 0, result.output
    assert list(outcomes(result).values()).count("pass") == 19
    assert outcomes(result)["decode, head-major cache"] == "pass"


@pytest.mark.parametrize("name", ["decode, an empty row", "prefill, padded q", "cache write, strided, skipped slots"])
def test_native_passes(name):
    result = check(registry.provider("native"), case(name), default_device())
    assert result.outcome == "pass", result


@pytest.mark.parametrize(
    ("before", "after", "name", "problem"),
    [
        ("op.scale = op.head_dim ** -0.5", "", "decode", "out differs from the reference"),
        ("op.window_right = -1", "", "prefill", "out differs from the reference"),
        ("op.window_left = 4", "", "prefill, window of 4", "out differs from the reference"),
        ("op.softcap = 0", "", "decode, window of 4, softcap", "out differs from the reference"),
        ("op.alibi = None", "", "prefill, ALiBi", "out differs from the reference"),
        ("op.lse = None", "", "dense prefill, log-sum-exp", "lse differs from the reference"),
        ("", "out.add_(0 * v.sum())", "decode, NaN in unused slots", "out differs from the reference: nan"),
        ("", "out[-1].zero_()", "prefill, padded q", "out differs from the reference: 0 for nan"),
        ("kept.append(lengths.clone()); args[op.kv_lens.position] = kept[0]", "", "decode", "out differs"),
        ("", "q.zero_()", "decode", "q is an input, and was changed"),
        ("", "out.as_strided((1,), (1,), out.storage_offset() - 1).zero_()", "decode", "memory beside out"),
        ("", "out.as_strided((1,), (1,), out.storage_offset() + 512).zero_()", "decode, strided q and out", "beside"),
        ("args[op.k.position] = k.clone()", "", "decode", "undeclared copy: makes a temporary from k"),
        ("args[op.q.position] = q.contiguous()", "", "decode, strided q and out", "temporary from q"),
        ("args[op.kv_lens.position] = lengths.long()", "", "decode", "temporary from kv_lens"),
        ("args[1] = torch.empty_like(out)", "out.copy_(args[1])", "decode", "copies a temporary into out"),
        ("raise KeyError('oops')", "", "decode", "raised KeyError: 'oops'"),
    ],
)
def test_a_provider_that_is_wrong_or_copies_in_secret_fails(mine, before, after, name, problem):
    result = check(mine(before, after), case(name), "cpu")
    assert result.outcome == "FAIL"
    assert problem in result.notes


@pytest.mark.parametrize(("after", "code", "outcome"), [("", 0, "pass"), ("out.zero_()", 1, "FAIL")])
def test_the_exit_code_follows_the_table(mine, info, after, code, outcome):
    mine(after=after)
    result = info("--check", "mine", "--only", "strided q")
    assert (result.exit_code, outcomes(result)) == (code, {"decode, strided q and out": outcome})


def test_each_case_is_named_on_stderr_before_it_runs(mine, info):
    mine("import sys; print('running', file=sys.stderr)")
    result = info("--check", "mine", "--only", "strided q", "--only", "ALiBi")
    assert result.stderr.splitlines() == [
        "Checking 1 of 2: decode, strided q and out", "running", "running",
        "Checking 2 of 2: prefill, ALiBi", "running", "running",
    ]  # fmt: skip
    assert "Checking" not in result.stdout


@pytest.mark.parametrize(("cost", "outcome"), [("builds a vector", "FAIL"), ("pads k", "pass")])
def test_a_copy_of_the_whole_pool_must_be_declared_by_name(mine, cost, outcome):
    provider = mine("k.clone()", costs=[("copy", cost)])
    assert check(provider, case("decode, large pool"), "cpu").outcome == outcome


@pytest.mark.parametrize(("costs", "outcome"), [([], "FAIL"), ([("host-sync", "reads the lengths")], "pass")])
def test_a_host_sync_must_be_declared_on_an_accelerator(mine, pretend, costs, outcome):
    pretend(Platform("other", "xpu"))
    assert check(mine("lengths.tolist()", costs=costs), case("decode"), "cpu").outcome == outcome


def test_a_refusal_at_run_time_is_not_a_failure(mine):
    result = check(mine("raise ProviderRefusedError('not in this build')"), case("decode"), "cpu")
    assert (result.outcome, result.notes) == ("refused", "[run-time-refusal] not in this build")
