"""`infinishim run --native`, on a mock of upstream's libraries."""

import json
import os
import shutil
import signal
import subprocess
from collections import Counter

import pytest

from infinishim.core.call import LiveValue
from infinishim.recorder.reading import read_with_native
from infinishim.recorder.symbols import SYMBOLS
from infinishim.routing.catalogue import ENTRIES
from infinishim.routing.explaining import operation_of, replay
from infinishim.routing.ledger.layouts import LAYOUTS, layout_of
from infinishim.routing.ledger.records import EDITED, digest_of_file, read_ledgers
from support.native import INLINE, MOCK, VECTORS, build_mock, compile_in, line_of
from support.project import command


@pytest.fixture
def records(tmp_path):
    return lambda: read_ledgers(tmp_path / ".infinishim").records


def by_line(records):
    return dict(sum((Counter({record.line: record.figures.calls}) for record in records), Counter()))


def arguments(record):
    return dict(zip(record.call.names, record.call.values, strict=True))


def audited(mock, tmp_path, *options):
    done = command("audit", mock, "--ledger", tmp_path / ".infinishim", "--format", "json", *options)
    return json.loads(done.stdout)


def test_every_call_arrives_unchanged_and_so_does_the_exit_code(mock, record):
    scenes = ["entry_points", "operators", "c_api", "short_forms", "throw", "decode"]
    plain = subprocess.run([mock / "engine", *scenes], capture_output=True, text=True)
    done = record(mock / "engine", *scenes)
    assert (done.returncode, done.stdout) == (3, plain.stdout)
    assert "a negative scale" in done.stdout
    assert f"scenes.cc:{line_of('decode')} paged_attention 16 C++" in done.stderr
    assert "notice" not in done.stderr


def test_audit_says_ready_or_blocked_for_cpp_sites(mock, record, tmp_path):
    record(mock / "engine", "decode", "small_pages")
    sites = {site["line"]: site for site in audited(mock, tmp_path, "--target", "infiniops")["sites"] if site["calls"]}
    ready, blocked = sites.pop(line_of("decode")), sites.pop(line_of("small pages"))
    assert (ready["path"], ready["status"], ready["calls"], sites) == ("scenes.cc", "ready", 15, {})
    assert (blocked["status"], [reason["code"] for reason in blocked["reasons"]]) == ("blocked", ["block-size"])
    assert "ready" not in {site["status"] for site in audited(mock, tmp_path)["sites"]}


def test_each_form_of_each_entry_point_counts_once_as_the_call_that_python_would_make(mock, record, records):
    record(mock / "engine", "entry_points")
    outer = [each for each in records() if not each.nested]
    forms = {entry.qualified: 2 if "caching" in entry.name else 3 for entry in ENTRIES if entry.kind == "entry-point"}
    assert Counter(each.call.operator for each in outer for _ in range(each.figures.calls)) == forms
    assert len({each.call for each in outer}) == len(forms)  # a returned result is described as a given one is
    for each in outer:
        operation_of(each.call)
        assert (each.call.device, each.call.platform.vendor) == ("cuda:2", "nvidia")
    seen = {each.call.operator.rpartition(".")[2]: arguments(each) for each in outer}
    varlen = seen["mha_varlen"]
    assert (varlen["max_seqlen_q"], varlen["max_seqlen_k"], varlen["scale"]) == (5, 700, 0.25)
    assert varlen["k"][2:6] == ((9, 256, 2, 64), (32768, 128, 64, 1), "bfloat16", 2)
    assert (varlen["alibi_slopes"].dtype, seen["rope"]["is_neox"]) == ("float32", True)
    assert seen["random_sample"]["topk"] == LiveValue("topk", 3)
    (nested,) = [each for each in records() if each.nested]
    assert (nested.call.operator, nested.figures.calls) == ("infini.ops.paged_caching_infinilm", 2)
    assert nested.path == str(mock / "library.cc")


@pytest.mark.parametrize("layout", [INLINE, VECTORS])
def test_every_deprecated_operator_is_read_in_both_of_upstreams_layouts(layout, mock, record, records, tmp_path):
    if layout == VECTORS:  # which also stands for a release build, and for the older strings
        mock = build_mock(tmp_path / "old", layout, "-O1", "-D_GLIBCXX_USE_CXX11_ABI=0")
    record(mock / "engine", "operators", "short_forms")
    seen = {each.call.operator.split(".")[2].removesuffix("_infinilm"): arguments(each) for each in records()}
    assert len(seen) == sum(entry.kind == "deprecated" for entry in ENTRIES)
    for each in records():
        operation_of(each.call)
    assert seen["paged_attention"]["k_cache"][2:7] == ((9, 2, 256, 64), (32768, 16384, 64, 1), "bfloat16", 2, "cuda:3")
    assert seen["paged_attention"]["alibi_slopes"].shape == (4,)
    assert [seen["paged_attention_prefill"][name] for name in ("alibi_slopes", "scale")] == [None, 0.25]
    assert [seen["conv"][name] for name in ("padding", "stride", "groups")] == [(1,), (2,), 1]
    assert (seen["softmax"]["dim"], seen["softmax"]["dtype"], seen["scaled_softmax"]["scale"]) == (-1, "float32", 0.1)
    assert (seen["gelu"]["approximate"], seen["topksoftmax"]["norm"]) == ("none", True)
    assert [by_line(records())[line_of(f"{which} short form")] for which in ("first", "second")] == [5, 2]


def test_c_api_counts_for_its_direct_callers_and_not_again_under_an_entry_point(mock, record, records):
    record(mock / "engine", "c_api", "small_pages", "replay")
    attention, sampling, entry_point = records()
    assert [each.figures.calls for each in (attention, sampling, entry_point)] == [1, 5, 1]
    assert [spec.misalignment for spec in attention.call.tensors] == [2, 0, 0, 0, 0, 0]
    assert [reason.code for reason in replay(attention.call, "infiniops").reasons] == ["alignment"]
    assert (arguments(attention)["scale"], arguments(sampling)["logits"].shape) == (0.5, (100,))
    operation_of(sampling.call)


def test_threads_and_forks_neither_lose_nor_double_a_count(mock, record, records, tmp_path):
    record(mock / "engine", "decode", "threads_and_forks")
    assert sorted(each.figures.calls for each in records()) == [2] * 10 + [20_015]
    assert {path.suffix for path in (tmp_path / ".infinishim").iterdir()} == {".jsonl"}


def test_layouts_that_a_rule_tells_apart_get_a_record_each(mock, record, records):
    record(mock / "engine", "odd_layouts")
    verdicts = [[reason.code for reason in replay(each.call, "infiniops").reasons][:1] for each in records()]
    assert verdicts == [[], ["alignment"], ["last-stride"], ["alignment"], ["block-size"]]
    assert len({layout_of(each.call, sized=True) for each in records()}) == 5


@pytest.mark.parametrize(("scene", "calls", "mixed"), [("growing", 3000, 0), ("endless", 300, 1)])
def test_records_stay_bounded_and_growing_sizes_are_never_mixed(scene, calls, mixed, mock, record, records):
    record(mock / "engine", scene)
    assert by_line(records()) == {line_of("decode"): calls}
    assert sum(each.mixed for each in records()) == mixed
    assert len(records()) <= LAYOUTS + mixed


def test_killed_program_leaves_exact_counts_and_its_signal(mock, record, records):
    assert record(mock / "engine", "decode", "kill").returncode == -signal.SIGKILL
    assert [(each.figures.calls, each.figures.at_least) for each in records()] == [(15, False)]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_signal_to_the_command_reaches_the_program_and_the_counts_survive(sent, mock, start, tmp_path):
    process = start(mock / "engine", "decode", "wait")
    assert [process.stdout.readline().split()[0] for _ in range(2)] == ["decode", "wait"]
    (running,) = read_with_native(tmp_path / ".infinishim").records
    process.send_signal(sent)
    process.communicate(timeout=60)  # which waits for the program too, as it holds the pipes
    (ended,) = read_with_native(tmp_path / ".infinishim").records
    assert process.returncode == -sent
    assert (running.figures.calls, running.figures.at_least) == (15, True)
    assert (ended.figures.calls, ended.line) == (15, line_of("decode"))


def test_python_program_that_loads_the_libraries_privately_is_recorded(mock, record, records, tmp_path):
    (tmp_path / "app.py").write_text(f"""
import ctypes, threading
from infinishim.routing.catalogue import CATALOGUE
from infinishim.routing.ledger.muting import muted
play = ctypes.PyDLL({str(mock / "libscenes.so")!r}).play  # which holds the GIL while its threads call
play(b"threads_and_forks")
muted(play, CATALOGUE["infinicore.paged_caching"])(b"entry_points")
muted(play, CATALOGUE["infini.ops.relu_infinilm"])(b"operators")
play(b"small_pages")
""")
    assert record("app.py").returncode == 0
    assert by_line(each for each in records() if not each.nested) == {
        line_of("decode"): 20_020,
        line_of("small pages"): 1,
    }
    assert [each.figures.calls for each in records() if each.nested] == [2]


@pytest.mark.parametrize(("option", "symbol"), [("--strip-debug", "small_pages()"), ("--strip-all", "0x")])
def test_site_without_debug_information_is_named_by_its_function(option, symbol, mock, record, records, tmp_path):
    shutil.copy(mock / "libmock.so", tmp_path)
    subprocess.run(["strip", option, mock / "engine", "-o", tmp_path / "engine"], check=True)
    done = record("engine", "small_pages")
    (site,) = records()
    assert (site.path, site.line, site.symbol[: len(symbol)]) == (str(tmp_path / "engine"), 0, symbol)
    assert f"in {symbol}" in done.stderr
    assert "needs -g" in done.stderr


def test_source_edited_since_the_build_is_not_vouched_for(mock, record, records, tmp_path):
    record(mock / "engine", "decode")
    assert records()[0].source == digest_of_file(str(MOCK / "scenes.cc"))
    shutil.copy(mock / "libmock.so", tmp_path)
    os.utime(shutil.copy(mock / "engine", tmp_path), (1, 1))
    record("./engine", "small_pages")
    assert {each.source for each in records() if each.line != line_of("decode")} == {EDITED}


def test_function_with_an_unknown_signature_is_named_and_the_run_is_not_called_clean(mock, record, tmp_path):
    declaration = "namespace infinicore::op { void rope_(long); }\n"
    (tmp_path / "newer.cc").write_text(declaration + "void infinicore::op::rope_(long) {}")
    (tmp_path / "main.cc").write_text(declaration + "int main() { infinicore::op::rope_(1); }")
    compile_in(tmp_path, "-shared", "newer.cc", "-o", "libnewer.so")
    compile_in(tmp_path, "main.cc", "-L.", "-lnewer", "-Wl,-rpath,$ORIGIN")
    done = record("./a.out")
    notices = " ".join(audited(tmp_path, tmp_path)["notices"])
    for text in (done.stderr, notices):
        assert "libnewer.so has legacy functions that the recorder does not know" in text
        assert "infinicore::op::rope_(long)" in text
    assert "no legacy operator was called" not in done.stderr


def test_tensors_of_an_unknown_layout_are_forwarded_and_reported(mock, record, records, tmp_path):
    (tmp_path / "newer.cc").write_text(
        'const char *dtype(const char *view) asm("_ZNK6infini2rt10TensorView5dtypeEv");'
        "const char *dtype(const char *view) { return view + 112; }"
    )
    compile_in(tmp_path, "-shared", "newer.cc", "-o", "libnewer.so")
    engine = mock / "engine"
    done = record(engine, "short_forms", LD_PRELOAD=str(tmp_path / "libnewer.so"))
    assert done.stdout == subprocess.run([engine, "short_forms"], capture_output=True, text=True).stdout
    assert "calls of infini.ops.relu_infinilm are missing: the recorder cannot read their tensors" in done.stderr
    assert not records()


def test_calls_by_address_which_pass_the_recorder_by_are_not_called_a_clean_run(mock, record, tmp_path):
    (tmp_path / "app.py").write_text("import ctypes; ctypes.CDLL('./libcapi.so').infiniopRoPE()")
    (tmp_path / "capi.cc").write_text('extern "C" int infiniopRoPE() { return 0; }')
    compile_in(tmp_path, "-shared", "capi.cc", "-o", "libcapi.so")
    done = record("app.py")
    assert "some may have gone unseen" in done.stderr
    assert "calls through dlsym or ctypes are not recorded" in done.stderr


def test_only_a_run_that_watched_a_library_can_be_clean(mock, record, tmp_path):
    assert record(mock / "engine").stderr == "infinishim: no legacy operator was called"
    done = record("true")
    assert "no legacy operator was called" not in done.stderr
    assert "the program loaded no shared library with a legacy function" in done.stderr
    assert "no C++ call could be recorded" in read_ledgers(tmp_path / ".infinishim").notices[0]


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ([], {"CXX": "", "PATH": "/nonexistent", "XDG_CACHE_HOME": "empty"}, "none of c++, g++ and clang++ is on PATH"),
        ([], {"CXX": "absent++", "XDG_CACHE_HOME": "empty"}, "CXX is 'absent++', which was not found"),
        ([], {"CXX": "false", "XDG_CACHE_HOME": "empty"}, "false could not build the recorder"),
        ([], {"XDG_CACHE_HOME": "a b"}, "holds a space or a colon"),
        (["--ledger", "/dev/null/ledger"], {}, "--ledger is /dev/null/ledger; needs a writable folder"),
    ],
)
def test_recorder_that_cannot_start_says_why_and_runs_nothing(words, variables, message, mock, record):
    done = record(*words, mock / "engine", "decode", **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"paged_att", b"PAGED_ATT")])
def test_damaged_counts_are_a_notice(damage, mock, start, tmp_path):
    process = start(mock / "engine", "decode", "wait")
    process.stdout.readline()
    (file,) = (tmp_path / ".infinishim").iterdir()
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / "other.calls").write_text("someone else's")
    (tmp_path / "copy" / file.name).write_bytes(damage(file.read_bytes()))
    process.terminate()
    process.communicate(timeout=60)
    records, (notice,) = read_with_native(tmp_path / "copy")
    assert (records, notice[-9:]) == ([], "; skipped")


def test_recorder_needs_no_cpp_runtime_and_exports_nothing_else(mock, record, tmp_path_factory):
    record("true")
    (library,) = (tmp_path_factory.getbasetemp() / "cache" / "infinishim").iterdir()
    assert b"libstdc++" not in subprocess.check_output(["readelf", "-d", library])
    listed = subprocess.check_output(["nm", "-DP", "--defined-only", library], text=True).splitlines()
    assert {line.split()[0] for line in listed} == {*SYMBOLS, "infinishim_within"}
