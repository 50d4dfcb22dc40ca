"""Records of calls from C++, as `run --native` writes them, joined with the C++ sites."""

from dataclasses import replace

import pytest

from infinishim.core.decision import Decision
from infinishim.routing.ledger.records import NATIVE, Figures, encoded, header_line, read_ledgers, record_line
from support.project import Project, decodes

CALL = "infini::ops::PagedAttentionInfinilm::Call(handle, config,\n    q);"
SOURCE = f"""\
namespace lm {{ namespace {{
void decode() {{ {CALL} }}
template <class T> struct Layer {{ int step() {{ {CALL} }} }};
void twice() {{ {CALL}
  {CALL} }}
}} }}
namespace other {{ void decode() {{ {CALL} }} }}
"""
LINES = [2, 4, 6, 8, 11]
FITS, MISFITS = 0, 1
TARGET = ("--target", "infiniops")


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    python = Project(tmp_path_factory.mktemp("python") / "project")
    python.write("a.py", decodes(("page_size=256", 1), ("page_size=16", 1)))
    python.run("a.py")
    return sorted(read_ledgers(python.ledger).records, key=lambda record: record.line)


@pytest.fixture
def record(project, layouts):
    source, records = project.write("a.cc", SOURCE), []

    def add(layout, calls, line=0, symbol="main", at_least=False, **fields):
        path = str(source) if line else "/opt/lm/liblm.so"
        fields |= {"decision": Decision("legacy", None, {"canonical": (NATIVE,)}), "source": ""}
        figures = Figures(calls, at_least=at_least)
        records.append(replace(layouts[layout], path=path, line=line, symbol=symbol, figures=figures, **fields))
        lines = [header_line("host", str(project.root)), *(record_line(*each) for each in enumerate(records))]
        project.ledger.mkdir(exist_ok=True)
        (project.ledger / "native.jsonl").write_bytes(encoded(lines))

    return add


def test_a_target_makes_cpp_sites_ready_or_blocked(project, record):
    record(FITS, 3, line=3)
    record(MISFITS, 1, line=4)
    report = project.report(*TARGET)
    assert [(site["line"], site["status"], site["calls"]) for site in report["sites"]] == [
        (2, "ready", 3), (4, "blocked", 1), *((line, "unseen", 0) for line in LINES[2:]),
    ]  # fmt: skip
    assert [(each["changes"], each["share"]) for each in report["remedies"]] == [
        (["allocate the cache with block_size=256"], 0.25)
    ]


def test_without_a_target_the_calls_are_counted_and_not_judged(project, record):
    record(FITS, 3, line=2)
    report = project.report()
    site = report["sites"][0]
    assert (site["status"], site["calls"], site["reasons"][0]["code"], report["remedies"]) == (
        "unseen",
        3,
        "native",
        [],
    )
    assert "\n3 calls from C++ can be judged only with --target\n" in project.audit().stdout


@pytest.mark.parametrize(
    ("symbol", "lines"),
    [
        ("lm::(anonymous namespace)::decode()", [2]),
        ("other::decode[abi:cxx11]() [clone .cold]", [11]),
        ("other::decode()::{lambda(int)#1}::operator()(int) const", [11]),
        ("int lm::(anonymous namespace)::Layer<std::vector<int, std::allocator<int> > >::step()", [4]),
        ("lm::(anonymous namespace)::twice()", [6, 8]),
        ("third::decode()", [0]),
    ],
)
def test_without_debug_information_the_functions_name_finds_the_site(project, record, symbol, lines):
    record(MISFITS, 5, symbol=symbol)
    report = project.report(*TARGET)
    assert [site["line"] for site in report["sites"] if site["status"] == "blocked"] == lines
    assert report["summary"]["calls"] == 5
    assert (f"/opt/lm/liblm.so in {symbol}" in project.audit(*TARGET).stdout) == (lines == [0])


def test_a_call_that_infinicore_passed_on_counts_at_its_site_and_not_in_the_total(project, record):
    record(FITS, 7, line=2)
    record(FITS, 7, line=4, nested=True)
    report = project.report(*TARGET)
    assert ([site["calls"] for site in report["sites"][:2]], report["summary"]["calls"]) == ([7, 7], 7)


@pytest.mark.parametrize("name", ["terminal", "markdown", "html"])
def test_a_killed_processes_count_is_shown_as_a_lower_bound(project, record, name):
    record(FITS, 8, line=2, at_least=True)
    assert "at least 8" in project.audit("--format", name).stdout
    assert project.sites("calls", "calls_at_least")[0] == (8, True)
