"""The to-do list, on two small trees that are layered as InfiniCore and InfiniLM are."""

import json

import pytest

from support.project import HEADER, command, decodes

DECODE_ADAPTER = "core/src/ops/paged_attention/paged_attention_infiniops.cc"
ROPE_ADAPTER = "core/src/ops/rope/backend.cc"
FORMATS = ["terminal", "markdown", "sarif", "html"]
DONE = "The migration is done"


def adapter(entry_point, call):
    return f"namespace infinicore::op::{entry_point}_impl::infiniops {{\nvoid run(Plan *p) {{\n  {call}\n}}\n}}\n"


TREES = {
    DECODE_ADAPTER: adapter("paged_attention", "infini::ops::PagedAttentionInfinilm::Call(h, c, p->q);"),
    ROPE_ADAPTER: adapter("rope", "infini::ops::RotaryEmbeddingInfinilm::Call(h, c, p->x);"),
    "core/src/ops/paged_caching/backend.cc": adapter("paged_caching", "infini::ops::ReshapeAndCacheFlash::Call(h);"),
    "core/src/pybind11/decode.hpp": "void bind() { infinicore::op::paged_attention_(out, q); }\n",
    "core/xmake.lua": "-- was relu_infinilm\nlocal ops = {paged_attention_infinilm = true}\ntarget('_infinilm')\n",
    "lm/attend.cpp": """\
        void attend() {
          infinicore::op::paged_caching_(k_cache, v_cache, k, v, slots);
          infinicore::op::paged_attention_(out, q);
          infinicore::op::mha_varlen_(out, q);
        }
        """,
    "lm/layer.hpp": "class Layer { std::shared_ptr<infinicore::nn::RoPE> turn_; std::shared_ptr<Norm> norm_; };\n",
    "lm/layer.cpp": '#include "layer.hpp"\nvoid Layer::run() {\n  norm_->forward(x);\n  turn_->forward(x, at);\n}\n',
    "lm/other.cpp": "struct Other { Spinner *turn_; void run() { turn_->forward(x); } };\n",
    "lm/model.py": "from infinicore import nn\nturn = nn.RoPE(8)\nown = RoPE(8)\n",
}


@pytest.fixture
def trees(project):
    for name, text in TREES.items():
        project.write(name, text)
    return project


def finish(trees):
    trees.write(DECODE_ADAPTER, adapter("paged_attention", "infini::ops::FlashAttnWithKvcache::Call(h);"))
    trees.write(ROPE_ADAPTER, adapter("rope", "infini::ops::RotaryEmbedding::Call(h);"))


def places(items):
    return [f"{item['path']}:{item['line']}" for item in items]


def test_only_the_deprecated_calls_are_to_do_and_each_has_its_dependants(trees):
    report = trees.report()
    assert (report["schema"], report["todo"], report["done"]) == (1, 2, False)
    assert trees.sites("operator", "todo", "backing") == [
        ("paged_attention_infinilm", True, None),
        ("rotary_embedding_infinilm", True, None),
        ("paged_attention", False, "deprecated"),
        ("paged_caching", False, "moved"),
        ("paged_attention", False, "deprecated"),
        ("mha_varlen", False, "current"),
    ]
    assert [[places(task[key]) for key in ("sites", "callers", "build_lists")] for task in report["tasks"]] == [
        [[f"{DECODE_ADAPTER}:3"], ["core/src/pybind11/decode.hpp:1", "lm/attend.cpp:3"], ["core/xmake.lua:2"]],
        [[f"{ROPE_ADAPTER}:3"], ["lm/layer.cpp:4", "lm/model.py:2"], []],
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_leads_with_the_calls_to_change_and_names_what_depends_on_them(trees, name):
    text = trees.audit("--format", name).stdout
    assert "To do: 2 deprecated calls" in text and DONE not in text
    assert text.index(DECODE_ADAPTER) < text.index("lm/attend.cpp") and "lm/layer.cpp" in text and "xmake.lua" in text
    assert "mha_varlen" not in text.partition("<details")[0]


def test_without_infinicores_sources_its_entry_points_stay_to_do(trees):
    report = json.loads(command("audit", trees.root / "lm", "--format", "json").stdout)
    assert [(site["operator"], site["todo"]) for site in report["sites"]] == [
        ("paged_caching", True), ("paged_attention", True), ("mha_varlen", False),
    ]  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
def test_the_migration_is_done_once_the_deprecated_calls_are_gone(trees, name):
    finish(trees)
    assert f"{DONE}: no deprecated call is left. Tidy up 1 build-list line" in trees.audit("--format", name).stdout
    report = trees.report()
    assert (report["todo"], report["done"], len(report["sites"])) == (0, True, 4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("core/broken.py", "ops.relu_infinilm(("),
        ("core/macro.cc", "#define CALL(op) infini::ops::op##Infinilm::Call"),
        ("core/untraced.py", "backend.relu_infinilm(x, y)"),
    ],
)
def test_it_is_not_done_while_a_file_may_hide_a_call(trees, name, text):
    finish(trees)
    trees.write(name, text)
    shown = trees.audit().stdout
    assert DONE not in shown and name in shown and not trees.report()["done"]


@pytest.mark.parametrize(("name", "done"), [("paged_attention", True), ("mha_varlen", True), ("kv_caching", False)])
def test_a_doubt_about_an_entry_point_counts_only_if_a_deprecated_call_may_stand_behind_it(trees, name, done):
    finish(trees)
    trees.write("lm/glue.py", f"from elsewhere import infinicore as lib\nlib.{name}(q, k, v, table, lens)\n")
    report = trees.report()
    assert report["done"] == done and report["notices"][0].startswith(f"lm/glue.py:2: {name} ")


def test_it_is_not_done_if_nothing_was_scanned_or_a_rope_layer_leads_out_of_sight(project):
    assert not project.report()["done"]
    project.write("a.py", "import infinicore\nlayer = infinicore.nn.RoPE(8)\n")
    assert "but 1 use of InfiniCore's RoPE layer may reach one" in project.audit().stdout
    project.write("a.py", "import infinicore\nlayer = infinicore.nn.RoPE(8)  # infinishim: ignore\n")
    assert project.report()["done"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "from backend import nn\nnn.RoPE(8)"),
        ("a.py", "import infinicore\nclass Scaled(infinicore.nn.RoPE): pass"),
        ("a.py", "from infinicore.nn import *\nRoPE(8)"),
        ("a.py", "import infinicore; Layer = infinicore.nn.RoPE\nLayer(8)\ndef f(x: Layer): isinstance(x, Layer)"),
        (
            "a.ipynb",
            '{"cells": [{"cell_type": "code",\n"source": "%time 1\\nimport infinicore\\ninfinicore.nn.RoPE(8)"}]}',
        ),
    ],
)
def test_a_rope_layer_is_found_however_python_comes_by_it(project, name, text):
    project.write("backend.py", "from infinicore import nn\n")
    project.write(name, text)
    [task] = project.report()["tasks"]
    assert places(task["callers"]) == [f"{name}:2"]


@pytest.mark.parametrize("name", ["json", *FORMATS])
def test_imports_that_outlive_the_last_call_are_to_tidy_up(project, name):
    project.write("left.cc", '#include "base/relu_infinilm.h"\n')
    project.write("left.py", "from infini.ops import (\n    gelu_infinilm,\n)\n")
    project.write("used.py", "from infini.ops import zeros_infinilm\nzeros_infinilm(x, y)  # infinishim: ignore\n")
    if name == "json":
        assert [places(task["imports"]) for task in project.report()["tasks"]] == [["left.cc:1"], ["left.py:1"]]
    else:
        text = project.audit("--format", name).stdout
        assert "Tidy up 2 unused imports" in text and "left.cc" in text and "left.py" in text


def test_leaving_the_adapter_out_does_not_make_its_entry_point_look_moved(trees):
    trees.write(
        "core/src/ops/paged_attention/op.cc", "namespace infinicore::op { void paged_attention_(T o) { go(); } }"
    )
    sites = trees.sites("operator", "backing", options=("--exclude", "*_infiniops.cc"))
    assert ("paged_attention", "unknown") in sites


def test_a_use_of_a_headers_alias_is_named(project):
    project.write("a.hpp", "using Act = infini::ops::ReluInfinilm;\ninline void f() { Act::Call(x); }\n")
    project.write("b.cc", '#include "a.hpp"\nvoid g() { Act::Call(y); }\n')
    project.write("c.cc", "struct Act;\nvoid h() { Act::Call(z); }\n")
    assert [notice.partition(": ")[0] for notice in project.report()["notices"]] == ["b.cc:2"]


def test_kind_shows_one_kind_of_site(trees):
    assert trees.sites("kind", options=("--kind", "deprecated")) == [("deprecated",)] * 2
    assert "attend.cpp" not in trees.audit("--kind", "deprecated").stdout
    text = trees.audit("--kind", "entry-point").stdout
    assert "mha_varlen" in text and "decode.hpp:1" in text and DECODE_ADAPTER not in text and DONE not in text


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_only_a_fallback_is_shown_as_guarded(trees, name):
    calls = (
        "if (fits) { infini::ops::FlashAttnWithKvcache::Call(h); } else infini::ops::PagedAttentionInfinilm::Call(h);"
    )
    trees.write(DECODE_ADAPTER, adapter("paged_attention", calls))
    assert "2 deprecated calls (1 guarded)" in trees.audit("--format", name).stdout
    assert trees.sites("guarded", "todo")[:2] == [(True, True), (False, True)]


@pytest.mark.parametrize("name", ["json", "markdown", "html"])
def test_reports_carry_the_advice(project, name):
    project.write("a.cc", "void f() { infini::ops::GelutanhInfinilm::Call(handle, config, x, y); }\n")
    assert "Gelu::Call(" in project.audit("--format", name).stdout


def test_a_callers_records_judge_the_adapter_and_count_once(trees):
    call = "infinicore.paged_attention(b.q, b.k_cache, b.v_cache, b.table, b.lens, None, b.scale)"
    trees.write("lm/app.py", f"{HEADER}from infinishim.compat import infinicore\nb = Batch([1], [5])\n{call}\n")
    trees.run("lm/app.py")
    report = trees.report("--target", "infiniops")
    assert (report["sites"][0]["status"], report["sites"][0]["calls"], report["summary"]["calls"]) == ("blocked", 0, 1)
    assert [(remedy["calls"], remedy["share"]) for remedy in report["remedies"]] == [(1, 1.0)]


@pytest.mark.parametrize(("platform", "status"), [("nvidia", "ready"), ("iluvatar", "blocked"), ("Moore", "blocked")])
def test_a_call_that_fits_is_blocked_on_a_platform_that_lacks_its_replacement(project, platform, status):
    project.write("a.py", decodes(("page_size=256", 1)))
    project.run("a.py")
    [site] = project.report("--target", "infiniops", "--platform", platform)["sites"]
    assert (site["status"], [reason["code"] for reason in site["reasons"]]) == (
        status,
        ["platform"] * (status != "ready"),
    )


def test_no_call_is_advised_that_the_platform_lacks(trees):
    advice = [each for [each] in trees.sites("advice", options=("--platform", "metax"))]
    assert advice[0] == "keep this call on legacy for metax" and "FlashAttn" not in str(advice)
    for name in ("terminal", "markdown", "html"):
        text = trees.audit("--platform", "metax", "--format", name).stdout.replace("\\", "")
        assert "use flash_attn_with_kvcache" not in text and "use rotary_embedding" in text


def test_no_remedy_claims_to_free_a_site_that_the_platform_blocks(project):
    project.write("a.py", decodes(("page_size=16", 1)))
    project.run("a.py")
    assert project.report("--target", "infiniops", "--platform", "metax")["remedies"] == []


@pytest.mark.parametrize("name", FORMATS)
def test_without_a_platform_reports_say_where_each_replacement_exists(trees, name):
    assert "flash_attn_with_kvcache exists for nvidia with" in trees.audit("--format", name).stdout
    assert list(trees.sites("platforms")[0][0]) == ["nvidia"]


def test_an_unknown_platform_is_bad_usage(trees):
    result = trees.audit("--platform", "cuda")
    assert result.exit_code == 2 and "'cuda'; needs one of nvidia" in result.stderr


def test_markdown_fits_in_a_comment_however_many_sites_there_are(project):
    project.write("a/" * 40 + "a.cc", "void f() { infini::ops::GeluInfinilm::Call(h, c, x, how, y); }\n" * 600)
    text = project.audit("--format", "markdown").stdout
    assert len(text) <= 65_536 and "more, which the other formats list" in text and "600 deprecated calls" in text
