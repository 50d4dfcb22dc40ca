"""In each source, `=> operator` marks a line that holds a site. No other line may."""

import random
import re
import textwrap
import time

import pytest

from infinishim.audit.scan.cpp import CppScan
from infinishim.audit.scan.cpp_lexer import tokenize
from infinishim.routing.catalogue import ENTRIES

PYTHON = {
    "imports": """
        import infini.ops
        import infini.ops as o
        from infini import ops as p
        from infini.ops import relu_infinilm, gelu_infinilm as g
        infini.ops.zeros_infinilm(x, y)  # => zeros_infinilm
        o.conv_infinilm(  # => conv_infinilm
            x,
        )
        p.sigmoid_infinilm(x, y)  # => sigmoid_infinilm
        relu_infinilm(x, y)  # => relu_infinilm
        g(x, "", y)  # => gelu_infinilm
        o.relu(x, y)
    """,
    "star": """
        from infini.ops import *
        from infinicore import *
        relu_infinilm(x, y)  # => relu_infinilm
        mha_varlen(q)  # => mha_varlen
        nn.functional.rope(x)  # => rope
        rope(x)
    """,
    "the shim's paths": """
        from infinishim.compat.infini import ops
        from infinishim.compat import infinicore
        import infinishim.legacy
        ops.relu_infinilm(x, y)  # => relu_infinilm
        infinicore.kv_caching(x)  # => kv_caching
        infinishim.legacy.zeros_infinilm(x, y)  # => zeros_infinilm
    """,
    "entry points": """
        import infinicore
        import infinicore.nn.functional as F
        from infinicore.ops.paged_caching import paged_caching
        F.random_sample(x)  # => random_sample
        infinicore.nn.functional.rope(x)  # => rope
        infinicore.ops.mha_kvcache.mha_kvcache(x)  # => mha_kvcache
        paged_caching(x)  # => paged_caching
        F.causal_conv1d(x)
        model.rope(x)
    """,
    "aliases": """
        import importlib, infini.ops
        module = infini.ops
        act, other = module.relu_infinilm, print
        again = act
        again(x, y)  # => relu_infinilm
        other(x)
        exported = module.zeros_infinilm  # => zeros_infinilm
        importlib.import_module("infini.ops").gelu_infinilm(x)  # => gelu_infinilm
        act = print
        act(x)
        class Layer:
            def forward(self):
                self.ops.sigmoid_infinilm(x, y)  # => sigmoid_infinilm
                self.conv(x)  # => conv_infinilm
            def __init__(self):
                self.ops, self.conv = module, module.conv_infinilm
    """,
    "values, classes and getattr": """
        from infini import ops
        table = {"a": ops.relu_infinilm}  # => relu_infinilm
        run(ops.gelu_infinilm, x)  # => gelu_infinilm
        op = ops.PagedAttentionInfinilm(q)  # => paged_attention_infinilm
        op(q)
        ops.ZerosInfinilm.clear_cache()  # => zeros_infinilm
        getattr(ops, "conv_infinilm")(x)  # => conv_infinilm
        getattr(ops, name)(x)
        def f(act=ops.sigmoid_infinilm): pass  # => sigmoid_infinilm
    """,
    "optional import": """
        try:
            from infini.ops import relu_infinilm
        except ImportError:
            relu_infinilm = None
        def load():
            global ops
            from infini import ops
        def f():
            relu_infinilm(x, y)  # => relu_infinilm
            ops.zeros_infinilm(x, y)  # => zeros_infinilm
    """,
    "namesakes": '''
        from infini import ops
        from infini.ops import gelu_infinilm, zeros_infinilm
        from elsewhere import conv_infinilm
        def relu_infinilm(x): "ops.relu_infinilm(x)"
        relu_infinilm(x)  # ops.relu_infinilm(x)
        conv_infinilm(x)
        def zeros_infinilm(x): pass
        zeros_infinilm(x)
        def f(ops, gelu_infinilm):
            ops.relu_infinilm(x)
            gelu_infinilm(x)
        [ops.relu_infinilm(x) for ops in backends]
        class Backend:
            def gelu_infinilm(self, x):
                gelu_infinilm(x)  # => gelu_infinilm
        text = """
        ops.relu_infinilm(x)
        """
    ''',
}

CPP = {
    "calls": """
        namespace infinicore::op::paged_attention_impl::infiniops {
        void run(Plan *plan) {
            infini::ops::PagedAttentionInfinilm::Call(handle, config, q);  // => paged_attention_infinilm
            auto op = ::infini::ops::ReluInfinilm::Make(x);  // => relu_infinilm
            infini::ops::  // => topksoftmax_infinilm
                TopksoftmaxInfinilm
                ::Call(x);
            if (n > 1'000) return infini::ops::ZerosInfinilm::Call(x);  // => zeros_infinilm
            infini::ops::Operator<infini::ops::GeluInfinilm>::Call(x);  // => gelu_infinilm
            dispatch<infini::ops::ConvInfinilm>(x);  // => conv_infinilm
            infini::ops::FlashAttnWithKvcache::Call(q);
            mock::ReluInfinilm::Call(x);
        }
        }
        #define RUN infini::ops::SigmoidInfinilm::Call(x)  // => sigmoid_infinilm
    """,
    "aliases": """
        namespace io = infini::ops;
        using Decode = io::PagedAttentionInfinilm;
        typedef infini::ops::ReluInfinilm Act;
        using Exported = infini::ops::ZerosInfinilm;  // => zeros_infinilm
        using infini::ops::GeluInfinilm;
        void f() {
            Decode::Call(q);  // => paged_attention_infinilm
            Act::Make(x);  // => relu_infinilm
            GeluInfinilm::Call(x);  // => gelu_infinilm
            using Op = io::ConvInfinilm;
            Op::Call(x);  // => conv_infinilm
        }
        void g() {
            using Op = io::Convolution;
            Op::Call(x);
            using namespace infini::ops;
            SigmoidInfinilm::Call(x);  // => sigmoid_infinilm
        }
    """,
    "entry points": """
        namespace infinilm::layers {
        Tensor Attention::forward(Tensor q) {
            infinicore::op::paged_caching_(k_cache, v_cache, k, v, slots);  // => paged_caching
            auto out = op::mha_varlen(q);  // => mha_varlen
            infinicore::op::KVCaching::execute(k);  // => kv_caching
            m.def("rope", &infinicore::op::rope);  // => rope
            infinicore::op::paged_attention_mla_(q);
            op::paged_attention::nvidia::Descriptor::create(q);
            rope(q); this->rope_(q); rope_->forward(q); other::random_sample(q);
            using namespace infinicore::op;
            return random_sample(q);  // => random_sample
        }
        }
    """,
    "an operator's own source": """
        namespace infini::ops {
        class ReluInfinilm;
        class [[deprecated("Use `Relu`")]] ReluInfinilm : public Operator<ReluInfinilm> {
         public:
          ReluInfinilm(const Tensor input, Tensor out) : size_{input.numel()} {}
          virtual ~ReluInfinilm() = default;
        };
        template <class Backend>
        class CudaReluInfinilm : public ReluInfinilm {
          using ReluInfinilm::ReluInfinilm;
          CudaReluInfinilm(Tensor x) : ReluInfinilm{x, x}, y_(0) { ZerosInfinilm::Call(x); }  // => zeros_infinilm
        };
        template <>
        class Operator<ReluInfinilm, Device::Type::kNvidia> : public CudaReluInfinilm<Runtime> {};
        template class Operator<ReluInfinilm>;
        void Operator<ReluInfinilm, Device::Type::kCpu>::operator()(Tensor x) const {}
        ReluInfinilm::ReluInfinilm(Tensor x) {}
        void ReluInfinilm::Call(Tensor x) {}
        }
    """,
    "an entry point's own source": """
        namespace infinicore::op {
        INFINICORE_GRAPH_OP_CLASS(PagedAttention, Tensor);
        Tensor paged_attention(Tensor q);
        void PagedAttention::execute(Tensor q) { RECORD(PagedAttention, q); }
        void paged_attention_(Tensor out, Tensor q) { PagedAttention::execute(out, q); }
        #ifdef FAST
        Tensor paged_attention(Tensor q, int n) {
        #else
        Tensor paged_attention(Tensor q) {
        #endif
            paged_attention_(out, q);
        }
        void rope_(Tensor x);
        void fused(Tensor q) { rope_(q); }  // => rope
        }
        void infinicore::op::kv_caching_(Tensor k) { KVCaching::execute(k); }
    """,
    "braces in a head, and operators before a name": """
        namespace infinicore::op {
        PagedAttention::PagedAttention(Tensor q) : a_{1}, b_{2} { paged_attention_(q); }
        Tensor &rope(Tensor q, Shape shape = {}) { rope_(q); }
        Tensor fused(Tensor q) { return q * rope(q); }  // => rope
        }
        class Cuda : public ReluInfinilm { using ReluInfinilm::ReluInfinilm; };
        void f() { ReluInfinilm::Call(x); }  // => relu_infinilm
        struct Mine : infini::ops::ReluInfinilm {};  // => relu_infinilm
        void g() { infinicore::op::PagedAttention planned(out, q); }  // => paged_attention
    """,
    "code that is switched off": """
        #if 0  // old
        #include "base/relu_infinilm.h"
        #ifdef FAST
        #else
        void f() { ReluInfinilm::Call(x);
        #endif
        #elif 0
        void f() { ReluInfinilm::Call(x);
        #else
        void f() { GeluInfinilm::Call(x);  // => gelu_infinilm
        #endif
        #if 0 || FAST
            ZerosInfinilm::Call(x);  // => zeros_infinilm
        #endif
        }
    """,
    "comments and strings": r"""
        // infini::ops::ReluInfinilm::Call(x); \
           infini::ops::ReluInfinilm::Call(x);
        /* infini::ops::ReluInfinilm::Call(x);
           op::rope_(x); */
        #error don't
        auto a = "\" infini::ops::ReluInfinilm::Call(x)", b = R"x(
            )" infini::ops::ReluInfinilm::Call(x);
        )x";
        void f() { g('"', "//", '\''); infini::ops::GeluInfinilm::Call(x); }  // => gelu_infinilm
    """,
}


def marked(source):
    lines = enumerate(source.split("\n"), 1)
    return [(number, name) for number, line in lines for name in re.findall(r"=> (\w+)", line)]


@pytest.mark.parametrize(
    ("name", "source"),
    [("a.py", source) for source in PYTHON.values()] + [("a.cc", source) for source in CPP.values()],
    ids=[*(f"python {case}" for case in PYTHON), *(f"c++ {case}" for case in CPP)],
)
def test_the_marked_lines_are_the_sites(project, name, source):
    project.write(name, source)
    assert project.sites("line", "operator") == marked(source)


@pytest.mark.parametrize("entry", [each for each in ENTRIES if each.kind != "current"], ids=lambda each: each.name)
def test_every_legacy_operator_is_found_in_both_languages(project, entry):
    in_cpp = f"infini::ops::{entry.class_name}::Call" if entry.kind == "deprecated" else f"op::{entry.name}_"
    project.write("a.cu", f"void f() {{ {in_cpp}(x); }}")
    project.write("b.py", f"import {entry.module}\n{entry.qualified}(x)")
    status = "unseen" if entry.replacement else "no-replacement"
    assert project.sites("operator", "kind", "status") == [(entry.name, entry.kind, status)] * 2


def test_includes_and_imports_are_listed_apart_from_sites(project):
    project.write("a.h", '#include <vector>\n#include "base/relu_infinilm.h"\n#include <infinicore/ops/rope.hpp>')
    project.write("b.py", "import os\nfrom infini.ops import relu_infinilm\n")
    report = project.report()
    assert report["sites"] == []
    assert [(each["path"], each["line"]) for each in report["includes"]] == [("a.h", 2), ("a.h", 3), ("b.py", 2)]


def test_a_call_that_cannot_be_traced_gets_a_notice(project):
    project.write("a.py", "from .backend import ops\nops.relu_infinilm(x, y)\n")
    assert project.report()["notices"] == ["a.py:2: relu_infinilm is not traced to infini.ops; not counted"]


def test_lexer_keeps_offsets_and_the_scan_survives_mangled_source():
    rng = random.Random(0)
    sources = [textwrap.dedent(source) for source in CPP.values()]
    scraps = [*"\"'\\\n#{}()<>;:=/*", 'R"(', "/*", "::", "using ", "typedef ", "namespace ", "#else\n", "é", "class "]
    for _ in range(1000):
        text = rng.choice(sources)
        for _ in range(rng.randint(1, 12)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice([*scraps, ""]) + text[at + rng.choice([0, 0, 1, 9, 80]) :]
        tokens, offsets, comments = tokenize(text)
        pieces = sorted([*zip(offsets, tokens, strict=True), *comments])
        assert all(text.startswith(token, offset) for offset, token in pieces if token[0] != "#"), text
        assert re.sub(r"[\s\\]", "", "".join(token for _, token in pieces)) == re.sub(r"[\s\\]", "", text), text
        assert all(1 <= site.line <= site.last_line <= text.count("\n") + 1 for site in CppScan(text).findings.sites)


@pytest.mark.parametrize("piece", ['"\\', "/* ", 'R"(', "{", "a::", "using a ", "//\\\n", "op::rope(", "namespace a {"])
def test_scan_time_is_linear_in_unbalanced_source(piece):
    def seconds(repeats):
        began = time.thread_time()
        CppScan(piece * repeats)
        return time.thread_time() - began

    repeats = 500 if "rope" in piece else 5000
    assert seconds(4 * repeats) < 9 * seconds(repeats) + 0.3
