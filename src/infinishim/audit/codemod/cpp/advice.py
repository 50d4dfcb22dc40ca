"""What to write by hand at a C++ site: statements in the site's own names, which compile and link in its place."""

import contextlib
import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from infinishim.audit.codemod.cpp.call import CppCall, read_call
from infinishim.audit.codemod.cpp.draft import Draft, call_of, successor_of
from infinishim.audit.codemod.cpp.forms import FLASH_LAYOUT, HEADERS, KEY_OFFSETS, SLOT
from infinishim.audit.codemod.cpp.layout import filled
from infinishim.audit.codemod.cpp.source import CppSource
from infinishim.audit.codemod.fixer import Declined
from infinishim.audit.model import Audit, Site
from infinishim.audit.scan.cpp import CppFinding
from infinishim.routing.catalogue import KERNELS, Entry, whereabouts

_STEP = "    "
_MARGIN = " " * 12
"""Reports indent advice, so its lines are this much shorter than a rewrite's."""
_LONGEST_CALL = 2000
"""In tokens. A longer one is advised in the parameters' names."""


def _view(shape: str, strides: str, dtype: str = "t.dtype()") -> tuple[str, ...]:
    return (
        "[](const #Tensor &t) {",
        f"    return #Tensor(const_cast<void *>(t.data()), {{{shape}}},",
        f"        {dtype}, t.device(), {{{strides}}});",
        "};",
    )


_LAMBDAS = {
    "flash_config": ("[](#Config c) {", "    c.set_implementation_index(16);", "    return c;", "};"),
    "token_major": _view(
        "t.size(0), t.size(2), t.size(1), t.size(3)", "t.stride(0), t.stride(2), t.stride(1), t.stride(3)"
    ),
    "one_token": _view("t.size(0), 1, t.size(1), t.size(2)", "t.stride(0), t.stride(0), t.stride(1), t.stride(2)"),
    "unread_scale": _view("std::size_t{1}", "std::ptrdiff_t{1}", "#DataType::kFloat32"),
}
"""The header's helpers, so that advice needs no header of ours."""

_CORE_CACHES = ("$k_cache->permute({0, 2, 1, 3})", "$v_cache->permute({0, 2, 1, 3})")
_ONE_TOKEN = "$out->view({$out->size(0), 1, $out->size(1), $out->size(2)})"
"""To InfiniCore the result of `unsqueeze` is not contiguous, and it would copy such an output there and back."""
_CORE_FORMS = {
    "paged_attention": (
        "q k_cache v_cache block_tables seq_lens alibi_slopes scale",
        "mha_kvcache",
        (_ONE_TOKEN, "$q->unsqueeze(1)", *_CORE_CACHES, "$seq_lens", "$block_tables", "$alibi_slopes", "$scale"),
    ),
    "paged_attention_prefill": (
        "q k_cache v_cache block_tables seq_lens cum_seq_lens_q alibi_slopes scale",
        "mha_varlen",
        (
            "$out", "$q", *_CORE_CACHES, "$cum_seq_lens_q", "$cu_seqlens_k", "$block_tables", "$max_seqlen_q",
            "$max_seqlen_k", "$alibi_slopes", "$scale",
        ),
    ),
}  # fmt: skip
"""For InfiniCore's functions: their parameters after `out`, the function that takes over, and its arguments."""


def advice_for(audit: Audit) -> dict[Site, str]:
    """For each C++ site that has something left to do."""
    sites = defaultdict(list)
    for site in audit.sites:
        if site.file and isinstance(site.finding, CppFinding) and not site.excused:
            sites[site.path].append(site)
    advised: dict[Site, str] = {}
    for path, found in sites.items():
        source = CppSource("\n".join(audit.scan.files[path].lines))
        advised |= {site: text for site in found if (text := advice(source, site))}
    return advised


def advice(source: CppSource, site: Site) -> str:
    """Empty if the site has nothing left to do."""
    finding = site.finding
    if not isinstance(finding, CppFinding) or finding.guarded or site.entry.twin is None:
        return ""
    first = source.token_at(finding.line, finding.column) if finding.use == "call" else None
    if site.entry.kind == "deprecated":
        return "\n".join(_for_operator(source, first, site.entry))
    return "" if finding.serves else "\n".join(_for_entry_point(source, first, site.entry))


def build_entries(operators: Iterable[str]) -> str:
    kernels = {name: KERNELS[name][0].implementation for name in operators}
    entries = (f"{name} (implementation {index})" if index else name for name, index in kernels.items())
    return f"A build that lists its operators, in INFINI_OPS_OPS or ops.json, needs {', '.join(entries)}"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        text, 108, initial_indent="// ", subsequent_indent="//   ", break_long_words=False, break_on_hyphens=False
    )


def _one_line(call: CppCall, span: range) -> str:
    """Without comments and line splices."""
    source = call.source
    return "".join(
        " " * (at > span.start and source.end(at - 1) < source.offsets[at]) + source.tokens[at] for at in span
    )


def _draft(source: CppSource, first: int | None, entry: Entry) -> Draft:
    with contextlib.suppress(Declined):
        if first is not None and (call := call_of(source, first, entry, _LONGEST_CALL)):
            draft = Draft(entry, call, "")
            draft.names |= {name: _one_line(call, argument.span) for name, argument in draft.arguments.items()}
            return draft
    return Draft(entry, None, "")


def _for_operator(source: CppSource, first: int | None, entry: Entry) -> Iterator[str]:
    draft, successor = _draft(source, first, entry), successor_of(entry)
    templates, spelled = draft.templates, " ".join(draft.templates)
    rotates = successor.name == "rotary_embedding"
    copy = [*templates[: 2 * ("handle" in draft.names)], "$input", "false", "$out"]
    copies = rotates and draft.names["input"] != draft.names["out"]
    headers = [f'"base/{name}.h"' for name in ["copy"] * copies + [successor.name]]
    headers += [f"<{header}>" for kind, header in HEADERS.items() if kind in spelled]
    yield from _comment(f"Include {', '.join(headers)}.")
    yield from _comment(f"Upstream has it for {whereabouts(successor.name)}.")
    yield from _comment(build_entries(["copy"] * copies + [successor.name]) + ".")
    if draft.form.needs:
        yield from _comment(f"It needs {draft.form.needs}.")
    if successor.name == "flash_attn_with_kvcache":
        yield "// `infinishim migrate --guard` writes it behind a test of that, and keeps the legacy call for the rest."
    for name, meaning in draft.form.given.items():
        yield from _comment(draft.spell(f"${name}: {meaning}."))
    for helper, (head, *body) in _LAMBDAS.items():
        if f"@{helper}" in spelled:
            name = draft.unused(helper)
            templates = [template.replace(f"@{helper}", name) for template in templates]
            yield from map(draft.spell, (f"const auto {name} = {head}", *body))
    named = draft.repeated(templates + copy * copies)
    if not all(map(draft.can_be_hoisted, named)):
        yield "// A tensor is a view: keep what it was made from alive through the call."
    yield from draft.declarations(named)
    if copies:
        yield from filled(draft.spell("#Copy::Call"), list(map(draft.spell, copy)), _MARGIN, _STEP)
    yield from filled(draft.callee(successor), list(map(draft.spell, templates)), _MARGIN, _STEP)


def _for_entry_point(source: CppSource, first: int | None, entry: Entry) -> Iterator[str]:
    if entry.name not in _CORE_FORMS:
        yield "// Keep this call: InfiniCore has no other function for it."
        yield f"// It leaves {entry.twin and entry.twin.class_name} when InfiniCore's own adapter does."
        return
    parameters, function, templates = _CORE_FORMS[entry.name]
    names = {name: name for name in ("out", *parameters.split())}
    operands = {name: name for name in names}
    call = None
    with contextlib.suppress(Declined):
        if first is not None:
            call = read_call(source, first, (len(names), len(names) - 1), _LONGEST_CALL)
            for name, argument in zip(reversed(operands), reversed(call.arguments), strict=False):
                names[name] = text = _one_line(call, argument.span)
                operands[name] = text if _is_postfix(call, argument.span) else f"({text})"
    returns = call is not None and len(call.arguments) < len(names)
    yield f'// Include "infinicore/ops/{function}.hpp".'
    yield from _comment(f"It needs {FLASH_LAYOUT}. Keys and values need one size, of at most 256.")
    yield '// Build InfiniCore with --aten=y and --flash-attn. InfiniLM\'s backend "flash-attn" already calls it.'
    yield from _comment("On Ascend and QY each call copies caches that are views, so allocate them token-major there.")
    if call and not returns and _ONE_TOKEN in templates and not call.is_inert(call.arguments[0]):
        locals_ = (f"attended{number or ''}" for number in itertools.count())
        operands["out"] = next(name for name in locals_ if not source.is_taken(name, call.first))
        yield f"const infinicore::Tensor {operands['out']} = {names['out']};"
    if function == "mha_varlen":
        offsets = KEY_OFFSETS.replace("$seq_lens", names["seq_lens"])
        yield from _comment(f"cu_seqlens_k: {offsets}. InfiniLM has it as attn_metadata.cu_seqlens.")
        yield from _comment("max_seqlen_q, max_seqlen_k: bounds on any sequence's new tokens, and on all its tokens.")

    def spelled(slot: re.Match[str]) -> str:
        return (operands if slot.string.startswith("->", slot.end()) else names).get(slot[1], slot[1])

    arguments = [SLOT.sub(spelled, template) for template in templates[returns:]]
    ending = "->squeeze(1)" * (function == "mha_kvcache") if returns else ";"
    yield from filled(f"infinicore::op::{function}{'' if returns else '_'}", arguments, _MARGIN, _STEP, ending)


def _is_postfix(call: CppCall, span: range) -> bool:
    """Whether `->` after it applies to all of it."""
    at = span.start
    while at < span.stop:
        token = call.source.tokens[at]
        if not (token.isidentifier() or token in (".", "->", "::", "(", "[", "{")):
            return False
        at = max(call.source.partner.get(at, at), at) + 1
    return True
