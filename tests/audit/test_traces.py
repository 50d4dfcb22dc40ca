import json

import pytest

from support.project import command, decodes


def line(name, device="nvidia", implementation=0):
    call = {"operator_name": name, "device_type": device, "implementation": implementation}
    return f"[INFINI_OPS_TRACE_CALLS] {json.dumps(call)}\n"


LOG = "loading\n" + line("PagedAttentionInfinilm") * 2 + "[rank1] " + line("PagedAttentionInfinilm") + line("RmsNorm")
COUNTS = [("paged_attention_infinilm", 3), ("rms_norm", 1)]


def counts(report):
    return [(each["operator"], each["calls"]) for each in report["traces"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_log_gives_counts_by_operator_however_it_was_saved(project, tmp_path, encoding, ending):
    project.write("a.py", "")
    (tmp_path / "stderr.log").write_bytes(LOG.replace("\n", ending).encode(encoding))
    report = project.report("--ledger", tmp_path / "stderr.log")
    assert (counts(report), report["notices"], report["done"]) == (COUNTS, [], False)


@pytest.mark.parametrize("name", ["terminal", "markdown", "sarif", "html"])
def test_every_format_shows_the_counts(project, tmp_path, name):
    (tmp_path / "stderr.log").write_text(LOG)
    text = project.audit("--ledger", tmp_path / "stderr.log", "--format", name).stdout
    assert "paged_attention_infinilm (deprecated): 3 calls on nvidia" in text


def test_a_log_in_a_ledgers_folder_is_read_once_and_a_torn_line_is_named(project):
    project.write("a.py", decodes(("", 2)))
    project.run("a.py")
    (project.ledger / "rank0.log.1").write_text(LOG + line("Gemm")[:40])
    report = project.report("--ledger", project.ledger / "rank0.log.1")
    assert counts(report) == COUNTS and report["summary"]["calls"] == 2
    assert [notice.rpartition("/")[2] for notice in report["notices"]] == [
        "rank0.log.1: 1 trace line torn or malformed; skipped"
    ]


def test_a_report_never_replaces_a_log(project, tmp_path):
    (log := tmp_path / "stderr.log").write_text(LOG)
    assert command("audit", project.root, "--ledger", log, "-o", log).exit_code == 2 and log.read_text() == LOG
