import io
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from urllib.parse import unquote_to_bytes

import pytest
from markdown_it import MarkdownIt

import infinishim
from infinishim.audit.summary import print_summary
from infinishim.routing import policy
from infinishim.routing.ledger.records import read_ledgers
from support.project import DECODE, HEADER, decodes

ODD_NAME = "[red]<img src=x> |`*é* #%&amp;\x1b.py"
ODD_SOURCE = "from infini import ops\nops.relu_infinilm('</pre><script>alert(1)</script>', y)\n"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def odd(project):
    project.write(ODD_NAME, ODD_SOURCE)
    project.write("a.py", decodes(("index_dtype=torch.int64", 2)))
    project.run("a.py")
    return project


def test_terminal_report_shows_a_path_as_text(odd):
    text = odd.audit().stdout
    assert ODD_NAME.replace("\x1b", "\\x1b") + ":2" in text and "\x1b" not in text


def test_markdown_renders_a_path_as_text_in_one_cell(odd):
    page = Page(MarkdownIt("commonmark").enable("table").render(odd.audit("--format", "markdown").stdout))
    assert ODD_NAME.replace("\x1b", "\\x1b") + ":2" in page.text
    assert page.tags.count("td") == 10 and not {"img", "em"} & set(page.tags)


def test_html_is_self_contained_and_shows_source_and_layouts_as_text(odd, tmp_path):
    assert odd.audit("--format", "html", "--output", tmp_path / "new" / "audit.html").stdout == ""
    page = Page((tmp_path / "new" / "audit.html").read_text())
    assert page.tags.count("script") == 1 and not {"src", "href"} & page.attributes
    for shown in (ODD_NAME[:-4], ODD_SOURCE.splitlines()[1], "(2, 4, 64)  float16", "frees 1 site and 100% of calls"):
        assert shown in page.text


def test_sarif_locates_each_site_and_raises_no_alert_for_an_excused_one(odd, tmp_path):
    odd.audit("--write-baseline", tmp_path / "baseline.json")
    odd.write("b.cc", "void f() { op::rope_(x);\n op::rope_(x); }\nvoid g() { op::rope_(y); } // infinishim: ignore")
    odd.write("broken.py", ODD_SOURCE + "(")
    log = json.loads(odd.audit("--format", "sarif", "--baseline", tmp_path / "baseline.json").stdout)
    [run] = log["runs"]
    places = [result["locations"][0]["physicalLocation"] for result in run["results"]]
    uris = [place["artifactLocation"]["uri"] for place in places]
    assert log["version"] == "2.1.0" and all(re.fullmatch(r"[\w.%/-]+", uri, re.ASCII) for uri in uris)
    assert [unquote_to_bytes(uri).decode() for uri in uris] == [ODD_NAME, "a.py", "b.cc", "b.cc"]
    spans = [[place["region"][key] for key in ("startLine", "startColumn", "endLine", "endColumn")] for place in places]
    assert spans == [[2, 1, 2, 56], [5, 5, 5, 5 + len(DECODE)], [1, 12, 1, 24], [2, 2, 2, 14]]
    assert [result["level"] for result in run["results"]] == ["warning", "warning", "error", "error"]
    for key in ("shortDescription", "fullDescription", "help"):
        assert all(rule[key]["text"] for rule in run["tool"]["driver"]["rules"])
    assert {result["ruleId"] for result in run["results"]} == {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert len({json.dumps(result["partialFingerprints"]) for result in run["results"]}) == 4
    assert "broken.py" in json.dumps(run["invocations"])


@pytest.mark.parametrize("name", ["terminal", "json", "markdown", "sarif", "html"])
def test_every_format_takes_no_sites_and_a_file_name_that_is_not_utf8(project, name):
    assert project.audit("--format", name).exit_code == 0
    project.write(os.fsdecode(b"caf\xe9\n.py"), ODD_SOURCE)
    result = project.audit("--format", name)
    assert result.exit_code == 0 and "relu_infinilm" in result.stdout_bytes.decode()


def test_a_report_never_replaces_a_source_file(odd):
    assert odd.audit("--output", odd.root / "a.py").exit_code == 2
    assert odd.read("a.py").startswith(HEADER)


@pytest.mark.parametrize("option", ["--output", "--write-baseline"])
def test_a_source_file_is_kept_although_it_is_not_scanned(project, option):
    source = project.write("left_out.cc", "int x;")
    result = project.audit(option, source, "--exclude", "*.cc")
    assert result.exit_code == 2 and "is a source file" in result.stderr and source.read_text() == "int x;"


@pytest.mark.parametrize("also_given_to", [None, "--baseline", "--write-baseline"])
def test_a_report_never_replaces_a_baseline(odd, tmp_path, also_given_to):
    baseline = tmp_path / "b.json"
    odd.audit("--write-baseline", baseline)
    before = baseline.read_bytes()
    result = odd.audit("--output", baseline, *([also_given_to, baseline] if also_given_to else []))
    assert result.exit_code == 2 and "baseline; needs another name" in result.stderr and baseline.read_bytes() == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("> /dev/full", 2, "infinishim: error: the output cannot be written: No space left on device\n"),
        (">&-", 0, ""),
    ],
)
def test_output_that_is_full_or_closed_gives_no_traceback(odd, words, code, said):
    command = ["sh", "-c", f'"$0" -m infinishim.cli audit "$1" {words}', sys.executable, odd.root]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (code, said)


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_summary_splits_no_site_operator_or_code_on_80_columns(project, monkeypatch, kind):
    name = "a-long/[bold]folder/with-hyphens/model.py"
    project.write(name, decodes(("index_dtype=torch.int64", 2)))
    project.run(name)
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(read_ledgers(project.ledger).records, file := kind())
    lines = re.sub(r"\x1b\[[\d;]*m", "", file.getvalue()).splitlines()
    assert any(line.startswith(f"{name}:5  paged_attention_infinilm") for line in lines)
    assert "    [index-dtype] block_tables is int64; needs int32" in lines
    assert kind is io.StringIO or max(map(len, lines)) <= 80


@pytest.mark.parametrize("verify", [0, 1])
def test_summary_lists_a_current_operator_only_if_it_was_verified(project, verify):
    call = "ops.reshape_and_cache_flash(k, k, torch.tensor([0]), s, s, 'auto', *torch.zeros(2, 1, 4, 2, 8))"
    project.write("a.py", f"{HEADER}k, s = torch.ones(1, 2, 8), torch.ones(1)\n{call}")
    with policy(verify=verify):
        project.run("a.py")
    print_summary(read_ledgers(project.ledger).records, file := io.StringIO())
    assert file.getvalue().startswith("infinishim: no legacy operator was called\n")
    assert ("reshape_and_cache_flash" in file.getvalue()) == bool(verify)


def test_version_prints_the_version():
    result = subprocess.run([sys.executable, "-m", "infinishim.cli", "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"infinishim {infinishim.__version__}\n")


MEASURE = """<script>
for (const each of document.querySelectorAll("details, .more")) each.open = true, each.hidden = false;
const width = document.documentElement.clientWidth;
const cut = [...document.querySelectorAll("html, .card, th, td, dd")].filter(
  (each) => each.scrollWidth > each.clientWidth + 1 || each.getBoundingClientRect().right > width + 1);
const rows = document.querySelectorAll("td.status").length;
document.title = JSON.stringify([width > 1200, rows, cut.map((each) => each.tagName)]);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_1300_pixels_wide_long_paths_push_nothing_off_the_page(odd, tmp_path):
    calls = "infini::ops::PagedAttentionPrefillInfinilm::Call(a); op::mha_varlen_(b); op::random_sample_(c);"
    odd.write(f"{'paged_attention_prefill/' * 6}{'x' * 200}.cc", f"void f() {{ {calls} }}")
    (page := tmp_path / "audit.html").write_text(odd.audit("--format", "html", "--platform", "moore").stdout + MEASURE)
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    options = ["--headless", "--no-first-run", "--window-size=1300,900", *(f"--disable-{each}" for each in quiet)]
    options += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    shown = subprocess.run(["chromium", *options, page.as_uri()], capture_output=True, text=True, timeout=240).stdout
    assert json.loads(re.search("<title>(.*)</title>", shown)[1]) == [True, 5, []]
