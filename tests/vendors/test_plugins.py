"""Providers from other packages, found through real entry points."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from infinishim.compat.infini import ops
from infinishim.routing import explain, policy
from support.paged import Batch
from support.reference import assert_matches

EXAMPLE = Path(__file__).parents[2] / "examples" / "provider_plugin"


def variant(name, ending=""):
    """The example's source under another name, followed by `ending`."""
    source = (EXAMPLE / "example_provider.py").read_text().replace('"example"', repr(name))
    return f"{source}\nfrom dataclasses import replace\n{ending}\n"


def routed():
    """The decision for a decode call, once its answer has been checked."""
    b = Batch([1, 1], [5, 40])
    args = b.q, b.k_cache, b.v_cache, b.table, b.lens, None, b.scale, b.out
    ops.paged_attention_infinilm(*args)
    assert_matches(b.out, b.expected())
    return explain(ops.paged_attention_infinilm, *args)


def test_the_worked_example_installs_passes_the_suite_and_takes_calls(tmp_path, monkeypatch, info):
    pytest.importorskip("pip")
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")

    assert info().rows["example"][1].startswith("available: torch")
    result = info("--check", "example")
    assert result.exit_code == 0, result.output
    assert [result.rows[case][1] for case in ("decode", "prefill", "cache write")] == ["pass", "refused", "skipped"]
    with policy(providers=["example"]):
        assert routed().provider == "example"


def test_the_manual_shows_the_example_as_it_is():
    manual = (EXAMPLE.parents[1] / "docs" / "writing-a-provider.md").read_text()
    source = (EXAMPLE / "example_provider.py").read_text()
    assert source[source.index("def rules") :] in manual


@pytest.mark.parametrize(("verified", "chosen"), [("", "sdpa"), ("a laptop", "mine")])
def test_a_plugin_joins_the_default_order_only_if_it_says_that_it_has_run(install, verified, chosen):
    install("mine", variant("mine", f"PROVIDER = replace(PROVIDER, verified={verified!r})"))
    assert routed().provider == chosen


def _with(field):
    return f"PROVIDER.implementations[Attention] = replace(PROVIDER.implementations[Attention], {field})"


@pytest.mark.parametrize(
    ("ending", "problem", "listed"),
    [
        ("import a_missing_module", "a_missing_module", True),
        ("def (", "SyntaxError", True),
        ("PROVIDER = 3", "not a Provider", True),
        ("PROVIDER = replace(PROVIDER, name='other')", "not a Provider named 'mine'", True),
        ("PROVIDER = replace(PROVIDER, load=lambda: 1 / 0)", "ZeroDivisionError", True),
        (_with("rules=[lambda *_: 1 / 0]"), "ZeroDivisionError", True),
        (_with("costs=[lambda *_: 1 / 0]"), "ZeroDivisionError", False),
        (_with("prepare=lambda *_: 1 / 0"), "ZeroDivisionError", False),
    ],
    ids=["import", "syntax", "type", "name", "load", "rule", "cost", "prepare"],
)
def test_a_broken_plugin_is_reported_and_skipped(install, info, ending, problem, listed):
    install("mine", variant("mine", f"PROVIDER = replace(PROVIDER, verified='a laptop')\n{ending}"))
    with pytest.warns(RuntimeWarning, match=f"skips provider mine: .*{problem}"):
        assert routed().provider == "sdpa"
    result = info()
    assert result.exit_code == 0
    assert (problem in result.rows["mine"][1]) == listed


def test_a_plugin_cannot_take_a_built_in_name(install, info):
    install("sdpa", "raise SystemExit('never imported')")
    assert routed().provider == "sdpa"
    assert "plugin_sdpa:PROVIDER takes the name of a built-in" in info().stdout
