import json

import pytest
from typer.testing import CliRunner

from infinishim.cli.main import build
from infinishim.cli.measuring.trials import Trial, winning_orders
from infinishim.cli.measuring.workloads import read_workloads
from infinishim.core import tuning
from infinishim.routing.ledger.counting import LEDGER
from support import plugins
from support.paged import Batch
from support.routes import decode_call, prefill_call, run

ROW = {"name": "tiny", "op": "decode", "heads": 4, "kv_heads": 2, "head_dim": 64, "q_lens": [1], "kv_lens": [30]}


def bench(*args):
    return CliRunner().invoke(build(("bench",)), ["bench", *map(str, args)])


@pytest.fixture
def workloads(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW) + "\n")
    return tmp_path / "rows.jsonl"


def test_built_in_workloads_load():
    assert [row.op for row in read_workloads()] == ["decode"] * 8 + ["prefill"] * 5


def test_wrong_provider_is_flagged_and_left_out_of_the_saved_order(workloads, tmp_path, fresh_router, monkeypatch):
    plugins.register(monkeypatch, "instant", lambda op, platform: lambda args: args[op.out.position].zero_())
    saved = tmp_path / "tuning.json"
    saved.write_text(tuning.dumps({"elsewhere": {"decode-small": ["fa2"]}}))
    result = bench("--workloads", workloads, "--providers", "instant,sdpa,ascend", "--save", saved)
    assert result.exit_code == 1
    rows = {line.split()[1]: line for line in result.output.splitlines() if line.strip().startswith("tiny")}
    assert "WRONG ANSWER" in rows["instant"]
    assert "1.00x" in rows["sdpa"]
    assert "refused: " in rows["ascend"]
    assert sorted(order for _, order in tuning.load(saved)) == [("fa2",), ("sdpa",)]


def test_shapes_come_from_a_ledger(ledger, tmp_path):
    run(*decode_call(Batch([1, 1], [9, 20])))
    run(*prefill_call(Batch([5, 4], [9, 20])))
    LEDGER.flush()
    result = bench("--ledger", tmp_path / "ledger", "--providers", "sdpa", "--json")
    trials = json.loads(result.stdout)["trials"]
    assert [trial["workload"] for trial in trials] == [
        "decode-2x1-h4.2x64-p16-float16",
        "prefill-2x5-h4.2x64-p16-float16",
    ]
    assert all(trial["eager_us"] > 0 and trial["error"] < 2e-3 for trial in trials)


def test_order_weighs_workloads_alike_whatever_their_length():
    times = [("short", "a", 1, 9), ("short", "b", 4, 1), ("long", "a", 1100, 9), ("long", "b", 1000, 1)]
    trials = [Trial(row, "decode-small", name, eager_us=eager, graph_us=graph) for row, name, eager, graph in times]
    assert winning_orders(trials, by_graph=False) == {"decode-small": ["a", "b"]}
    assert winning_orders(trials, by_graph=True) == {"decode-small": ["b", "a"]}


@pytest.mark.parametrize(
    ("args", "message"),
    [(["--only", "x"], "has tiny"), (["--providers", "x"], "--providers names 'x'"), (["--save", "x/y"], "--save is")],
)
def test_bad_usage_exits_with_2(args, message, workloads):
    result = bench("--workloads", workloads, *args)
    assert result.exit_code == 2
    assert message in result.output


def test_save_does_not_overwrite_another_kind_of_file(workloads):
    assert bench("--workloads", workloads, "--save", workloads).exit_code == 2
    assert json.loads(workloads.read_text()) == ROW
