"""Rewrite the sites of one Python module that can be rewritten safely."""

import ast
import warnings
from collections import Counter
from dataclasses import replace
from functools import cached_property

from infinishim.audit.codemod.change import edited
from infinishim.audit.codemod.document import Document, without_numbers
from infinishim.audit.codemod.doubts import Doubts
from infinishim.audit.codemod.facts import CORE_TENSORS, OWN_TENSORS, ignored_lines
from infinishim.audit.codemod.fixer import FIXERS, Arg, Canonical, Declined, Fixer, decline
from infinishim.audit.codemod.handlers import ancestry
from infinishim.audit.codemod.imports import Imports
from infinishim.audit.codemod.operators import RENAMED
from infinishim.audit.codemod.outcome import Edit, Options, Outcome
from infinishim.audit.codemod.render import Renderer
from infinishim.audit.codemod.tree import Tree
from infinishim.audit.evidence import reasons_of
from infinishim.audit.join import TOO_MANY_LAYOUTS
from infinishim.audit.model import Site
from infinishim.audit.scan import File
from infinishim.audit.scan.findings import Finding
from infinishim.audit.scan.python_names import imported
from infinishim.audit.scan.source import UnreadableError
from infinishim.audit.scan.spellings import SHIM
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import CORE, Entry

_USES = {
    "class": Reason("class", "it uses the operator's class; needs the function", "call the function instead"),
    "reference": Reason("reference", "the operator is named here and called elsewhere", "call it by its own name"),
}


def rewrite(
    file: File, text: str, sites: list[Site], options: Options, tree: Tree, root: str
) -> tuple[list[Edit], list[Outcome]]:
    module, outcomes = Module(file.path, text, tree, root, options), []
    for site in sites:
        try:
            outcomes.append(module.rewrite(site))
        except Declined as declined:
            outcomes.append(Outcome(site, declined.reasons, site.entry.recipe.steps if site.entry.recipe else ""))
    edits = module.edits()
    if edits and (problem := _compile_error(edited(text, edits))) and not _compile_error(text):
        raise UnreadableError(f"the rewritten file would not compile ({problem})")
    return edits, outcomes


def _compile_error(text: str) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(without_numbers(text), "", "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    return ""


def _check_evidence(site: Site, fixer: Fixer) -> None:
    """Decline unless every recorded call fits, and there is one."""
    if not site.records:
        raise decline(
            "unseen",
            "whether it can move depends on its tensors; needs a recorded call",
            "record one with `infinishim run`, and pass --ledger",
        )
    reasons = [reason for reason in reasons_of(site.records) if reason.code not in fixer.mends]
    if not reasons and any(record.mixed for record in site.records):
        reasons = [TOO_MANY_LAYOUTS]
    if not reasons and fixer.check:
        reasons = list(dict.fromkeys(reason for record in site.records for reason in fixer.check(record.call)))
    if reasons:
        raise Declined(*reasons)
    if site.file and not any(record.source in ("", site.file.digest) for record in site.records):
        raise decline(
            "edited", "the file has changed since its calls were recorded; needs a new record", "run the program again"
        )


class Module:
    def __init__(self, path: str, text: str, tree: Tree, root: str, options: Options) -> None:
        self._path, self._tree, self._options = path, tree, options
        self._document = Document(text)
        self._scan = self._document.scan
        self._imports = Imports(self._document, path, tree)
        self._doubts = Doubts(self._scan.names, path, tree, root, ignored_lines(text))
        self._findings = {(each.line, each.column, each.entry): each for each in self._scan.findings.sites}
        self._edits: list[Edit] = []

    def edits(self) -> list[Edit]:
        return [*self._imports.edits(), *self._edits]

    def rewrite(self, site: Site) -> Outcome:
        """Raises `Declined`, and then changes nothing."""
        if site.use in _USES:
            raise Declined(_USES[site.use])
        finding = site.finding and self._findings.get((site.line, site.finding.column, site.entry))
        call = self._scan.call_of(self._scan.nodes[finding]) if finding else None
        if finding is None or call is None:
            raise decline("alias", "it is reached through another module; needs to be imported from its own")
        document, entry, node = self._document, site.entry, call.func
        callee = self._imports.callee(node, entry)
        self._doubts.check(node, entry)
        self._check_surroundings(finding, call)
        if entry.qualified in RENAMED:
            self._imports.accept(node, entry)
            self._edits.append(Edit(document.start(node), document.end(node), callee))
            return Outcome(site, note=entry.traps)
        fixer, changes = FIXERS[entry.qualified], entry.recipe.changes if entry.recipe else ""
        if changes and not self._options.unsafe_fixes:
            raise decline("changes-results", f"{entry.successor} gives other results: {changes}", "pass --unsafe-fixes")
        if entry.routes != "always" and not fixer.takes_any_layout:
            if any(self._calls_on[line, entry] > 1 for line in range(finding.line, finding.last_line + 1)):
                raise decline("shared-line", "the ledger cannot tell two calls on one line apart", "split the line")
            _check_evidence(site, fixer)
        args = fixer.bind(call)
        canonical = self._canonical(fixer, args, site)
        if not canonical.fails_alike:
            self._doubts.check_errors(call, canonical.forgives)
        notes = [changes and f"results change: {changes}", canonical.note]
        helper = self._imports.helper(canonical.helper)
        edit = Renderer(document, call, args, canonical, helper, self._doubts).edit(callee)
        if canonical.spells("torch."):
            self._imports.check_torch(node)
            self._doubts.check_torch()
        for builtin in ("len", "int"):
            if canonical.spells(f"{builtin}("):
                self._imports.check_builtin(builtin, node)
        self._imports.accept(node, entry, canonical.spells("torch."), canonical.helper)
        self._edits.append(edit)
        return Outcome(site, note="; ".join(filter(None, notes)))

    def _check_surroundings(self, finding: Finding, call: ast.Call) -> None:
        outside = [parent for _, parent in ancestry(call, self._scan.names.parents)]
        if any(node in self._sites and node not in (call, call.func) for node in (*ast.walk(call), *outside)):
            raise decline("nested", "one legacy site stands inside another; needs them apart")
        if any(isinstance(node, ast.JoinedStr) for node in outside):
            raise decline("needs-statement", "the call stands in an f-string", "move it to a line of its own")

    @cached_property
    def _sites(self) -> set[ast.AST]:
        return {self._scan.call_of(node) or node for node in self._scan.nodes.values()}

    @cached_property
    def _calls_on(self) -> Counter[tuple[int, Entry]]:
        return Counter((line, each.entry) for each in self._scan.nodes for line in range(each.line, each.last_line + 1))

    def _canonical(self, fixer: Fixer, args: dict[str, Arg], site: Site) -> Canonical:
        own = dict(args)
        stream, index = own.pop("stream", None), own.pop("implementation_index", None)
        if site.entry.kind == "entry-point" and (stream or index):
            raise decline("signature", "an entry point takes no stream or implementation_index", "correct the call")
        if index and index.value not in (0, None):
            raise decline("implementation-index", "implementation_index is computed; needs to be 0 or left out")
        canonical = fixer.fix(own, [record.call for record in site.records])
        for name in canonical.resolved:
            if (node := own[name].node) and not self._is_the_librarys(node):
                raise decline("rope-algo", f"{name} is not known to be infinicore's constant; needs to be")
        if canonical.uses_torch and self._may_hold_core_tensors:
            raise decline("tensor-type", "this module may pass infinicore tensors; the rewrite needs torch's")
        if canonical.uses_methods and self._tree.may_hold(OWN_TENSORS, self._path):
            raise decline("tensor-type", "this module may pass the project's own tensors; the rewrite needs torch's")
        if not stream or not stream.node:
            return canonical
        is_current = "current_stream(" in self._document.source(stream.node) or stream.value in (0, None)
        if (canonical.uses_torch or canonical.launches) and not is_current:
            raise decline("stream", "the rewrite works on torch's current stream; needs stream to be that one")
        return replace(canonical, arguments={**canonical.arguments, "stream": stream})

    def _is_the_librarys(self, node: ast.AST) -> bool:
        return all(each.name.removeprefix(SHIM).startswith(f"{CORE}.") for each in self._scan.names.meanings(node))

    @cached_property
    def _may_hold_core_tensors(self) -> bool:
        tops = {dotted.partition(".")[0] for each in self._scan.names.imports for _, dotted in imported(each)}
        return (CORE in tops and "torch" not in tops) or self._tree.may_hold(CORE_TENSORS, self._path)
