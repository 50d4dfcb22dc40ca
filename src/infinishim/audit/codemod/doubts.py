"""Decline a site unless the name that it calls is sure to be the operator, and nothing else counts on that name."""

import ast
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache, cached_property

from infinishim.audit.codemod.facts import FALLBACK
from infinishim.audit.codemod.fallbacks import Fallbacks
from infinishim.audit.codemod.fixer import Declined, decline
from infinishim.audit.codemod.handlers import (
    BROAD_ERRORS,
    UNRELATED_ERRORS,
    definition_around,
    errors_caught,
    managers_around,
    names_that_run,
    words_of_call,
)
from infinishim.audit.codemod.tree import Place, Tree
from infinishim.audit.model import shown
from infinishim.audit.scan.python_names import Names, last_word, start
from infinishim.audit.scan.python_scopes import Binding, Scope
from infinishim.audit.scan.spellings import MODULES, SHIM
from infinishim.routing.catalogue import Entry

_MISSING_NAME = frozenset({"AttributeError", "NameError"})
_METADATA = frozenset({"shape", "dtype", "device", "ndim"})
_DEPRECATIONS = frozenset({"Warning", "DeprecationWarning", "InfiniLMDeprecationWarning", "LegacyFallbackWarning"})


def _ambiguous(name: str, why: str) -> Declined:
    return decline("ambiguous", f"the name {name} {why}; needs one meaning")


class Doubts:
    """Of one module."""

    def __init__(self, names: Names, path: str, tree: Tree, root: str, excused: Container[int]) -> None:
        self._fallbacks = Fallbacks(names, excused)
        self._names, self._path, self._tree, self._root = names, path, tree, root
        self._through = cache(self._follow)
        self._tampering = cache(tree.tampering)

    def check(self, callee: ast.AST, entry: Entry) -> None:
        holders = frozenset(self._holders(callee))
        if isinstance(callee, ast.Name):
            self._check_import(callee)
        place = self._tree.spelling(entry.name) if entry.kind == "deprecated" else None
        if place := place or self._tampering(self._path, entry, holders):
            raise decline(
                "probed",
                f"{self._where(place)} may look for the operator by name, or replace it; needs to change with the call",
                "rewrite both by hand or, if that line does neither, add `# infinishim: ignore` to it",
            )
        for error, who in self._catchers(callee):
            if error in _MISSING_NAME:
                raise decline("probed", f"{who} handles a missing name; needs to change with the call")
            if error == FALLBACK:
                raise decline("probed", f"{who} falls back on it after an error; needs to change with the call")
            if error in _DEPRECATIONS:
                raise decline("handled", f"{who} listens for warnings, and the replacement gives none")
        if line := self._fallbacks.rival(callee, str(entry.successor)):
            raise decline(
                "probed",
                f"line {line} uses {entry.successor} in another branch, so this call may be its fallback",
                "remove this branch when no build needs it or, if it is none, add `# infinishim: ignore` to that line",
            )

    def check_torch(self) -> None:
        """For a rewrite that names torch where the legacy call did not."""
        if ast.Del in self._odd_bindings.get("torch", ()):
            raise decline("name-taken", "the name torch is deleted; needs to stay")
        if place := self._tree.replacer(self._path, "torch"):
            raise decline("name-taken", f"{self._where(place)} replaces this module's torch; needs the real one")

    def may_write(self, argument: ast.expr) -> bool:
        """Whether it holds a call, an await or one of the project's properties, any of which may change a tensor."""
        return any(
            isinstance(each, ast.Call | ast.Await)
            or (isinstance(each, ast.Attribute) and each.attr not in _METADATA and self._tree.is_method(each.attr))
            for each in ast.walk(argument)
        )

    def may_be_rebound(self, argument: ast.expr) -> bool:
        """Whether it is a name that any call may give another value."""
        if not isinstance(argument, ast.Name):
            return False
        is_global = self._owner(argument) is self._names.module
        is_shared = not self._odd_bindings.get(argument.id, set()).isdisjoint((ast.Global, ast.Nonlocal))
        return is_shared or (is_global and self._tree.replacer(self._path, argument.id) is not None)

    def check_errors(self, call: ast.Call, forgives: bool) -> None:
        """For a rewrite under which a call that is wrong may fail in another way or, if it `forgives`, not at all."""
        for error, who in self._catchers(call, ignored_in_callers=() if forgives else BROAD_ERRORS):
            if error not in UNRELATED_ERRORS:
                raise decline(
                    "handled",
                    f"{who} catches {error or 'errors'}, and the replacement fails in other ways",
                    "move the call out of that block, or rewrite it by hand",
                )

    def _catchers(self, node: ast.AST, ignored_in_callers: Container[str] = ()) -> Iterator[tuple[str, str]]:
        """Each error that is caught around the node, or around a call of its function, and by whom."""
        parents = self._names.parents
        for error in sorted(errors_caught(node, parents)):
            yield error, "the code around it"
        for manager in managers_around(node, parents):
            for error, place in sorted(self._tree.catchers(manager).items()):
                yield error, f"the context manager at {self._where(place)}"
        definition = definition_around(node, parents)
        decorators = [word for each in getattr(definition, "decorator_list", ()) for word in words_of_call(each)]
        callers = [self._tree.trials(self._path, name) for name in names_that_run(definition, parents)]
        for caught in (*callers, *map(self._tree.catchers, decorators)):
            for error, place in sorted(caught.items()):
                if error not in ignored_in_callers:
                    yield error, f"the caller at {self._where(place)}"

    def _where(self, place: Place) -> str:
        return shown(place.path, self._root) + (f":{place.line}" if place.line else ", which cannot be parsed,")

    def _holders(self, node: ast.AST) -> Iterator[str]:
        """The names through which an expression gets its meaning. Each must have the same one wherever it is bound."""
        if isinstance(node, ast.Name):
            yield from self._through(node.id, self._owner(node))
        elif isinstance(node, ast.Attribute) and self._names.bindings_of(node):
            if place := self._tree.setter(node.attr):
                raise _ambiguous(node.attr, f"is also an attribute that {self._where(place)} sets")
            for binding in self._names.bindings_of(node):
                yield from self._holders(binding.value) if isinstance(binding.value, ast.expr) else ()
        elif isinstance(node, ast.Attribute):
            yield from self._holders(node.value)
        elif isinstance(node, ast.Call) and last_word(node):
            yield from self._holders(node.args[0])
        elif isinstance(node, ast.IfExp | ast.BoolOp):
            for choice in node.values if isinstance(node, ast.BoolOp) else (node.body, node.orelse):
                yield from self._holders(choice)

    def _owner(self, name: ast.Name) -> Scope:
        scope = self._names.reads[name]
        is_first = True
        while scope.parent and not (name.id in scope.bindings and (is_first or type(scope.node) is not ast.ClassDef)):
            scope, is_first = scope.parent, False
        return scope

    def _follow(self, name: str, owner: Scope) -> frozenset[str]:
        """Order is not trusted: a loop, or a function that is called early, may meet any of the bindings."""
        odd = self._odd_bindings.get(name, set())
        if odd - {ast.Global, ast.Nonlocal, ast.Del}:
            raise _ambiguous(name, "is also bound inside an expression or a pattern")
        everywhere = bool(odd) or isinstance(owner.node, ast.ClassDef)
        bindings = self._bindings[name] if everywhere else owner.bindings.get(name, [])
        meanings = frozenset(meaning for binding in bindings for meaning in self._meanings(binding))
        if "" in meanings or len({each.removeprefix(SHIM) for each in meanings}) > 1:
            raise _ambiguous(name, "is bound to something else too")
        if owner is self._names.module or everywhere:
            first = min((binding.after for binding in bindings), default=(0, 0))
            is_sure = any(binding.after == first and self._is_top_level(binding) for binding in bindings)
            for star in self._stars:
                if (not is_sure or start(star) > first) and self._tree.may_rebind(star.module or "", name, meanings):
                    raise _ambiguous(name, f"may also come from the * on line {star.lineno}")
        values = [binding.value for binding in bindings if isinstance(binding.value, ast.expr)]
        if any(getattr(each, "id", None) == name for value in values for each in ast.walk(value)):
            raise _ambiguous(name, "is bound to itself")
        return frozenset({name, *(holder for value in values for holder in self._holders(value))})

    def _is_top_level(self, binding: Binding) -> bool:
        return self._names.parents[binding.node] is self._names.module.node

    def _meanings(self, binding: Binding) -> set[str]:
        if isinstance(binding.value, ast.expr):
            return {"" if each.called_at else each.name for each in self._names.meanings(binding.value)}
        return {binding.value or ""}

    def _check_import(self, callee: ast.Name) -> None:
        """The rewrite gives this import another name, which nothing but plain reads may notice."""
        owner = self._owner(callee)
        if callee.id in self._odd_bindings or isinstance(owner.node, ast.ClassDef):
            raise decline(
                "alias",
                f"{callee.id} is global, nonlocal, deleted or a class attribute; needs to be only called",
                "call it as an attribute of infini.ops",
            )
        if owner in self._inspected:
            raise decline("alias", "the function reads its own locals, of which the old name is one")
        for binding in self._names.bindings(callee.id, callee):
            if errors_caught(binding.node, self._names.parents):
                raise decline("probed", f"line {start(binding.node)[0]} handles a failure to import the old name")

    @cached_property
    def _inspected(self) -> set[Scope]:
        reads = self._names.reads.items()
        return {scope for node, scope in reads if getattr(node, "id", None) in ("locals", "vars") and scope.parent}

    @cached_property
    def _stars(self) -> list[ast.ImportFrom]:
        statements = (each for each in self._names.imports if isinstance(each, ast.ImportFrom))
        return [each for each in statements if each.names[0].name == "*" and each.module not in MODULES]

    @cached_property
    def _bindings(self) -> dict[str, list[Binding]]:
        """In every scope."""
        found = defaultdict[str, list[Binding]](list)
        for scope in self._names.scopes:
            for name, bindings in scope.bindings.items():
                found[name] += bindings
        return found

    @cached_property
    def _odd_bindings(self) -> dict[str, set[type]]:
        """The names that something other than a plain statement binds, unbinds or shares between scopes."""
        odd = defaultdict[str, set[type]](set)
        for node in self._names.parents:
            if isinstance(node, ast.Global | ast.Nonlocal):
                for name in node.names:
                    odd[name].add(type(node))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
                odd[node.id].add(ast.Del)
            elif isinstance(node, ast.NamedExpr):
                odd[node.target.id].add(type(node))
            elif isinstance(node, ast.MatchMapping) and node.rest:
                odd[node.rest].add(type(node))
        return dict(odd)
