"""Name the canonical operators at rewritten sites, and edit the imports to match."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from infinishim.audit.codemod.document import Document, unused_name
from infinishim.audit.codemod.exports import Exports
from infinishim.audit.codemod.fixer import decline
from infinishim.audit.codemod.outcome import Edit
from infinishim.audit.scan.python_names import end, start
from infinishim.audit.scan.spellings import FALLBACKS, SHIM, SPELLINGS
from infinishim.routing.catalogue import OPS, Entry


class Imports:
    """Of one module. `callee` may decline a site, and changes nothing; `accept` then books what it needs."""

    def __init__(self, document: Document, path: str, exports: Exports) -> None:
        self._document, self._names = document, document.scan.names
        self._path, self._exports = path, exports
        self._taken = document.identifiers(document.scan.tree)
        self._scopes = {self._names.module, *self._names.reads.values()}
        self._rewritten: dict[ast.ImportFrom, dict[ast.Name, Entry]] = defaultdict(dict)
        self._added: dict[str, ast.AST] = {}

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
            return f"{self._ops_module(node)}.{entry.replacement}"
        source = self._document.source(node)
        if isinstance(node, ast.Attribute) and node.attr == entry.name and self._is_module(node.value):
            return source.removesuffix(entry.name) + str(entry.replacement)
        if isinstance(node, ast.Call) and len(node.args) == 2 and entry.name in source:  # getattr
            return source.replace(entry.name, str(entry.replacement))
        if statement := self._import_of(node):
            return self._local_name(statement, entry)
        raise decline("alias", "it is called through an alias; needs to be called by its own name")

    def check_torch(self, at: ast.AST) -> None:
        bindings = self._names.bindings("torch", at)
        if any(binding.value != "torch" for binding in bindings):
            raise decline("name-taken", "the name torch is not only the module here; needs to be")
        hides_the_top = any(binding not in self._names.module.bindings.get("torch", ()) for binding in bindings)
        if hides_the_top and not self._is_sure("torch", "torch", at):
            raise decline("name-taken", "this function imports torch, but not always before the call; needs to")

    def check_builtin(self, name: str, at: ast.AST) -> None:
        if self._names.bindings(name, at):
            raise decline("name-taken", f"the name {name} is not the builtin here; needs to be")

    def accept(self, node: ast.AST, entry: Entry, needs_torch: bool) -> None:
        if needs_torch and not self._is_sure("torch", "torch", node):
            self._added.setdefault("import torch", node)
        if entry.kind == "entry-point":
            if not self._is_sure(name := self._ops_module(node), SHIM + OPS, node):
                self._added.setdefault(f"from {SHIM}infini import {_as('ops', name)}", node)
        elif isinstance(node, ast.Name) and (statement := self._import_of(node)):
            self._rewritten[statement][node] = entry

    def edits(self) -> Iterator[Edit]:
        for line, first_user in sorted(self._added.items(), reverse=True):
            yield self._at_the_top(line, first_user)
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

    def _ops_module(self, at: ast.AST) -> str:
        known = (name for name in sorted(self._names.module.bindings) if self._is_sure(name, SHIM + OPS, at))
        return next(known, None) or unused_name("infini_ops" if "ops" in self._taken else "ops", self._taken)

    def _import_of(self, node: ast.AST) -> ast.ImportFrom | None:
        bindings = self._names.bindings(node.id, node) if isinstance(node, ast.Name) else []
        return bindings[0].node if len(bindings) == 1 and isinstance(bindings[0].node, ast.ImportFrom) else None

    def _local_name(self, statement: ast.ImportFrom, entry: Entry) -> str:
        """The replacement's own name, unless that means something else here, or a star may carry it in or out."""
        name = str(entry.replacement)
        meanings = {binding.value for scope in self._scopes for binding in scope.bindings.get(name, ())}
        starred = any(each is not statement and each.names[0].name == "*" for each in self._names.imports)
        is_unused = name not in self._taken and not self._exports.is_used(self._path, name)
        is_free = is_unused or meanings == {f"{statement.module}.{name}"}
        return name if is_free and not starred else unused_name(f"infini_{name}", self._taken)

    def _at_the_top(self, line: str, first_user: ast.AST) -> Edit:
        document, body = self._document, self._document.scan.tree.body
        earlier = [each for each in body if end(each)[0] < start(first_user)[0]]
        imports = [each for each in earlier if isinstance(each, ast.Import | ast.ImportFrom)]
        if imports or (earlier and ast.get_docstring(document.scan.tree) is not None):
            last = (imports or body[:1])[-1]
            number = max(end(each)[0] for each in body if each.lineno <= end(last)[0])
        else:
            number = min(start(each)[0] for each in (body[0], *getattr(body[0], "decorator_list", ()))) - 1
        return Edit(document.after_line(number), document.after_line(number), line + document.newline(first_user))

    def _reimport(self, statement: ast.ImportFrom, users: dict[ast.Name, Entry]) -> Iterator[Edit]:
        document = self._document
        wanted = {
            node.id: _as(str(each.replacement), self._local_name(statement, each)) for node, each in users.items()
        }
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
        is_global = any(binding.node is statement for binding in self._names.module.bindings.get(name, ()))
        if is_global and (os.path.basename(self._path) == "__init__.py" or self._exports.is_used(self._path, name)):
            return True
        for node in ast.walk(self._document.scan.tree):
            if isinstance(node, ast.Constant) and node.value == name:  # as in __all__
                return True
            if isinstance(node, ast.Name) and node.id == name and node not in users:
                bindings = self._names.bindings(name, node) if node in self._names.reads else None
                if isinstance(node.ctx, ast.Del) or any(binding.node is statement for binding in bindings or ()):
                    return True
        return False


def _as(name: str, local: str) -> str:
    return name if name == local else f"{name} as {local}"
