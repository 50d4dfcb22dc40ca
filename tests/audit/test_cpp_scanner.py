"""What the C++ scanner says beyond where the sites are: guards, and what it may have missed."""

import pytest

from infinishim.audit.scan.cpp import CppScan, may_hold_a_site

OLD = "infini::ops::PagedAttentionInfinilm::Call(h, c, q, {1, 2});"
NEW = "infini::ops::FlashAttnWithKvcache::Call(h, c, q);"


@pytest.mark.parametrize(
    ("body", "guarded"),
    [
        ("if (fits(q)) { NEW } else { OLD }", [True]),
        ("if (!fits(q)) OLD else NEW", [True]),
        ("if (fits(q)) { NEW return; } log(); OLD", [True]),
        ("if (!fits(q)) return OLD NEW", [True]),
        ("if (a) { NEW } else if (b) { x(); } else { for (;;) { OLD } } OLD", [True, False]),
        ("[](auto &q) { if constexpr (fits(q)) { NEW } else { OLD } }(f(q));", [True]),
        ("#if A\nif (fits(q)) { NEW } else\n#endif\n{ OLD } OLD", [True, False]),
        ("using Op = infini::ops::FlashAttnWithKvcache; if (a) Op::Call(q); else OLD", [True]),
        ("NEW OLD", [False]),
        ("if (check) { NEW } OLD", [False]),
        ("if (check) { NEW if (bad) return; } OLD", [False]),
        ("if (a) { NEW OLD }", [False]),
        ("if (a) { infini::ops::Relu::Call(x); } else { OLD }", [False]),
        ("if (a) { NEW return; } } void g() { OLD", [False]),
    ],
)
def test_a_call_is_guarded_only_if_it_runs_in_place_of_its_replacement(body, guarded):
    source = f"void f() {{\n{body}\n}}".replace("OLD", OLD).replace("NEW", NEW)
    assert [site.guarded for site in CppScan(source).findings.sites] == guarded


@pytest.mark.parametrize(
    "source",
    [
        "#define RUN(op) infini::ops::op##Infinilm::Call(h, c, x)",
        "void f() { CAT(Relu, Infinilm)::Call(x); }",
        "void f() { infini::ops::ReluInf\\\ninilm::Call(x); }",
        "void f() { infini::ops::BrandNewInfinilm::Call(x); }",
        'void *call = dlsym(library, "_ZN6infini3ops8OperatorINS0_12ReluInfinilmE4CallEv");',
        'void f() { module.attr("relu_infinilm")(x, y); }',
        f"/* never closed\nvoid f() {{ {OLD} }}",
        f'auto text = R"(never closed\nvoid f() {{ {OLD} }}',
        f"#if 0\nvoid f() {{ {OLD} }}",
        "void f() { paged_attention_(out, q); }",
        "void f() { core::paged_caching_(k, v); }",
        "void f() { CALL(kv_caching_, k, v); }",
        "void f() { core::paged_attention(q, k); }",
        'void f() { module.attr("paged_attention")(q, k); }',
        'auto source = R"(void f() { infini::ops::ReluInfinilm::Call(x); })";',
    ],
)
def test_what_may_hide_a_call_is_named_by_its_line(source):
    assert may_hold_a_site(source.encode())
    findings = CppScan(f"\n{source}").findings
    assert not findings.sites and [doubt.line for doubt in findings.doubts] == [2]


@pytest.mark.parametrize(
    "source",
    [
        'void f() { log("ReluInfinilm failed"); Infinilm::Model model; InfinilmModel other; }',
        "namespace Infinilm { void paged_attention_(int); void f() { paged_attention_(1); } }",
        "Layer::Layer(int rope) : rope_(rope) { CHECK(rope); rope_->forward(x); }",
        "#define RUN(op) op##Infinilm::Call(x)  // infinishim: ignore",
    ],
)
def test_look_alikes_raise_no_doubt(source):
    assert CppScan(source).findings.doubts == []
