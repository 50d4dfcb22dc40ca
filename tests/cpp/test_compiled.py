"""Rewrites and advice are compiled, linked and run against a simulator that, like InfiniOps, only declares `Call`."""

import functools
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from infinishim.routing.catalogue import ENTRIES
from support.cpp import compile_program, library, needs_compiler, run_traced

pytestmark = needs_compiler

SAMPLES = Path(__file__).parent / "samples"
SOURCE = (SAMPLES / "operators.cc").read_text()
OPTIONS = (f"-I{SAMPLES}", "-Wall", "-Wextra", "-Werror", "-Wno-unused-variable", "-Wno-missing-field-initializers")
LEGACY = {entry.class_name for entry in ENTRIES if entry.kind == "deprecated"}

KEY_OFFSETS = "const Buffer sums{{3}, kInt, {0, 5, 8}};"
GIVEN = {
    "paged_attention_prefill_infinilm": f"{KEY_OFFSETS} const Tensor cu_seqlens_k = sums.tensor();",
    "paged_attention_prefill": f"""{KEY_OFFSETS} const infinicore::Tensor cu_seqlens_k{{sums}};
        const int max_seqlen_q = 1, max_seqlen_k = 5;""",
    "kv_caching_infinilm": """const Buffer places{{2}, kLong, {3, 5}};
        const Tensor k_rows{k.tensor().data(), {2, 2, 2}, kFloat, k.tensor().device(), {4, 2, 1}};
        const Tensor v_rows{v.tensor().data(), {2, 2, 2}, kFloat, k.tensor().device(), {4, 2, 1}};
        const Tensor slots = places.tensor();""",
    "rotary_embedding_infinilm": """const Buffer joined{{2, 4}, kFloat, {0.5, 0.6, 0.1, 0.2, 0.7, 0.8, 0.3, 0.4}};
        const Tensor cos_sin = joined.tensor();""",
    "top_k_top_p_sample_infinilm": """const Buffer ks{{4}, kInt, {9, 9, 9, 9}}, ps{{4}, kFloat, {1, 1, 1, 1}};
        const Tensor row_k = ks.tensor(), row_p = ps.tensor();""",
    "random_sample_infinilm": """const Buffer one{{1}, kInt, std::vector{1.0}}, all{{1}, kFloat, std::vector{1.0}};
        const Tensor scaled_logits{row.tensor().data(), {1, 50}, kFloat, row.tensor().device(), {50, 1}};
        const Tensor row_k = one.tensor(), row_p = all.tensor(), token = best.tensor();
        const std::optional<int64_t> draw{7};""",
    "topksoftmax_infinilm": """const Buffer scratch{{4, TOP_K}, kInt};
        const ops::Tensor token_expert_indices = scratch.tensor();""",
}
"""What the advice asks its reader to supply."""


@functools.cache
def core():
    return compile_program(library() / "core.so", SAMPLES / "core.cc", "-shared", "-fPIC")


def built(folder, *options):
    program = compile_program(folder / "program", folder / "operators.cc", core(), *OPTIONS, *options)
    return run_traced(program)


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    folder = tmp_path_factory.mktemp("before")
    (folder / "operators.cc").write_text(SOURCE)
    printed, called = built(folder, "-DWITH_MISFITS")
    assert set(called) == LEGACY
    return printed, Counter(called)


@pytest.fixture
def project(project):
    project.write("operators.cc", SOURCE)
    return project


def test_rewritten_program_prints_the_same_and_takes_flash_attention_where_it_fits(project, before):
    assert project.migrate("--guard", "--write").exit_code == 0
    printed, called = built(project.root, "-DWITH_MISFITS")
    assert printed == before[0]
    assert {name: count for name, count in Counter(called).items() if name in LEGACY or "Flash" in name} == {
        "FlashAttnWithKvcache": 4, "PagedAttentionInfinilm": 7, "ReshapeAndCacheFlash": 3,
        "PagedAttentionPrefillInfinilm": 2, "RotaryEmbeddingInfinilm": 3, "KvCachingInfinilm": 1,
        "TopKTopPSampleInfinilm": 1, "RandomSampleInfinilm": 1, "TopksoftmaxInfinilm": 1,
    }  # fmt: skip
    assert len(called) == before[1].total()
    second = project.migrate("--guard", "--check")
    assert (second.exit_code, second.stdout) == (0, "")


def test_advice_for_every_operator_links_and_prints_the_same(project, before):
    lines = SOURCE.replace("using Gate = ops::SiluAndMulInfinilm;", "").splitlines()
    sites = project.report()["sites"]
    headers = set()
    for site in sorted(sites, key=lambda site: -site["line"]):
        first = site["line"] - 1
        last = next(at for at in range(first, len(lines)) if lines[at].endswith(";"))
        advice = site["advice"]
        if "keep what it was made from alive" in advice:
            advice = re.sub(r"(const \S+ \w+ = )(Buffer\(.*\))\.tensor", r"const auto kept = \2; \1kept.tensor", advice)
        headers.update(re.findall(r'"[\w/.]+"|<\w+>(?=[,.])', advice.partition("\n")[0]))
        given = GIVEN.get(site["operator"], "").replace("TOP_K", "it->count" if "it->" in advice else "2")
        lines[first : last + 1] = ["{", given, advice, "}"]
    lines = [f"#include {header}" for header in sorted(headers)] + [line for line in lines if "_infinilm.h" not in line]
    project.write("operators.cc", "\n".join(lines).encode())
    printed, called = built(project.root)
    assert len(printed.splitlines()) > 30 and before[0].startswith(printed)
    assert LEGACY.isdisjoint(called)


def test_guarded_call_links_without_flash_attention_when_told_to(project, tmp_path):
    project.write("a.cc", """\
        #include "base/paged_attention_infinilm.h"
        using T = const infini::ops::Tensor &;
        void decode(T q, T k, T v, T table, T lengths, T out) {
            infini::ops::PagedAttentionInfinilm::Call(q, k, v, table, lengths, std::nullopt, 1.0f, out);
        }
        void as_a_value(T q, T k, T v, T table, T lengths, T out) {
            return infini::ops::PagedAttentionInfinilm::Call(q, k, v, table, lengths, std::nullopt, 1, out);
        }
        int main() {}
    """)  # fmt: skip
    project.migrate("--guard", "--write")
    program = compile_program(tmp_path / "a", project.root / "a.cc", "-DCANONICAL_OPS_NO_FLASH_ATTENTION")
    assert "FlashAttnWithKvcache::Call" in project.read("a.cc")
    assert b"PagedAttentionInfinilm" in program.read_bytes() and b"FlashAttnWithKvcache" not in program.read_bytes()


def test_rewrite_among_the_projects_own_names_prints_the_same(project, tmp_path):
    project.write("a.cc", """\
        #include <cstdio>
        #include <string>
        #include "buffer.h"
        #include "infini/ops.h"
        using T = const infini::ops::Tensor &;
        namespace ops { using infini::ops::GeluInfinilm; }
        namespace app {
        using namespace infini::ops;
        namespace infini {}
        void bare(T x) { ReluInfinilm::Call(x, x); }
        }
        struct A { using Op = infini::ops::SigmoidInfinilm; static void run(T x) { Op::Call(x, x); } };
        struct B { using Op = infini::ops::GelutanhInfinilm; static void run(T x) { Op::Call(x, x); } };
        int main() {
            const simulator::Buffer x({4}, infini::ops::DataType::kFloat32, 1);
            std::string mode = "none";
            app::bare(x.tensor()), A::run(x.tensor()), B::run(x.tensor());
            ops::GeluInfinilm::Call(x.tensor(), std::move(mode), x.tensor());
            std::printf("%s %g", mode.c_str(), simulator::get(x.tensor(), 0));
        }
    """)  # fmt: skip
    printed, _ = run_traced(compile_program(tmp_path / "a", project.root / "a.cc"))
    project.migrate("--write")
    after = run_traced(compile_program(tmp_path / "a", project.root / "a.cc"))
    assert after == (printed, ["Relu", "Sigmoid", "Gelu", "Gelu"]) and printed.startswith("none 0.")


def test_simulator_refuses_to_link_an_argument_that_is_only_convertible(tmp_path, capfd):
    source = (
        '#include "base/gelu.h"\nvoid f(infini::ops::Tensor x) { infini::ops::Gelu::Call(x, "tanh", x); } int main() {}'
    )
    (tmp_path / "a.cc").write_text(source)
    with pytest.raises(subprocess.CalledProcessError):
        compile_program(tmp_path / "a", tmp_path / "a.cc")
    assert re.search("undefined (reference|symbol)", capfd.readouterr().err, re.IGNORECASE)
