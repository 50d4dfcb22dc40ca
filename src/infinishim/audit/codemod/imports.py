"""Name the canonical operators at rewritten sites, and edit the imports to match."""

import ast
import builtins
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property

from infinishim.audit.codemod.document import Document, unused_name
from infinishim.audit.codemod.fixer import decline
from infinishim.audit.codemod.handlers import errors_caught
from infinishim.audit.codemod.outcome import Edit
from infinishim.audit.codemod.tree import Tree, stem_of
from infinishim.audit.scan.python_names import end, start
from infinishim.audit.scan.python_scopes import Scope
from infinishim.audit.scan.spellings import FALLBACKS, MODULES, SHIM, SPELLINGS
from infinishim.routing.catalogue import OPS, Entry


class Imports:
    """Of one module. `callee` may decline a site, and changes nothing; `accept` then books what it needs."""

    def __init__(self, document: Document, path: str, tree: Tree) -> None:
        self._document, self._names = document, document.scan.names
        self._path, self._tree = path, tree
        self._taken = document.identifiers(document.scan.tree)
        self._rewritten: dict[ast.ImportFrom, dict[ast.Name, Entry]] = defaultdict(dict)
        self._added: dict[str, ast.AST] = {}
        self._helpers: dict[str, ast.AST] = {}
        self._local_name = cache(self._choose_name)
        self._readers = cache(self._find_readers)
        self._helper_name = cache(self._choose_helper_name)

    def callee(self, node: ast.AST, entry: Entry) -> str:
        """The expression that names `entry`'s replacement, where `node` named `entry`."""
        spellings = {meaning.name for meaning in self._names.meanings(node)}
        if any(SPELLINGS.get(name) != entry for name in spellings):
            raise decline("ambiguous", "the name may stand for something else too; needs one meaning")
        if any(name.startswith(FALLBACKS) for name in spellings):
            raise decline("direct-fallback", "it calls infinishim.legacy; needs to call infini.ops")
        if entry.kind == "entry-point":
            if not all(name.startswith(SHIM) for name in spellings):
                raise decline(
                    "stream",
                    "infinicore runs on its own stream and records its own graphs, and infini.ops does neither",
                    "rewrite it by hand, and pass that stream",
                )
            if self._tree.records_graphs:
                raise decline("stream", "the program records graphs, which would miss a call to infini.ops")
            if not self._is_sure(name := self._ops_module(node), SHIM + OPS, node) and not self._shim_import:
                raise decline(
                    "name-taken",
                    "the module imports infinishim only sometimes; needs its infini.ops under a name",
                    f"add `from {SHIM}infini import ops` at the top",
                )
            return f"{name}.{entry.successor}"
        source = self._document.source(node)
        if isinstance(node, ast.Attribute) and node.attr == entry.name and self._is_module(node.value):
            return source[: max(map(source.rfind, ". \t\f\r\n")) + 1] + str(entry.successor)
        if isinstance(node, ast.Call) and len(node.args) == 2 and source.count(entry.name) == 1:  # getattr
            return source.replace(entry.name, str(entry.successor))
        if statement := self._import_of(node):
            return self._local_name(statement, entry)
        raise decline("alias", "it is called through an alias; needs to be called by its own name")

    def check_torch(self, at: ast.AST) -> None:
        bindings = self._names.bindings("torch", at)
        if any(binding.value != "torch" for binding in bindings):
            raise decline("name-taken", "the name torch is not only the module here; needs to be")
        if self._is_sure("torch", "torch", at):
            return
        if any(errors_caught(binding.node, self._names.parents) for binding in bindings):
            raise decline("name-taken", "the module does without torch if it is missing; needs it imported")
        if any(self._scope_of[binding.node] is not self._names.module for binding in bindings):
            raise decline("name-taken", "this function imports torch, but not always before the call; needs to")

    def check_builtin(self, name: str, at: ast.AST) -> None:
        if self._names.bindings(name, at):
            raise decline("name-taken", f"the name {name} is not the builtin here; needs to be")

    def helper(self, source: str) -> str:
        """The name under which the module will have this function."""
        return self._helper_name(source)[0] if source else ""

    def accept(self, node: ast.AST, entry: Entry, needs_torch: bool = False, helper: str = "") -> None:
        if helper and not self._helper_name(helper)[1]:
            self._helpers.setdefault(helper, node)
        if needs_torch and not self._is_sure("torch", "torch", node):
            self._added.setdefault("import torch", node)
        if entry.kind == "entry-point":
            if not self._is_sure(name := self._ops_module(node), SHIM + OPS, node):
                self._added.setdefault(f"from {SHIM}infini import {_as('ops', name)}", node)
        elif isinstance(node, ast.Name) and (statement := self._import_of(node)):
            self._rewritten[statement][node] = entry

    def edits(self) -> Iterator[Edit]:
        for line, first_user in sorted(self._added.items(), reverse=True):
            yield self._at_the_top([line], self._shim_import if SHIM in line else None, first_user)
        if self._helpers:
            lines = [line for source in self._helpers for line in ("", "", *self._spelled_here(source))]
            yield self._at_the_top(lines, None, min(self._helpers.values(), key=start))
        for statement, users in self._rewritten.items():
            yield from self._reimport(statement, users)

    def _is_module(self, node: ast.AST) -> bool:
        return all(meaning.name in (OPS, SHIM + OPS) for meaning in self._names.meanings(node))

    def _is_sure(self, name: str, module: str, at: ast.AST) -> bool:
        """Whether `name` has been imported as `module` by the time `at` runs, and not only for a type checker."""
        bindings = self._names.bindings(name, at)
        return all(binding.value == module for binding in bindings) and any(
            binding.block and binding.after <= start(at) <= binding.block[1] for binding in bindings
        )

    @cached_property
    def _shim_import(self) -> ast.stmt | None:
        """The first statement at the top level that imports from infinishim."""
        imports = (each for each in self._document.scan.tree.body if isinstance(each, ast.Import | ast.ImportFrom))
        return next((each for each in imports if any(SHIM in f"{name}." for name in _modules(each))), None)

    @cached_property
    def _scope_of(self) -> dict[ast.AST, Scope]:
        scopes = self._names.scopes
        return {each.node: scope for scope in scopes for bindings in scope.bindings.values() for each in bindings}

    @cached_property
    def _scopes_binding(self) -> dict[str, list[Scope]]:
        scopes = defaultdict(list)
        for scope in self._names.scopes:
            for name in scope.bindings:
                scopes[name].append(scope)
        return scopes

    @cached_property
    def _stars(self) -> list[ast.AST]:
        return [each for each in self._names.imports if each.names[0].name == "*"]

    @cached_property
    def _names_of_ops(self) -> list[str]:
        scopes = self._names.scopes
        each = ((name, bindings) for scope in scopes for name, bindings in scope.bindings.items())
        return sorted({name for name, bindings in each if all(binding.value == SHIM + OPS for binding in bindings)})

    def _ops_module(self, at: ast.AST) -> str:
        known = (name for name in self._names_of_ops if self._is_sure(name, SHIM + OPS, at))
        is_free = "ops" not in self._taken and not self._stars and not self._tree.is_used(self._path, "ops")
        return next(known, None) or unused_name("ops" if is_free else "infini_ops", self._taken)

    def _choose_helper_name(self, source: str) -> tuple[str, bool]:
        """And whether an earlier run has put it there."""
        [function] = ast.parse(source).body
        name = function.name  # type: ignore[attr-defined]
        for builtin in {each.id for each in ast.walk(function) if isinstance(each, ast.Name)} & set(dir(builtins)):
            if builtin in self._names.module.bindings:
                raise decline("name-taken", f"the name {builtin} is not the builtin here; needs to be")
        present = [each.node for scope in self._scopes_binding[name] for each in scope.bindings[name]]
        if [*map(ast.dump, present)] == [ast.dump(function)] and present[0] in self._document.scan.tree.body:
            is_early = all(site.line > start(present[0])[0] for site in self._document.scan.findings.sites)
            if is_early:
                return name, True
        return unused_name(name, self._taken), False

    def _spelled_here(self, source: str) -> list[str]:
        source = re.sub(r"(?<=^def )\w+", self.helper(source), source)
        return re.sub(r"(?m)^(?:    )+", lambda match: self._document.step * (len(match[0]) // 4), source).splitlines()

    def _import_of(self, node: ast.AST) -> ast.ImportFrom | None:
        """The one statement that binds this name in its scope, if that is an import."""
        bindings = self._names.bindings(node.id, node) if isinstance(node, ast.Name) else []
        if len(bindings) != 1 or not isinstance(statement := bindings[0].node, ast.ImportFrom):
            return None
        everyone = self._scope_of[statement].bindings[node.id]  # type: ignore[attr-defined]
        is_from_the_library = statement.module in MODULES and not statement.level
        return statement if is_from_the_library and all(each.node is statement for each in everyone) else None

    def _choose_name(self, statement: ast.ImportFrom, entry: Entry) -> str:
        """The replacement's own name, unless that means something else here, or a star may carry it in or out."""
        name, scope = str(entry.successor), self._scope_of[statement]
        starred = any(each is not statement for each in self._stars)
        is_unused = name not in self._taken and not self._tree.is_used(self._path, name)
        is_there = self._scopes_binding[name] == [scope] and name not in self._dynamic
        is_same = is_there and all(each.value == f"{statement.module}.{name}" for each in scope.bindings[name])
        return name if (is_unused or is_same) and not starred else unused_name(f"infini_{name}", self._taken)

    def _at_the_top(self, lines: list[str], after: ast.stmt | None, first_user: ast.AST) -> Edit:
        """After that statement, or else after the imports that come before the first user."""
        document, body = self._document, self._document.scan.tree.body
        earlier = [each for each in body if end(each)[0] < start(first_user)[0]]
        imports: list[ast.stmt] = [each for each in earlier if isinstance(each, ast.Import | ast.ImportFrom)]
        if after and after not in imports:
            imports = [after]
        if imports or (earlier and ast.get_docstring(document.scan.tree) is not None):
            last = (imports or body[:1])[-1]
            number = max(end(each)[0] for each in body if each.lineno <= end(last)[0])
        else:
            number = min(start(each)[0] for each in (body[0], *getattr(body[0], "decorator_list", ()))) - 1
        at, newline = document.after_line(number), document.newline(first_user)
        if len(lines) > 1:  # a function, which two blank lines follow
            following = document.text[at : at + 4]
            lines = lines + [""] * (2 - following.startswith(newline) - following.startswith(newline * 2))
        lead = "" if at == 0 or document.text[at - 1] in "\r\n" else newline
        return Edit(at, at, lead + "".join(line + newline for line in lines))

    def _reimport(self, statement: ast.ImportFrom, users: dict[ast.Name, Entry]) -> Iterator[Edit]:
        document = self._document
        wanted = {node.id: _as(str(each.successor), self._local_name(statement, each)) for node, each in users.items()}
        if statement.names[0].name == "*":
            line = f"from {statement.module} import {', '.join(sorted(set(wanted.values())))}"
            at = document.start(statement)
            yield Edit(at, at, line + self._gap(statement, "; "))
            return
        present = {_as(alias.name, alias.asname or alias.name) for alias in statement.names}
        any_kept = False
        for alias in statement.names:
            old = alias.asname or alias.name
            if old not in wanted:
                any_kept = True
                continue
            new, stays = wanted[old], self._is_still_needed(old, statement, users)
            first, last = document.start(alias), document.end(alias)
            if new not in present:
                yield Edit(first, first, f"{new},{self._gap(alias)}") if stays else Edit(first, last, new)
            elif not stays:
                yield self._removal(alias, statement, any_kept)
            any_kept |= stays or new not in present
            present.add(new)

    def _gap(self, node: ast.AST, within_a_line: str = " ") -> str:
        """What to put between `node` and something inserted before it."""
        document = self._document
        return document.newline(node) + document.lead(node) if document.begins_a_line(node) else within_a_line

    def _removal(self, alias: ast.alias, statement: ast.ImportFrom, follows_another: bool) -> Edit:
        """With its comma, and with its line if it has that to itself."""
        document = self._document
        first, last, lead = document.start(alias), document.end(alias), document.lead(alias)
        rest = document.text[last : document.after_line(end(alias)[0])]
        if not lead.strip() and rest.strip() in ("", ",") and end(alias)[0] < end(statement)[0]:
            return Edit(first - len(lead), last + len(rest), "")
        if follows_another and (before := re.search(r",[ \t]*$", lead)):
            return Edit(first - len(before[0]), last, "")
        return Edit(first, last + len(rest) - len(rest.lstrip(", \t")), "")

    def _is_still_needed(self, name: str, statement: ast.ImportFrom, users: dict[ast.Name, Entry]) -> bool:
        """By a site that is left alone, or by another module that may import it from this one."""
        is_global = self._scope_of[statement] is self._names.module
        if is_global and (os.path.basename(self._path) == "__init__.py" or self._tree.is_used(self._path, name)):
            return True
        if name in self._dynamic or not {"globals", "locals", "vars", "eval", "exec"}.isdisjoint(self._taken):
            return True
        return any(node not in users for node in self._readers(name).get(statement, ()))

    @cached_property
    def _dynamic(self) -> set[str]:
        """The names that are deleted, spelled in a string as in `__all__` or a doctest, or read off the module."""
        nodes = self._names.parents
        deleted = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)}
        foreign = {node.attr for node in nodes if isinstance(node, ast.Attribute) and self._may_be_self(node.value)}
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        doctests = {word for text in strings if ">>>" in text for word in re.findall(r"\w+", text)}
        return deleted | foreign | strings | doctests

    def _may_be_self(self, node: ast.expr) -> bool:
        """As `sys.modules[__name__]` or `__main__` is."""
        return isinstance(node, ast.Subscript) or getattr(node, "id", None) in ("__main__", stem_of(self._path))

    @cached_property
    def _loads(self) -> dict[str, list[ast.Name]]:
        loads = defaultdict(list)
        for node in self._names.reads:
            if isinstance(node, ast.Name):
                loads[node.id].append(node)
        return loads

    def _find_readers(self, name: str) -> dict[ast.AST, list[ast.Name]]:
        """The reads of `name` that may see each of its bindings."""
        readers = defaultdict(list)
        for node in self._loads[name]:
            for binding in self._names.bindings(name, node):
                readers[binding.node].append(node)
        return readers


def _modules(statement: ast.Import | ast.ImportFrom) -> list[str]:
    prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
    return [prefix + alias.name for alias in statement.names]


def _as(name: str, local: str) -> str:
    return name if name == local else f"{name} as {local}"
