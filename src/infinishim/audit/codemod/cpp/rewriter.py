"""Decide which C++ sites can move, and make their edits."""

import bisect
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from infinishim.audit.build_lists import build_lists
from infinishim.audit.codemod.change import NewFile
from infinishim.audit.codemod.cpp import header
from infinishim.audit.codemod.cpp.advice import advice, build_entries
from infinishim.audit.codemod.cpp.call import CppCall
from infinishim.audit.codemod.cpp.doubts import Definitions, Doubts
from infinishim.audit.codemod.cpp.draft import Draft, call_of
from infinishim.audit.codemod.cpp.forms import HEADERS
from infinishim.audit.codemod.cpp.includes import Includes
from infinishim.audit.codemod.cpp.source import MEMBER_ACCESS, CppSource
from infinishim.audit.codemod.cpp.statements import Replacement
from infinishim.audit.codemod.cpp.storage import Plans
from infinishim.audit.codemod.fixer import Declined, decline
from infinishim.audit.codemod.outcome import Edit, Options, Outcome
from infinishim.audit.evidence import reasons_of
from infinishim.audit.join import TOO_MANY_LAYOUTS
from infinishim.audit.model import Audit, Site, shown
from infinishim.audit.scan import File
from infinishim.audit.scan.cpp import CppFinding
from infinishim.audit.scan.cpp_headers import text_of
from infinishim.audit.scan.languages import CPP
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import Entry

_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".c++", ".cu", ".hip", ".maca", ".mu", ".mlu", ".xpu")
_INCLUDE = re.compile(r"#[ \t]*include")
_DECODE = "paged_attention_infinilm"
_BY_HAND = {
    "paged_attention_prefill_infinilm": Reason(
        "key-offsets",
        "the call has the keys' lengths; needs their offsets, a new tensor",
        "build them with the lengths",
    ),
    "rotary_embedding_infinilm": Reason(
        "rotary-tables", "the call has two tables; needs them joined in a new tensor", "join them where they are built"
    ),
    "top_k_top_p_sample_infinilm": Reason(
        "needs-storage", "k and p may be shared or left out; needs one of each for every row", "allocate them"
    ),
    "kv_caching_infinilm": Reason(
        "needs-storage", "the call has the past lengths; needs each token's slot, in a new tensor", "compute the slots"
    ),
    "random_sample_infinilm": Reason(
        "needs-storage", "the call has numbers; needs tensors of them, and draws other tokens", "rewrite it by hand"
    ),
}


class CppRewriter:
    """Of one audit's files, which share a header."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.header_users: set[str] = set()

    @cached_property
    def header(self) -> header.Header:
        return header.Header(self._audit)

    @cached_property
    def borrowers(self) -> dict[Entry, set[str]]:
        """The files that use each operator and get its header through another."""
        found: dict[Entry, set[str]] = {}
        for file in self._audit.scan.files.values():
            for entry in {finding.entry for finding in file.findings.sites if not file.is_python}:
                if not any(f"{entry.name}.h" in mention.text for mention in file.findings.includes):
                    found.setdefault(entry, set()).add(file.path)
        return found

    @cached_property
    def users(self) -> dict[Entry, set[str]]:
        found: dict[Entry, set[str]] = {}
        for site in self._audit.sites:
            found.setdefault(site.entry, set()).add(site.path)
        return found

    @cached_property
    def definitions(self) -> Definitions:
        return Definitions(self._texts())

    def _texts(self) -> Iterator[str]:
        return (text_of(path) for path in self._audit.scan.paths if path.lower().endswith(CPP))

    @cached_property
    def fragments(self) -> set[str]:
        """The names of the files that some other includes inside braces, where no `#include` can be added."""
        sources = (CppSource(text) for text in self._texts() if _INCLUDE.search(text.partition("{")[2]))
        return {name for source in sources for name in Includes(source).in_braces()}

    def new_files(self, changed: Iterable[str]) -> dict[str, NewFile]:
        """Those that the files which do change need."""
        if self.header_users.isdisjoint(changed) or not self.header.is_new:
            return {}
        return {self.header.path: NewFile(header.contents())}

    def build_notices(self, outcomes: Iterable[Outcome]) -> list[str]:
        """What the rewritten C++ needs of the build of InfiniOps, and which lines of build files say otherwise."""
        sites = [each.site for each in outcomes if not each.reasons and isinstance(each.site.finding, CppFinding)]
        moved = {site.entry for site in sites}
        if not moved:
            return []
        entries = build_entries(sorted({str(entry.successor) for entry in moved}))
        return [f"The rewritten C++ needs InfiniOps 21b07ebc or later. {entries}"] + [
            f"{shown(each.path, self._audit.root)}:{each.line} names {each.entry.name}; "
            f"see whether it should name {each.entry.successor} too"
            for each in build_lists(self._audit.scan)
            if each.entry in moved
        ]

    def __call__(self, file: File, text: str, sites: list[Site], options: Options) -> tuple[list[Edit], list[Outcome]]:
        rewrite, outcomes = _FileRewrite(self, file, CppSource(text), options), []
        for site in sorted(sites, key=lambda site: (site.line, site.finding.column if site.finding else 0)):
            try:
                outcomes.append(rewrite.site(site))
            except Declined as declined:
                outcomes.append(Outcome(site, declined.reasons, advice(rewrite.source, site)))
        return rewrite.edits(), outcomes


class _FileRewrite:
    def __init__(self, tree: CppRewriter, file: File, source: CppSource, options: Options) -> None:
        self.source, self._tree, self._file, self._options = source, tree, file, options
        self._is_header = os.path.splitext(file.path)[1].lower() not in _COMPILED
        self._includes, self._plans = Includes(source), Plans(source)
        self._doubts = Doubts(source, self._includes, tree.definitions)
        self._edits: list[Edit] = []
        findings = [finding for finding in file.findings.sites if finding.entry.kind == "deprecated"]
        self._starts = sorted(source.token_at(finding.line, finding.column) for finding in findings)
        self._lines = sorted(finding.line for finding in findings if finding.entry.name == _DECODE)

    def edits(self) -> list[Edit]:
        if not self._edits:
            return []
        lent, shared = map(self._elsewhere, (self._tree.borrowers, self._tree.users))
        return [*self._includes.edits(lent, shared), *dict.fromkeys(self._edits)]

    def _elsewhere(self, files: dict[Entry, set[str]]) -> set[Entry]:
        """The operators that have a file which may include this one."""
        return {entry for entry, paths in files.items() if self._is_header and paths - {self._file.path}}

    def site(self, site: Site) -> Outcome:
        """Raises `Declined`, and then changes nothing."""
        entry = site.entry
        call = self._call(site)
        self._doubts.check(call, entry)
        draft = Draft(entry, call, header.NAMESPACE, self._tree.definitions.namespaces)
        self._check_arguments(draft, call)
        guard = entry.name == _DECODE and self._options.guard
        if entry.name == _DECODE and not guard:
            self._check_evidence(site)
        elif not guard and (refusals := reasons_of(site.refused)):
            raise Declined(*refusals)
        spelled = " ".join(draft.templates)
        headers = [self._tree.header.spelled_in(self._file.path)] * ("@" in spelled)
        headers += [f"<{name}>" for kind, name in HEADERS.items() if kind in spelled]
        before = []
        if draft.form.given:
            scratch = self._plans.scratch(draft, call)
            self._edits.append(scratch.member)
            before.append(scratch.check)
        start, end, text = Replacement(draft, call, guard).edit(before)
        self._edits.append(Edit(start, end, " " * (self.source.text[start - 1] == text[0] == ":") + text))
        if "@" in spelled:
            self._tree.header_users.add(self._file.path)
        self._includes.follow(entry, call.callee, headers, keeps_legacy=guard)
        return Outcome(site, note=_review(draft, guard), replacement=f"{entry.successor}, where it fits" * guard)

    def _call(self, site: Site) -> CppCall:
        source, finding, entry = self.source, site.finding, site.entry
        assert isinstance(finding, CppFinding)
        if entry.twin is None:
            raise decline("c++", "it is InfiniCore's FlashAttention already", "")
        if entry.kind != "deprecated":
            raise decline("c++", "it calls InfiniCore, whose own adapters are what `migrate` rewrites", "")
        if finding.guarded:
            raise decline("guarded", "it is the fallback of a canonical call", "remove it once every layout fits")
        first = source.token_at(finding.line, finding.column)
        if source.directive_at(first):
            raise decline("macro", "it stands in a macro's definition; needs the types of its arguments")
        if finding.use != "call":
            if source.token(first - 1) in ("<", ","):
                raise decline("template", "the operator is a template's argument; needs to be named at its call")
            raise decline("reference", "the operator is named here and called elsewhere", "call it by its own name")
        if entry.name in _BY_HAND:
            raise Declined(_BY_HAND[entry.name])
        opening = next(at for at in range(first, len(source.tokens)) if source.tokens[at] == "(")
        following = bisect.bisect(self._starts, first)
        if self._starts[following : following + 1] and self._starts[following] < source.partner.get(opening, 0):
            raise decline("nested", "another legacy site stands inside it; needs them apart")
        if "Call" not in source.tokens[first:opening]:
            raise decline("class", "it makes an operator object; needs `Call`", "use `Call`, which keeps one")
        if source.tokens[opening - 1] != "Call":
            raise decline("template", "it names the types of its arguments; needs them deduced")
        if source.has_comment(source.offsets[first], source.offsets[opening]):
            raise decline("comment", "a comment stands inside the operator's name", "move the comment")
        if self._is_header and entry.class_name not in source.tokens[first:opening]:
            raise decline("alias", "it calls through an alias that other files may use", "call it by its own name")
        if not self._includes and self._is_fragment(first):
            message = "the file is included inside braces; needs the new operator's header included before them"
            raise decline("fragment", message)
        return call_of(source, first, entry)

    def _is_fragment(self, first: int) -> bool:
        is_loose = self.source.block_of[first].function is None and self.source.token(first - 1) in ("", ";", "}")
        return is_loose or os.path.basename(self._file.path) in self._tree.fragments

    def _check_arguments(self, draft: Draft, call: CppCall) -> None:
        source = self.source
        for at in range(call.opening, call.closing) if (dependent := source.block_of[call.first].dependent) else ():
            if source.tokens[at] in dependent and source.tokens[at - 1] not in MEMBER_ACCESS:
                raise decline("template", f"{source.tokens[at]} depends on a template's type; needs the exact types")
        for word in call.words(draft.arguments["config"]) if "$config" in draft.templates else ():
            if word.isidentifier() and source.is_configured(word, call.first):
                message = f"{word} selects an implementation, and the new operator numbers its own; needs 0"
                raise decline("implementation-index", message)
        for name in draft.dropped():
            span = draft.arguments[name].span
            if source.has_comment(source.offsets[span[0]], source.end(span[-1])):
                raise decline("comment", f"a comment stands inside {name}, which the new call drops", "move it")

    def _check_evidence(self, site: Site) -> None:
        """Without a guard, every call must fit."""
        if not site.records:
            message = "whether it can move depends on its tensors; needs a test of them, or a recorded call"
            raise decline("unseen", message, "pass --guard, or --ledger after `infinishim run --native`")
        if reasons := reasons_of(site.records) or [TOO_MANY_LAYOUTS] * any(each.mixed for each in site.records):
            raise Declined(*reasons)
        if vendors := {each.call.platform.vendor for each in site.records} - {"nvidia"}:
            raise decline("device", f"it ran on {', '.join(sorted(vendors))}; needs nvidia", "pass --guard")
        if bisect.bisect(self._lines, site.line) - bisect.bisect_left(self._lines, site.line) > 1:
            raise decline("shared-line", "the ledger cannot tell two calls on one line apart", "split the line")
        if not any(record.source in ("", self._file.digest) for record in site.records):
            message = "the file has changed since its calls were recorded; needs a new record"
            raise decline("edited", message, "run the program again")


def _review(draft: Draft, guard: bool) -> str:
    if guard:
        return "a build of InfiniOps without FlashAttention needs CANONICAL_OPS_NO_FLASH_ATTENTION defined here"
    return draft.form.needs and f"every call now needs {draft.form.needs}"
