"""Rewrite the sites of one Python module that can be rewritten safely."""

import ast
import re
from dataclasses import replace
from functools import cached_property

from infinishim.audit.codemod.change import edited
from infinishim.audit.codemod.document import Document
from infinishim.audit.codemod.exports import Exports
from infinishim.audit.codemod.fixer import FIXERS, UNKNOWN, Arg, Canonical, Declined, Fixer, decline
from infinishim.audit.codemod.imports import Imports
from infinishim.audit.codemod.operators import RENAMED
from infinishim.audit.codemod.outcome import Edit, Options, Outcome
from infinishim.audit.codemod.render import Renderer
from infinishim.audit.evidence import reasons_of
from infinishim.audit.join import TOO_MANY_LAYOUTS
from infinishim.audit.model import Site
from infinishim.audit.scan import File
from infinishim.audit.scan.findings import Finding
from infinishim.audit.scan.python import parse
from infinishim.audit.scan.python_names import Names, last_word
from infinishim.audit.scan.source import UnreadableError, unix_lines
from infinishim.audit.scan.spellings import MODULES
from infinishim.core.reasons import Reason

_MAKES_CORE_TENSORS = re.compile(r"\binfinicore\.(Tensor|from_\w+|strided_\w+|empty\w*|zeros|ones)$")
_PROBES = ("hasattr", "getattr", "setattr", "delattr", "object")  # the last as in mock.patch.object
_USES = {
    "class": Reason("class", "it uses the operator's class; needs the function", "call the function instead"),
    "reference": Reason("reference", "the operator is named here and called elsewhere", "call it by its own name"),
}


def rewrite(
    file: File, text: str, sites: list[Site], options: Options, exports: Exports
) -> tuple[list[Edit], list[Outcome]]:
    module, outcomes = Module(file.path, text, exports), []
    for site in sites:
        try:
            outcomes.append(module.rewrite(site))
        except Declined as declined:
            outcomes.append(Outcome(site, declined.reasons))
    edits = module.edits()
    try:
        parse(unix_lines(edited(text, edits)))
    except UnreadableError as error:
        raise UnreadableError(f"the rewritten file would not parse ({error})") from None
    return edits, outcomes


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
    def __init__(self, path: str, text: str, exports: Exports) -> None:
        self._document = Document(text)
        self._scan = self._document.scan
        self._imports = Imports(self._document, path, exports)
        self._findings = {(each.line, each.column, each.entry): each for each in self._scan.findings.sites}
        self._edits: list[Edit] = []

    def edits(self) -> list[Edit]:
        return [*self._imports.edits(), *self._edits]

    def rewrite(self, site: Site) -> Outcome:
        """Raises `Declined`, and then changes nothing."""
        assert site.finding is not None
        if site.entry.replacement is None:
            raise Declined(*site.reasons)
        if site.use in _USES:
            raise Declined(_USES[site.use])
        finding = self._findings[site.line, site.finding.column, site.entry]
        document, entry, node = self._document, site.entry, self._scan.nodes[finding]
        call = self._scan.call_of(node)
        assert call is not None
        callee = self._imports.callee(node, entry)
        self._check_surroundings(finding, call)
        if entry.qualified in RENAMED:
            self._imports.accept(node, entry, needs_torch=False)
            self._edits.append(Edit(document.start(node), document.end(node), callee))
            return Outcome(site, note=entry.traps)
        fixer = FIXERS[entry.qualified]
        if entry.routes != "always":
            _check_evidence(site, fixer)
        args = fixer.bind(call)
        canonical = self._canonical(fixer, args)
        notes = [canonical.note]
        if entry.kind == "entry-point" and "out" in args and (out := args["out"].node) and args["out"].value is UNKNOWN:
            if _may_be_none(out, self._scan.names):
                raise decline("optional-out", "out may be None at run time; needs to be a tensor, or left out")
            notes.append("out may no longer be None")
        edit = Renderer(document, call, args, canonical).edit(callee)
        if canonical.spells("torch."):
            self._imports.check_torch(node)
        if canonical.spells("len("):
            self._imports.check_builtin("len", node)
        self._imports.accept(node, entry, canonical.spells("torch."))
        self._edits.append(edit)
        return Outcome(site, note="; ".join(filter(None, notes)))

    def _check_surroundings(self, finding: Finding, call: ast.Call) -> None:
        inside = set(ast.walk(call))
        for other, node in self._scan.nodes.items():
            if other is finding or other.line > finding.last_line or other.last_line < finding.line:
                continue
            if node in inside or call in ast.walk(self._scan.call_of(node) or node):
                raise decline("nested", "one legacy site stands inside another; needs them apart")
            if other.entry == finding.entry and finding.entry.routes != "always":
                raise decline("shared-line", "the ledger cannot tell two calls on one line apart", "split the line")
        if line := self._probes.get(finding.entry.name):
            raise decline(
                "probed", f"line {line} looks for the old name, or replaces it; needs to change with the call"
            )

    @cached_property
    def _probes(self) -> dict[object, int]:
        """The attributes that the module tests for or replaces, and where."""
        names, probes = self._scan.names, dict[object, int]()
        for node, parent in names.parents.items():
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                if any(meaning.name in MODULES for meaning in names.meanings(node.value)):
                    probes[node.attr] = node.lineno
            elif isinstance(node, ast.Constant) and _is_probe(parent, node):
                probes[node.value] = node.lineno
        return probes

    def _canonical(self, fixer: Fixer, args: dict[str, Arg]) -> Canonical:
        own = dict(args)
        stream, index = own.pop("stream", None), own.pop("implementation_index", None)
        if index and index.value not in (0, None):
            raise decline("implementation-index", "implementation_index is computed; needs to be 0 or left out")
        canonical = fixer.function(**own)
        if canonical.uses_torch and self._may_hold_core_tensors:
            raise decline("tensor-type", "this module may pass infinicore tensors; the rewrite needs torch's")
        if not stream or not stream.node:
            return canonical
        is_current = "current_stream(" in self._document.source(stream.node) or stream.value in (0, None)
        if canonical.uses_torch and not is_current:
            raise decline("stream", "the rewrite works on torch's current stream; needs stream to be that one")
        return replace(canonical, arguments={**canonical.arguments, "stream": stream})

    @cached_property
    def _may_hold_core_tensors(self) -> bool:
        names = self._scan.names
        seen = {meaning.name for node in names.reads for meaning in names.meanings(node)}
        tops = {name.partition(".")[0] for name in seen}
        return any(map(_MAKES_CORE_TENSORS.search, seen)) or ("infinicore" in tops and "torch" not in tops)


def _is_probe(parent: ast.AST, name: ast.Constant) -> bool:
    if isinstance(parent, ast.Compare):  # "name" in dir(ops)
        return parent.left is name and isinstance(parent.comparators[0], ast.Call)
    if not isinstance(parent, ast.Call) or last_word(parent.func) not in _PROBES:
        return False
    return last_word(parent.func) != "getattr" or len(parent.args) == 3


def _may_be_none(out: ast.expr, names: Names) -> bool:
    """As far as the source shows. An entry point allocates when `out` is None, and the ledger cannot tell."""
    sources: list[object] = [out]
    for binding in names.bindings_of(out):
        signature = names.parents[binding.node]
        sources.append(_default(binding.node, signature) if isinstance(signature, ast.arguments) else binding.value)
        if (hint := getattr(binding.node, "annotation", None)) and re.search(r"None|Optional", ast.unparse(hint)):
            return True
    return any(map(_yields_none, sources))


def _yields_none(node: object) -> bool:
    if isinstance(node, ast.IfExp):
        return _yields_none(node.body) or _yields_none(node.orelse)
    if isinstance(node, ast.Call):
        lookup = last_word(node.func)
        has_default = len(node.args) == {"get": 2, "pop": 2, "getattr": 3}.get(lookup)
        return _yields_none(node.args[-1]) if has_default else lookup == "get"
    return isinstance(node, ast.Constant) and node.value is None


def _default(parameter: ast.AST, signature: ast.arguments) -> ast.expr | None:
    ordered = zip(reversed([*signature.posonlyargs, *signature.args]), reversed(signature.defaults), strict=False)
    keyed = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    return next((value for name, value in (*ordered, *keyed) if name is parameter), None)
