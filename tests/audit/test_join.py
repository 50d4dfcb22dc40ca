import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from infinishim.routing import policy
from infinishim.routing.ledger.records import LedgerError, read_ledgers
from support.project import HEADER, Project, command, decodes

TESTS = Path(__file__).parents[1]
INT64 = "index_dtype=torch.int64"


def codes(site):
    return {reason["code"] for reason in site["reasons"]}


def edit_ledger(project, change):
    for path in project.ledger.iterdir():
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps({**line, **change} if "call" in line else line) + "\n" for line in lines))


def test_each_site_is_ready_blocked_unseen_or_without_replacement(project):
    project.write("a.py", decodes(("", 3), (INT64, 2), ("", 0)) + "lambda: ops.kv_caching_infinilm(x)\n")
    project.run("a.py")
    assert project.sites("line", "status", "calls") == [
        (5, "ready", 3), (7, "blocked", 2), (9, "unseen", 0), (10, "no-replacement", 0),
    ]  # fmt: skip
    assert [codes(site) for site in project.report()["sites"]] == [set(), {"index-dtype"}, set(), {"no-replacement"}]


def test_records_find_split_calls_instances_and_sites_that_no_scan_can_see(project):
    source = """\
        x = torch.ones(2)
        (ops
            .relu_infinilm(
                x, x))
        op = ops.SigmoidInfinilm(x, x)
        op(x, x)
        getattr(ops, "zeros" + "_infinilm")(x, x)
    """
    project.write("a.py", HEADER + project.write("a.py", source).read_text())
    project.run("a.py")
    assert project.sites("line", "use", "calls") == [(5, "call", 1), (8, "class", 1), (10, "run-time", 1)]


def test_other_hosts_checkouts_merge_and_namesakes_stay_apart(project, tmp_path):
    for host in ("one/work", "two/home/me"):
        elsewhere = Project(tmp_path / host, project.ledger)
        for each in (elsewhere, project):
            each.write("a/model.py", decodes(("", 2)))
            each.write("b/model.py", decodes(("", 2)))
        elsewhere.run("a/model.py")
        shutil.rmtree(elsewhere.root)
    library = Project(tmp_path / "site-packages", project.ledger)
    library.write("model.py", decodes((INT64, 1)))
    library.run("model.py")
    assert project.sites("path", "calls") == [("a/model.py", 4), ("b/model.py", 0), (f"{library.root}/model.py", 1)]


def test_two_torchrun_ranks_on_gloo_add_up(project):
    rank = "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()\n"
    options = "index_dtype=[torch.int32, torch.int64][dist.get_rank()]"
    project.write("a.py", rank + decodes((options, 3)) + "dist.destroy_process_group()\n")
    environment = {**os.environ, "INFINISHIM_LEDGER": str(project.ledger), "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run([*torchrun, "a.py"], cwd=project.root, env=environment, capture_output=True, timeout=240)
    assert result.returncode == 0, result.stderr.decode()
    assert len(list(project.ledger.iterdir())) == 2
    assert project.sites("calls", "status", "routes") == [(6, "blocked", ["canonical (sdpa)", "legacy"])]


def test_a_torn_last_line_is_skipped_with_a_notice(project):
    project.write("a.py", decodes(("", 2)))
    project.run("a.py")
    with next(project.ledger.iterdir()).open("a") as file:
        file.write('{"record":0,"cal')
    assert project.sites("calls") == [(2,)]
    assert "torn last line" in project.report()["notices"][0]


def test_records_of_lines_that_have_moved_are_not_pinned_on_another_site(project):
    project.write("a.py", decodes(("", 1), (INT64, 1)))
    project.run("a.py")
    project.write("a.py", decodes((INT64, 1)))
    assert project.sites("line", "status") == [(5, "unseen")]
    assert "a.py has changed" in project.report()["notices"][0]


def test_a_target_judges_the_recorded_calls_and_ranks_its_remedies(project):
    batches = ("", 30), ("", 30), ("", 34), (INT64, 4), ("page_size=256", 1), ("head_dim=576, page_size=256", 1)
    project.write("a.py", decodes(*batches))
    project.run("a.py")
    report = project.report("--target", "fa2")
    assert [site["status"] for site in report["sites"]] == ["blocked"] * 4 + ["ready", "blocked"]
    assert [(each["changes"], each["sites"], each["share"]) for each in report["remedies"]] == [
        (["allocate the cache with block_size=256"], 3, 0.94),
        (["build the index tensors as int32"], 1, 0.04),
    ]
    best = "best first\n 1. allocate the cache with block_size=256: frees 3 sites and 94% of calls\n"
    assert best in project.audit("--target", "fa2").stdout


def test_finite_cache_lifts_the_objection_to_leaking_nan(project):
    project.write("a.py", decodes(("page_size=256", 1)))
    project.run("a.py")
    assert codes(project.report("--target", "fa3")["sites"][0]) == {"nan-leak"}
    assert project.sites("status", options=("--target", "fa3", "--finite-cache")) == [("ready",)]


def test_a_record_that_stands_for_unlisted_layouts_proves_nothing(project):
    project.write("a.py", decodes(("page_size=256", 1)))
    project.run("a.py")
    edit_ledger(project, {"mixed": True})
    assert codes(project.report("--target", "infiniops")["sites"][0]) == {"too-many-layouts"}
    assert project.migrate("--check").exit_code == 0


def test_unlisted_layouts_hold_back_a_rewrite_that_mends_the_listed_objections(project):
    call = "ops.rotary_embedding_infinilm(x, torch.arange(3), t, t, True, x)"
    project.write("a.py", f"{HEADER}x, t = torch.ones(3, 2, 8), torch.ones(4, 4)\n{call}\n")
    project.run("a.py")
    assert project.migrate("--check").exit_code == 1
    edit_ledger(project, {"mixed": True})
    result = project.migrate("--check")
    assert result.exit_code == 0 and "[too-many-layouts]" in result.stderr


def test_a_run_forced_onto_legacy_blocks_no_site_that_also_ran_canonical(project):
    project.write("a.py", decodes(("", 1)))
    project.run("a.py")
    with policy(providers=[]):
        project.run("a.py")
    assert project.sites("status", "calls") == [("ready", 2)]


def test_shadow_verification_shows_at_its_site(project):
    project.write("a.py", decodes(("dtype=torch.float32", 3)))  # float16 often rounds both paths alike
    with policy(verify=1):
        project.run("a.py")
    [(verified, mismatches, error)] = project.sites("verified", "mismatches", "worst_error")
    assert (verified, mismatches) == (3, 0) and 0 < error < 1e-2
    for name in ("terminal", "markdown", "sarif", "html"):
        assert f"verified 3 calls: worst error {error:.2g}, 0 mismatches" in project.audit("--format", name).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--target", "fa9"], "needs one of infiniops"), (["--ledger", "/no/where"], "does not exist")],
)
def test_an_unknown_target_or_ledger_is_bad_input(project, options, message):
    result = project.audit(*options)
    assert result.exit_code == 2 and message in result.stderr


def test_the_version_1_sample_ledger_opens_and_replays(project):
    sample = TESTS / "samples" / "ledger-v1.jsonl"
    project.write("model.py", decodes(("", 3), (INT64, 2)))
    assert read_ledgers(sample).notices == []
    assert project.sites("line", "status", "calls", options=("--ledger", sample)) == [
        (5, "ready", 3),
        (7, "blocked", 2),
    ]
    sites = project.report("--ledger", sample, "--target", "fa2")["sites"]
    assert [codes(site) for site in sites] == [{"block-size"}, {"block-size", "index-dtype"}]


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    10**400,
    1.5,
    float("nan"),
    float("inf"),
    "",
    "\0",
    "\ud800",
    [],
    [[]],
    {},
    {"live": 1},
]


def mangled(value, rng):
    """With one part of it replaced or left out."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mangled(value[key], rng)
    return value


def test_mangled_ledgers_give_a_report_in_every_format(project, tmp_path):
    rng = random.Random(0)
    project.write("model.py", decodes(("", 3), (INT64, 2)))
    header, *lines = map(json.loads, (TESTS / "samples" / "ledger-v1.jsonl").read_text().splitlines())
    records = [line for line in lines if "call" in line]
    records += [{**record, "call": mangled(record["call"], rng)} for record in records * 400]
    body = [mangled(line, rng) if rng.random() < 0.5 else line for line in (records + lines * 100)]
    path = tmp_path / "mangled.jsonl"
    path.write_text("\n".join(map(json.dumps, [header, *body])))
    for name in ("terminal", "markdown", "sarif", "html", "json"):
        result = project.audit("--ledger", path, "--target", "fa2", "--format", name)
        assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout, parse_constant=pytest.fail)["summary"]["calls"] > 0
    assert command("migrate", project.root, "--ledger", path).exit_code == 0


def test_a_ledger_with_damaged_bytes_loses_only_the_lines_that_it_says(tmp_path):
    rng = random.Random(0)
    sample, path = (TESTS / "samples" / "ledger-v1.jsonl").read_bytes(), tmp_path / "a.jsonl"
    for _ in range(500):
        at = rng.randrange(len(sample))
        path.write_bytes(sample[:at] + rng.randbytes(rng.randint(1, 4)) + sample[at + rng.randint(0, 3) :])
        try:
            records, notices = read_ledgers(path)
        except LedgerError as error:
            assert "version" in str(error)
        else:
            assert len(records) == 2 or notices
