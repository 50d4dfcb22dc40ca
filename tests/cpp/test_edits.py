"""What `migrate` does to C++ text, and what it declines."""

import codecs
import shutil
import subprocess
import textwrap
import time

import pytest

from infinishim.audit.codemod.cpp.forms import FORMS
from infinishim.routing.catalogue import ENTRIES

DECODE = "PagedAttentionInfinilm::Call(h, c, q, k, v, table, lengths, slopes, scale, out);"
CACHING = "void f() {\n    ops::PagedCachingInfinilm::Call(h, c, k, v, slots, keys, values);\n}\n"


def source(*statements, head=""):
    return "".join([head, "namespace ops = infini::ops;\nvoid f() {\n", *(f"    {s}\n" for s in statements), "}\n"])


def migrated(project, text, *options, name="a.cc"):
    project.write(name, text.encode())
    assert project.migrate("--write", *options).exit_code == 0
    second = project.migrate("--check", *options)
    assert (second.exit_code, second.stdout) == (0, "")
    return project.read(name)


def test_every_legacy_operator_has_a_form():
    assert {f"{stem}_infinilm" for stem in FORMS} == {entry.name for entry in ENTRIES if entry.kind == "deprecated"}


CALLS = {
    "a rename keeps odd spacing": (
        "ops::ReluInfinilm::Call( h,c ,  x /* in */ , y );", "ops::Relu::Call( h,c ,  x /* in */ , y );"
    ),
    "a bare name gets its namespace": ("ReluInfinilm::Call(x, y);", "::infini::ops::Relu::Call(x, y);"),
    "a bare name after a colon": ("a ? g():ReluInfinilm::Call(x, y);", "a ? g(): ::infini::ops::Relu::Call(x, y);"),
    "a global qualifier stays": ("::infini::ops::ZerosInfinilm::Call(x, y);", "::infini::ops::Fill::Call(x, 0.0, y);"),
    "commas in templates, braces and strings": (
        'ops::RearrangeInfinilm::Call(h, c, get<A, B<C, 2>>(",)"), T{p, {1, 2}});',
        'ops::Copy::Call(h, c, get<A, B<C, 2>>(",)"), false, T{p, {1, 2}});',
    ),
    "comparisons are no template": (
        "ops::RearrangeInfinilm::Call(h, c, a < b ? x : y, c > (d) ? x : y);",
        "ops::Copy::Call(h, c, a < b ? x : y, false, c > (d) ? x : y);",
    ),
    "in an expression": (
        "return CHECK(ops::ZerosInfinilm::Call(h, c, x, y));", "return CHECK(ops::Fill::Call(h, c, x, 0.0, y));"
    ),
    "literals get exact types": (
        "ops::SoftmaxInfinilm::Call(x, -1, std::nullopt, y);",
        "ops::Softmax::Call(x, int64_t{-1}, std::optional<ops::DataType>{}, y);",
    ),
    "a float becomes a double": (
        "ops::ScaledSoftmaxInfinilm::Call(x, 0.5f, y);", "ops::ScaledSoftmax::Call(x, double{0.5f}, y);"
    ),
    "gelu's empty mode": (
        'ops::GeluInfinilm::Call(x, /*mode=*/std::string(""), y);',
        'ops::Gelu::Call(x, /*mode=*/std::string{"none"}, y);',
    ),
    "comments go with their arguments": (
        "ops::ConvInfinilm::Call(\n x,\n w,\n b,\n /*pad=*/p,  // both sides\n // steps\n s /* 2 */,\n d,\n g,\n y);",
        "ops::Convolution::Call(\n x,\n w,\n b,\n // steps\n s /* 2 */,\n /*pad=*/p,  // both sides\n d,\n false,\n"
        " std::vector<int64_t>(p.size(), 0),\n g,\n y);",
    ),
    "a line comment swallows nothing": (
        "ops::ConvInfinilm::Call(x, w, b, p, s, // steps\n        d, g, y);",
        "ops::Convolution::Call(x, w, b, s, // steps\n        p,\n"
        "        d, false, std::vector<int64_t>(p.size(), 0), g, y);",
    ),
    "lines stay aligned with the bracket": (
        "ops::RearrangeInfinilm::Call(h, c,\n                                 x, y);",
        "ops::Copy::Call(h, c,\n                    x, false, y);",
    ),
    "a computed argument is named once, by a name that is free": (
        "ops::ConvInfinilm::Call(x(), w(), b, pad(padding), s(), d(), g, y()); // 2-D",
        "const std::vector<int64_t> padding_arg = pad(padding);\n    ops::Convolution::Call(x(), w(), b, s(), "
        "padding_arg, d(), false, std::vector<int64_t>(padding_arg.size(), 0), g,\n        y()); // 2-D",
    ),
    "two names in braces may be iterators": (
        "ops::ConvInfinilm::Call(x, w, b, Ints{i, j}, s, d, g, y);",
        "ops::Convolution::Call(x, w, b, s, Ints{i, j}, d, false, std::vector<int64_t>(s.size(), 0), g, y);",
    ),
    "beside another use of the new operator": (
        "if (same) ops::Copy::Call(x, false, y); else ops::RearrangeInfinilm::Call(k, v);",
        "if (same) ops::Copy::Call(x, false, y); else ops::Copy::Call(k, false, v);",
    ),
    "a template with exact types": (
        "}\ntemplate <typename T> void g(T n, Tensor x) { ops::ReluInfinilm::Call(x, x);",
        "}\ntemplate <typename T> void g(T n, Tensor x) { ops::Relu::Call(x, x);",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("before", "after"), CALLS.values(), ids=CALLS)
def test_call_is_rewritten_in_its_own_layout(project, before, after):
    head = "#include <infini/ops.h>\n#include <optional>\n#include <string>\n#include <vector>\n"
    assert migrated(project, source(before, head=head)) == source(after, head=head)


TANH = "ops::GelutanhInfinilm::Call(x, y);"
INCLUDES = {
    "in place, with its prefix and comment": (
        "#include <ops/base/relu_infinilm.h> // for f\n", ["ops::ReluInfinilm::Call(x, y);"],
        "#include <ops/base/relu.h> // for f\n",
    ),
    "once, for two operators": (
        '#include <map>\n#include <vector>\n#include "base/gelu_infinilm.h"\n#include "base/gelutanh_infinilm.h"\n',
        [TANH, "ops::GeluInfinilm::Call(x, mode, y);"],
        '#include <map>\n#include <string>\n#include <vector>\n#include "base/gelu.h"\n',
    ),
    "not from a branch that a build may skip": (
        '#if A\n#include "base/gelu.h"\n#include <string>\n#endif\n#include "base/gelutanh_infinilm.h"\n', [TANH],
        '#if A\n#include "base/gelu.h"\n#include <string>\n#endif\n#include "base/gelu.h"\n\n#include <string>\n',
    ),
    "beside the old one, while a site needs that": (
        '#include "base/zeros_infinilm.h"\n', ["ops::ZerosInfinilm::Call(x, y);", "ops::ZerosInfinilm::Make(x, y);"],
        '#include "base/fill.h"\n#include "base/zeros_infinilm.h"\n',
    ),
    "added, if the old one came through another": (
        '#include "all.h"\n', ["ops::ZerosInfinilm::Call(x, y);"], '#include "all.h"\n#include "base/fill.h"\n',
    ),
    "after a pragma, if there is none": (
        "// Licence\n#pragma once\n", [TANH],
        '// Licence\n#pragma once\n\n#include "base/gelu.h"\n#include <string>\n',
    ),
    "an alias goes with its last use": (
        '#include "base/relu_infinilm.h"\nusing Op = infini::ops::ReluInfinilm;\n', ["Op::Call(x, y);"],
        '#include "base/relu.h"\n',
    ),
    "and stays for another": (
        '#include "base/relu_infinilm.h"\ntypedef infini::ops::ReluInfinilm Op;\n', ["Op::Call(x, y);", "run<Op>();"],
        '#include "base/relu.h"\n#include "base/relu_infinilm.h"\ntypedef infini::ops::ReluInfinilm Op;\n',
    ),
}  # fmt: skip


@pytest.mark.parametrize(("before", "statements", "after"), INCLUDES.values(), ids=INCLUDES)
def test_includes_follow(project, before, statements, after):
    assert migrated(project, source(*statements, head=before)).partition("namespace ops")[0] == after


def test_header_keeps_an_include_that_another_file_gets_through_it(project):
    project.write("b.cc", source("ops::ZerosInfinilm::Make(x, y);", head='#include "a.h"\n'))
    text = source("ops::ZerosInfinilm::Call(x, y);", head='#include "base/zeros_infinilm.h"\n')
    assert migrated(project, text, name="a.h").startswith('#include "base/fill.h"\n#include "base/zeros_infinilm.h"\n')


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "gbk"), (codecs.BOM_UTF16_BE, "utf-16-be")]
)
def test_file_keeps_its_encoding_and_line_ends(project, mark, encoding, newline):
    head = '#include "base/paged_attention_infinilm.h" // 注意力\n#define TWO 1 + \\\n  1\n'
    text = source(f"/* 解码 */ ops::{DECODE}", "ops::GelutanhInfinilm::Call(x, // 输入\n        y);", head=head)
    expected = migrated(project, text, "--guard")
    assert "Gelu::Call(x, // 输入\n" in expected and "FlashAttnWithKvcache::Call" in expected
    path = project.write("a.cc", mark + text.replace("\n", newline).encode(encoding))
    project.migrate("--guard", "--write")
    assert path.read_bytes() == mark + expected.replace("\n", newline).encode(encoding)


DECLINED = {
    "macro": "}\n#define RUN(a) ops::ZerosInfinilm::Call(h, c, a, a)\nvoid g() {",
    "macro for arguments": "ops::ZerosInfinilm::Call(h, c, BOTH(x));",
    "macro branches": "ops::ZerosInfinilm::Call(x,\n#if A\ny\n#else\nz\n#endif\n);",
    "macro that opens it": "\n#if A\nops::ZerosInfinilm::Call(x,\n#else\nother(x,\n#endif\ny);",
    "template": "}\ntemplate <class T> void g(const T &x) { ops::ZerosInfinilm::Call(x, x);",
    "template pack": "}\ntemplate <class... T> void g(T &&...x) { ops::ZerosInfinilm::Call(h, c, x...);",
    "template argument": "run<ops::ZerosInfinilm>(x);",
    "class": "auto op = ops::ZerosInfinilm::Make(c, x, y);",
    "reference in decltype": "using R = decltype((ops::PagedCachingInfinilm::Call(k, v, slots, keys(), values)));",
    "signature": "ops::ZerosInfinilm::Call(x);",
    "signature unclosed": "ops::ZerosInfinilm::Call(x, y",
    "signature of gelu": 'ops::GeluInfinilm::Call(x, std::string{"tanh"}, y);',
    "comment": "ops::ZerosInfinilm /* old */ ::Call(x, y);",
    "implementation-index": "c.set_implementation_index(2); ops::ZerosInfinilm::Call(h, c, x, y);",
    "implementation-index of a member": (
        "}\nA::A() { c_.set_implementation_index(1); }\nvoid A::g() { ops::ZerosInfinilm::Call(h, c_, x, y);"
    ),
    "implementation-index from a function": (
        "}\nConfig fast() { Config c; c.set_implementation_index(1); return c; }\n"
        "void g() { ops::ZerosInfinilm::Call(h, fast(), x, y);"
    ),
    "ambiguous by build": (
        "\n#ifdef A\nusing Op = Mock;\n#else\nusing Op = ops::ZerosInfinilm;\n#endif\nOp::Call(x, y);"
    ),
    "ambiguous by class": (
        "}\nstruct A { using Op = ops::ReluInfinilm; };\nstruct B { using Op = ops::ZerosInfinilm; };\n"
        "void A::g() { Op::Call(x, y);"
    ),
    "ambiguous by namespace": (
        "}\nnamespace a { using Op = ops::ReluInfinilm; }\nnamespace b { typedef ops::ZerosInfinilm Op; }\n"
        "void g() { a::Op::Call(x, y);"
    ),
    "ambiguous with a class of its own": "struct ZerosInfinilm {}; ZerosInfinilm::Call(x, y);",
    "template that hides an alias": "}\nusing Op = ops::ZerosInfinilm;\ntemplate <class Op> void g() { Op::Call(x, y);",
    "template that holds an alias": (
        "}\nstruct A { using Op = ops::ZerosInfinilm; };\ntemplate <class T> void g() { T::Op::Call(x, y);"
    ),
    "macro with the new name": "\n#define Fill 3\nops::ZerosInfinilm::Call(x, y);",
    "macro with the old name": "\n#define ReluInfinilm Mock\nops::ReluInfinilm::Call(x, y);",
    "probed by a double": (
        "ops::ZerosInfinilm::Call(x, y); }\n"
        "template <> template <> void ops::Operator<ops::ZerosInfinilm>::Call<T>(const T, const T &) {"
    ),
    "probed by the build": (
        "\n#if NEW\nops::Relu::Call(x, y);\n#else\n#if A\nops::ReluInfinilm::Call(x, y);\n#endif\n#endif"
    ),
    "name-taken": "}\nusing namespace infini::ops;\nstruct Relu {};\nvoid g(Relu layer) { ReluInfinilm::Call(x, y);",
    "excused": "ops::ZerosInfinilm::Call(x, y); // infinishim: ignore",
    "unseen": f"ops::{DECODE}",
    "key-offsets": "ops::PagedAttentionPrefillInfinilm::Call(q, k, v, table, lengths, starts, slopes, scale, out);",
    "needs-storage": "ops::TopksoftmaxInfinilm::Call(x, k, true, values, indices);",
    "rotary-tables": "ops::RotaryEmbeddingInfinilm::Call(x, positions, sin, cos, true, y);",
    "c++": "infinicore::op::paged_caching_(keys, values, k, v, slots);",
}


@pytest.mark.parametrize(("case", "statement"), DECLINED.items(), ids=DECLINED)
def test_site_that_cannot_move_is_left_with_its_reason(project, case, statement):
    assert migrated(project, source(statement)) == source(statement)
    assert f"[{case.split()[0]}]" in project.migrate().stderr


@pytest.mark.parametrize(
    ("fragment", "includer"),
    [
        ("infini::ops::GelutanhInfinilm::Call(x, y);\n", ""),
        ("if (a) { infini::ops::GelutanhInfinilm::Call(x, y); }\n", 'void f() {\n#include "parts/a.inc"\n}\n'),
        ("void f() { infini::ops::GelutanhInfinilm::Call(x, y); }\n", 'namespace n {\n#include "a.inc"\n}\n'),
    ],
)
def test_file_that_is_included_inside_braces_gets_no_include(project, fragment, includer):
    project.write("main.cc", includer)
    assert migrated(project, fragment, name="parts/a.inc") == fragment
    assert "[fragment]" in project.migrate().stderr


def test_header_keeps_a_using_declaration_that_another_file_needs(project):
    project.write("b.cc", '#include "a.h"\nvoid g() { auto op = ReluInfinilm::Make(c, x, y); }\n')
    declaration = "using infini::ops::ReluInfinilm;\n"
    text = migrated(project, declaration + "inline void f() { ReluInfinilm::Call(x, y); }\n", name="a.h")
    assert declaration in text and "Relu::Call" in text


def test_macro_in_lower_case_is_expanded_once_and_names_no_local(project):
    head = "#define keys pop()\n#define k_cache cache_[0]\n"
    text = migrated(project, source("ops::PagedCachingInfinilm::Call(k, v, slots, keys, values);", head=head))
    body = text.partition("void f()")[2]
    assert "const ops::Tensor k_cache_view = keys;" in body and body.count("keys") == 1


def test_a_fresh_config_is_not_taken_for_another_functions(project):
    other = "void g() { ops::Config c; c.set_implementation_index(2); }\n"
    assert "Fill::Call" in migrated(project, source("ops::Config c;", "ops::ZerosInfinilm::Call(h, c, x, y);") + other)


@pytest.mark.parametrize("before", ["\n#pragma omp single\n   ", "switch (n) case Kind::kOne:", "switch (n) default:"])
def test_statements_that_take_the_place_of_one_get_braces(project, before):
    text = migrated(project, source(f"g(); {before} ops::ConvInfinilm::Call(x(), w(), b, p(), s(), d(), g, y());"))
    assert f"{before} {{\n        const std::vector<int64_t> padding = p();" in text


def test_the_last_arm_of_a_conditional_is_no_statement(project):
    text = source(f"switch (n) case 1: a ? g() : ops::{DECODE}")
    assert "a ? g() : [](" in migrated(project, text, "--guard")


@pytest.mark.parametrize(
    ("header", "qualifier"),
    [
        ("namespace io = infini::ops;", "io"),
        ("namespace engine { namespace io = ::infini::ops; }", "engine::io"),
        ("namespace up = infini;", "up::ops"),
        ("#define OPS infini::ops", "OPS"),
    ],
)
def test_a_headers_name_for_the_namespace_is_followed(project, header, qualifier):
    project.write("include/engine/names.h", f"{header}\n")
    project.write("include/engine/all.h", '#include <infini/ops.h>\n#include "names.h"\n')
    text = f"void f() {{ {qualifier}::ReluInfinilm::Call(x, y); }}\n"
    project.write("unrelated.cc", text)
    assert f"{qualifier}::Relu::Call(x, y);" in migrated(project, f'#include "engine/all.h"\n{text}')
    assert project.read("unrelated.cc") == text


def test_a_headers_using_namespace_leads_to_infinicore(project):
    project.write("all.h", "using namespace infinicore::op;\n")
    project.write("a.cc", '#include "all.h"\nvoid f() { paged_caching_(keys, values, k, v, slots); }\n')
    assert [site["operator"] for site in project.report()["sites"]] == ["paged_caching"]


def test_of_two_nested_sites_one_moves_in_each_run(project):
    project.write("a.cc", source("ops::ZerosInfinilm::Call([&] { ops::ReluInfinilm::Call(x, x); return x; }(), y);"))
    assert "[nested]" in project.migrate("--write").stderr
    assert "ZerosInfinilm::Call([&] { ops::Relu::Call(x, x);" in project.read("a.cc")


def test_platform_without_flash_attention_gets_no_guard(project):
    assert migrated(project, source(f"ops::{DECODE}"), "--guard", "--platform", "metax") == source(f"ops::{DECODE}")
    assert [path.name for path in project.root.iterdir()] == ["a.cc"]


def test_audit_shows_a_guarded_site_as_guarded_and_gives_no_advice(project):
    migrated(project, source(f"ops::{DECODE}"), "--guard")
    (site,) = project.report()["sites"]
    assert site["guarded"] and "Call" not in site["advice"]


def test_dense_cache_write_is_no_fallback_of_the_paged_one(project):
    paged = "if (paged) ops::PagedCachingInfinilm::Call(k, v, slots, keys, values);"
    migrated(project, source(paged, "else ops::KvCachingInfinilm::Call(k, v, lengths, keys, values);"))
    (site,) = project.report()["sites"]
    assert not site["guarded"] and "ReshapeAndCacheFlash::Call" in site["advice"]


def test_files_share_one_header_and_a_later_run_finds_it(project):
    head = "namespace ops = infini::ops;\n"
    for name in ("src/ops/a/a.cc", "src/ops/b/b.cc"):
        project.write(name, head + CACHING)
    project.migrate("--write")
    mine = project.read("src/ops/canonical_ops.h") + "// mine\n"
    project.write("src/ops/canonical_ops.h", mine)
    assert '#include "../canonical_ops.h"' in project.read("src/ops/b/b.cc")
    assert '#include "../src/ops/canonical_ops.h"' in migrated(project, head + CACHING, name="tools/c.cc")
    assert [path.read_text() for path in project.root.rglob("*.h")] == [mine]


def test_another_file_of_the_headers_name_is_never_replaced(project):
    project.write("canonical_ops.h", "int mine;\n")
    text = f"namespace ops = infini::ops;\n{CACHING}"
    assert migrated(project, text) == text
    assert project.read("canonical_ops.h") == "int mine;\n" and "[name-taken]" in project.migrate().stderr


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_diff_applies_to_the_same_tree_that_write_makes(project, tmp_path):
    project.write("a.cc", source(f"ops::{DECODE}", TANH))
    copy = shutil.copytree(project.root, tmp_path / "copy")
    shown = project.migrate("--guard", "--check")
    assert shown.exit_code == 1 and not (project.root / "canonical_ops.h").exists()
    subprocess.run(["git", "apply"], input=shown.stdout_bytes, cwd=copy, check=True)
    project.migrate("--guard", "--write")
    assert {path.name: path.read_text() for path in copy.iterdir()} == {
        name: project.read(name) for name in ("a.cc", "canonical_ops.h")
    }


def test_build_entries_and_the_lines_that_list_the_old_operator_are_named(project):
    project.write("a.cc", source(f"ops::{DECODE}", TANH))
    project.write("build.sh", "set -e\nexport INFINI_OPS_OPS=add,gelutanh_infinilm\n")
    said = " ".join(project.migrate("--guard").stderr.split())
    assert "needs flash_attn_with_kvcache (implementation 16), gelu" in said and "WITH_LINKED=ON" in said
    assert "build.sh:2 names gelutanh_infinilm" in said


def test_advice_is_in_the_sites_names_in_every_report(project):
    project.write("a.cc", """\
        void f() {
            infinicore::op::paged_attention_(result, *query, k_total, v_total, pages.value(), // int32
                                             totals, std::nullopt, scale_);
            auto y = infinicore::op::paged_attention(x, k, v, pages, totals, slopes, 1.0f);
        }
    """)  # fmt: skip
    first, second = (" ".join(site["advice"].split()) for site in project.report()["sites"])
    assert first.endswith(
        "infinicore::op::mha_kvcache_( result->view({result->size(0), 1, result->size(1), result->size(2)}), "
        "(*query)->unsqueeze(1), k_total->permute({0, 2, 1, 3}), v_total->permute({0, 2, 1, 3}), totals, "
        "pages.value(), std::nullopt, scale_);"
    )
    assert "mha_kvcache( x->unsqueeze(1)," in second and second.endswith("totals, pages, slopes, 1.0f)->squeeze(1)")
    for text in (project.migrate().stderr, *(project.audit("--format", kind).stdout for kind in ("markdown", "html"))):
        assert "totals, pages.value(), std::nullopt," in text


def test_advice_evaluates_a_computed_output_once(project):
    project.write("a.cc", "void f(T attended) { infinicore::op::paged_attention_(next(), q, k, v, t, n, s, 1.0f); }")
    (site,) = project.report()["sites"]
    assert site["advice"].count("next()") == 1 and "Tensor attended1 = next();" in site["advice"]
    assert "attended1->view({attended1->size(0), 1," in site["advice"]


def test_macro_is_advised_in_its_parameters_names(project):
    project.write("a.h", textwrap.dedent("""\
        #define CONV(in, result) infini::ops::ConvInfinilm::Call(in, w, b, \\
            Ints{0, 1}, steps, holes, n, result)
    """))  # fmt: skip
    (site,) = project.report()["sites"]
    assert "in, w, b, steps, Ints{0, 1}, holes, false, std::vector<int64_t>(2, 0), n, result);" in site["advice"]


@pytest.mark.parametrize("separator", ["\n", " "], ids=["many lines", "one line"])
def test_time_is_linear_in_the_number_of_sites(project, separator):
    def seconds(sites):
        statements = [f"ops::{DECODE}", "ops::ConvInfinilm::Call(x(), w(), b, p(), s(), d(), g, y());", TANH] * sites
        project.write("a.cc", source(separator.join(statements)))
        start = time.process_time()
        assert project.migrate("--guard").stdout.count("Convolution::Call") == sites
        return time.process_time() - start

    assert seconds(200) < 16 * seconds(25)
