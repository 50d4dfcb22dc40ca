"""What the names in a Python module stand for, as far as imports and plain assignments tell."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .spellings import starred

Position = tuple[int, int]
Stretch = tuple[Position, Position]

_END = (1 << 30, 0)
_EVERYWHERE = ((0, 0), _END)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IMPORTERS = ("importlib.import_module", "pytest.importorskip")


class Meaning(NamedTuple):
    name: str
    """Dotted, from the top-level package; empty if unknown."""
    origin: ast.AST | None = None
    """The expression that first spelled it."""
    called_at: ast.Call | None = None
    """Set if the value is not the thing named, but what this call of it returned."""


_UNKNOWN = frozenset({Meaning("")})


class Binding(NamedTuple):
    after: Position
    block: Stretch | None
    """The stretch of source in which it is sure to have happened; None if there is none."""
    value: ast.expr | str | None
    """An expression, a dotted name, or None if unknown."""
    node: ast.AST


@dataclass(eq=False)
class Scope:
    node: ast.AST
    parent: "Scope | None" = None
    bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))
    owners: dict[str, "Scope"] = field(default_factory=dict)
    """Where the names that it declares global or nonlocal live."""


def start(node: ast.AST) -> Position:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> Position:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def _is_own_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")


def _literal(call: ast.Call, at: int) -> str | None:
    value = getattr(call.args[at], "value", None) if len(call.args) > at else None
    return value if isinstance(value, str) else None


class Names:
    """One module's scopes and bindings.

    Attributes:
        parents: Of every node but the module.
        reads: The scope of each name, attribute and call that the module evaluates.
    """

    def __init__(self, tree: ast.Module) -> None:
        self.module = Scope(tree)
        self.parents: dict[ast.AST, ast.AST] = {}
        self.reads: dict[ast.expr, Scope] = {}
        self.imports: list[ast.Import | ast.ImportFrom] = []
        self._meanings: dict[ast.AST, frozenset[Meaning]] = {}
        pending: list[tuple[ast.AST, Scope, Stretch]] = [(tree, self.module, _EVERYWHERE)]
        while pending:
            node, scope, block = pending.pop()
            self._note(node, scope, block)
            pending += reversed(self._children(node, scope, block))

    def meanings(self, node: ast.AST) -> frozenset[Meaning]:
        """All that an expression may stand for."""
        if node not in self._meanings:
            self._meanings[node] = _UNKNOWN  # ends a cycle of aliases
            self._meanings[node] = frozenset(self._evaluate(node))
        return self._meanings[node]

    def bindings(self, name: str, at: ast.expr) -> list[Binding]:
        """Those of `name` that may be in force where `at` is evaluated."""
        scope: Scope | None = self.reads[at]
        position = start(at)
        while scope is not None:
            if name in scope.bindings and (scope is self.reads[at] or not isinstance(scope.node, ast.ClassDef)):
                found = _in_force(scope.bindings[name], position)
                if found or not isinstance(scope.node, ast.ClassDef):
                    return found or scope.bindings[name]
            if not isinstance(scope.node, ast.ClassDef):
                position = _END  # a function runs later, when the scopes around it have bound their names
            scope = scope.parent
        return []

    def is_aliased(self, node: ast.AST) -> bool:
        """Whether the expression is assigned to names that `meanings` follows."""
        parent = self.parents[node]
        if isinstance(parent, ast.BoolOp) or (isinstance(parent, ast.IfExp) and node is not parent.test):
            return self.is_aliased(parent)
        if isinstance(parent, ast.Tuple):
            parent = self.parents[parent]
        if not isinstance(parent, ast.Assign | ast.AnnAssign):
            return False
        targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
        leaves = [leaf for target in targets for leaf in getattr(target, "elts", [target])]
        return all(isinstance(leaf, ast.Name) or _is_own_attribute(leaf) for leaf in leaves)

    def _evaluate(self, node: ast.AST) -> Iterable[Meaning]:
        if isinstance(node, ast.Name):
            return self._values(self.bindings(node.id, node), node)
        if isinstance(node, ast.Attribute):
            if _is_own_attribute(node) and (owner := _class_around(self.reads[node])):
                keys = (node.attr, f".{node.attr}")
                return self._values([each for key in keys for each in owner.bindings.get(key, ())], node)
            return self._member(node.value, node.attr, node)
        if isinstance(node, ast.Call):
            if getattr(node.func, "id", None) == "getattr" and (attribute := _literal(node, 1)):
                return self._member(node.args[0], attribute, node)
            callees = [each for each in self.meanings(node.func) if each.name and not each.called_at]
            if (module := _literal(node, 0)) and any(each.name in _IMPORTERS for each in callees):
                return [Meaning(module, node)]
            return [each._replace(called_at=node) for each in callees] or _UNKNOWN
        if isinstance(node, ast.IfExp):
            return self.meanings(node.body) | self.meanings(node.orelse)
        if isinstance(node, ast.BoolOp):
            return [meaning for value in node.values for meaning in self.meanings(value)]
        return () if isinstance(node, ast.Constant) and node.value is None else _UNKNOWN

    def _member(self, owner: ast.AST, attribute: str, node: ast.AST) -> list[Meaning]:
        return [
            Meaning(f"{each.name}.{attribute}", node) if each.name and not each.called_at else Meaning("")
            for each in self.meanings(owner)
        ]

    def _values(self, bindings: list[Binding], node: ast.AST) -> Iterable[Meaning]:
        if not bindings:
            yield from _UNKNOWN
        for binding in bindings:
            if isinstance(binding.value, ast.expr):
                yield from self.meanings(binding.value)
            else:
                yield Meaning(binding.value, node) if binding.value else Meaning("")

    def _children(self, node: ast.AST, scope: Scope, block: Stretch) -> list[tuple[ast.AST, Scope, Stretch]]:
        opens = isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS))
        inner = Scope(node, scope) if opens else scope
        children = []
        for key in node._fields:
            value = getattr(node, key, None)
            if key == "ctx" or not value or not isinstance(value, list | ast.AST):
                continue
            items = [item for item in value if isinstance(item, ast.AST)] if isinstance(value, list) else [value]
            where, stretch = scope, block
            if opens and (key == "body" or isinstance(node, _COMPREHENSIONS)):
                where, stretch = inner, _EVERYWHERE
            elif items and isinstance(items[0], ast.stmt) and not isinstance(node, ast.Module | ast.With):
                stretch = (start(items[0]), end(items[-1]))
            for item in items:
                self.parents[item] = node
                children.append((item, where, stretch))
        if isinstance(node, _FUNCTIONS):
            for parameter in ast.iter_child_nodes(node.args):
                if isinstance(parameter, ast.arg):
                    inner.bindings[parameter.arg].append(Binding((0, 0), _EVERYWHERE, None, parameter))
        return children

    def _note(self, node: ast.AST, scope: Scope, block: Stretch) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            if isinstance(node.ctx, ast.Load):
                self.reads[node] = scope
            elif isinstance(node.ctx, ast.Store):
                self._note_assignment(node, scope, block)
        elif isinstance(node, ast.Call):
            self.reads[node] = scope
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            _bind(scope, node.name, Binding(end(node), block, None, node))
        elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            _bind(scope, node.name, Binding(start(node), None, None, node))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.append(node)
            for name, dotted in imported(node):
                _bind(scope, name, Binding(end(node), block, dotted, node))
        elif isinstance(node, ast.Global | ast.Nonlocal) and scope.parent:
            scope.owners.update(dict.fromkeys(node.names, self.module if type(node) is ast.Global else scope.parent))

    def _note_assignment(self, target: ast.Name | ast.Attribute, scope: Scope, block: Stretch) -> None:
        statement = parent = self.parents[target]
        value = None
        if isinstance(parent, ast.Tuple) and isinstance(outer := self.parents[parent], ast.Assign):
            statement = outer
            if isinstance(outer.value, ast.Tuple) and len(outer.value.elts) == len(parent.elts):
                value = outer.value.elts[parent.elts.index(target)]
        elif isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            if (value := parent.value) is None:
                return
        else:
            statement = target
        if isinstance(target, ast.Name):
            _bind(scope, target.id, Binding(end(statement), block, value, statement))
        elif _is_own_attribute(target) and (owner := _class_around(scope)):
            owner.bindings[f".{target.attr}"].append(Binding((0, 0), None, value, statement))


def imported(node: ast.Import | ast.ImportFrom) -> Iterable[tuple[str, str]]:
    """The names that an import binds, each with what it stands for. Of a star, those that matter here."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            package = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (package, package)
            continue
        module = "." * node.level + (node.module or "")
        if alias.name != "*":
            yield alias.asname or alias.name, f"{module}.{alias.name}"
        else:
            yield from ((name, f"{module}.{name}") for name in starred(module))


def _bind(scope: Scope, name: str, binding: Binding) -> None:
    if name in scope.owners:
        scope.owners[name].bindings[name].append(binding._replace(after=(0, 0), block=None))
    else:
        scope.bindings[name].append(binding)


def _in_force(bindings: list[Binding], position: Position) -> list[Binding]:
    earlier = [binding for binding in bindings if binding.after <= position]
    sure = (each.after for each in earlier if each.block and each.block[0] <= position <= each.block[1])
    latest = max(sure, default=(0, 0))
    return [binding for binding in earlier if binding.after >= latest or binding.block is None]


def _class_around(scope: Scope | None) -> Scope | None:
    while scope is not None and not isinstance(scope.node, ast.ClassDef):
        scope = scope.parent
    return scope
