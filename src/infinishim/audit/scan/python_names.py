"""What the names in a Python module stand for, as far as imports and plain assignments tell."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Set
from typing import NamedTuple

from infinishim.audit.scan.python_scopes import Binding, Position, Scope, Span, Stretch
from infinishim.audit.scan.spellings import starred

_END = (1 << 30, 0)
_EVERYWHERE = ((0, 0), _END)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = {*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef}
_BINDERS = {
    ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar, ast.Import,
    ast.ImportFrom, ast.Global, ast.Nonlocal,
}  # fmt: skip
_BLOCKS = ("body", "orelse", "finalbody")
_LEAVES = ("ctx", "op")
_IMPORTERS = ("importlib.import_module", "pytest.importorskip")
_LOOKS = (ast.Attribute, ast.Compare, ast.UnaryOp, ast.Expr, ast.FormattedValue, ast.Subscript)
_INSPECTORS = (
    "getattr", "hasattr", "setattr", "delattr", "vars", "getmembers", "dir", "isinstance", "issubclass", "print",
    "object", "reload",
)  # fmt: skip


class Meaning(NamedTuple):
    name: str
    """Dotted, from the top-level package; empty if unknown."""
    origin: ast.AST | None = None
    """The expression that first spelled it, or an `_Origins` of several."""
    called_at: ast.Call | None = None
    """Set if the value is not the thing named, but what this call of it returned."""


_UNKNOWN = frozenset({Meaning("")})
_FEW = 16


class _Origins(ast.AST):
    def __init__(self, parts: Iterable[ast.AST | None] = ()) -> None:
        self.parts = list(parts)


def _merged(meanings: frozenset[Meaning]) -> frozenset[Meaning]:
    """If many differ only in where they were written, one for all of them. It keeps the last `called_at`."""
    if len(meanings) <= _FEW + 3 * len({each.name for each in meanings}):
        return meanings
    groups = defaultdict(list)
    for each in meanings:
        groups[each.name, not each.origin, not each.called_at].append(each)
    merged = []
    for group in groups.values():
        last = max(group, key=lambda each: end(each.called_at) if each.called_at else (0, 0))
        is_several = len(group) > 1 and last.origin
        merged.append(last._replace(origin=_Origins(each.origin for each in group)) if is_several else last)
    return frozenset(merged)


def origins(meanings: Iterable[Meaning]) -> set[ast.AST | None]:
    """The expressions that first spelled them."""
    found: set[ast.AST | None] = set()
    pending = [each.origin for each in meanings]
    while pending:
        if (origin := pending.pop()) not in found:
            found.add(origin)
            pending += origin.parts if isinstance(origin, _Origins) else ()
    return found


def start(node: ast.AST) -> Position:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> Position:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def _is_own_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")


def _literal(call: ast.Call, at: int) -> str | None:
    value = getattr(call.args[at], "value", None) if len(call.args) > at else None
    return value if isinstance(value, str) else None


def last_word(node: ast.AST) -> str:
    """Of a name, an attribute or a `getattr` with a literal; else empty."""
    if type(node) is ast.Call:
        return (_literal(node, 1) or "") if getattr(node.func, "id", None) == "getattr" else ""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _last_words(value: ast.expr | str) -> list[str]:
    """Of each expression that `value` may be, or be made by."""
    if isinstance(value, str):
        return [value.rpartition(".")[2]]
    if isinstance(value, ast.IfExp | ast.BoolOp):
        choices = value.values if isinstance(value, ast.BoolOp) else (value.body, value.orelse)
        return [word for choice in choices for word in _last_words(choice)]
    return [last_word(value), *(_last_words(value.func) if isinstance(value, ast.Call) else ())]


class Names:
    """One module's scopes and bindings.

    Attributes:
        scopes: All of them, the module's first.
        parents: Of every node but the module.
        reads: The scope of each name, attribute and call that the module evaluates.
    """

    def __init__(self, tree: ast.Module, through_stars: bool = False) -> None:
        """With `through_stars`, a name that nothing binds may come from any module imported with a star."""
        self.module = Scope(tree)
        self.scopes = [self.module]
        self.parents: dict[ast.AST, ast.AST] = {}
        self.reads: dict[ast.AST, Scope] = {}
        self.imports: list[ast.Import | ast.ImportFrom] = []
        self._assigned: list[tuple[str, ast.expr | str]] = []
        self._meanings: dict[ast.AST, frozenset[Meaning] | None] = {}
        """None while it is being worked out, which ends a cycle of aliases."""
        self._cycles = 0
        self._spanned: dict[Span, frozenset[Meaning]] = {}
        self._visit(tree, self.module, _EVERYWHERE)
        stars = [node for node in self.imports if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"]
        self._stars = [(start(node), _prefix(node)) for node in stars if through_stars]
        self.stars = [prefix for _, prefix in self._stars]
        for scope in self.scopes:
            for name in scope.owners.keys() & scope.bindings.keys():
                moved = [binding._replace(after=(0, 0), block=None) for binding in scope.bindings.pop(name)]
                _home(name, scope).bindings[name] += moved
        self._top_level = {binding.node for bindings in self.module.bindings.values() for binding in bindings}

    def meanings(self, node: ast.AST) -> frozenset[Meaning]:
        """All that an expression may stand for."""
        if node not in self._meanings:
            self._meanings[node] = None
            self._meanings[node] = frozenset(self._evaluate(node))
        if (found := self._meanings[node]) is None:
            self._cycles += 1
            return _UNKNOWN
        return found

    def bindings(self, name: str, at: ast.AST) -> list[Binding]:
        """Those of `name` that may be in force where `at` is evaluated."""
        return [binding for span in self._spans(name, at) for binding in span.bindings]

    def _spans(self, name: str, at: ast.AST) -> list[Span]:
        scope: Scope | None = self.reads[at]
        position = start(at)
        while scope is not None:
            if scope.owners.get(name) is self.module and (scope is self.reads[at] or type(scope.node) in _FUNCTIONS):
                scope, position = self.module, _END
            if name in scope.bindings and (scope is self.reads[at] or not isinstance(scope.node, ast.ClassDef)):
                found = scope.in_force(name, position)
                if found or not isinstance(scope.node, ast.ClassDef):
                    return found or scope.ever(name)
            if not isinstance(scope.node, ast.ClassDef):
                position = _END  # a function runs later, when the scopes around it have bound their names
            scope = scope.parent
        return []

    def bindings_of(self, node: ast.AST) -> list[Binding]:
        """Of a name or an attribute of `self`; none for any other expression."""
        return [binding for span in self._spans_of(node) for binding in span.bindings]

    def is_bound(self, node: ast.AST) -> bool:
        return bool(self._spans_of(node))

    def _spans_of(self, node: ast.AST) -> list[Span]:
        if isinstance(node, ast.Name):
            return self._spans(node.id, node)
        if _is_own_attribute(node) and (owner := _class_around(self.reads.get(node))):
            return [each for key in (last_word(node), f".{last_word(node)}") for each in owner.ever(key)]
        return []

    def carriers(self, words: Set[str]) -> set[str]:
        """These words, and each name or attribute of `self` that an import or assignment may make stand for one."""
        takers = defaultdict(list)
        for name, value in self._assigned:
            for word in _last_words(value):
                takers[word].append(name)
        found = set(words)
        pending = list(found & takers.keys())
        while pending:
            more = set(takers.pop(pending.pop(), ())) - found
            found |= more
            pending += more
        return found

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

    def is_put_to_use(self, node: ast.AST) -> bool:
        """Whether the value is called or handed on, and not just aliased, tested, looked into or named as a type."""
        parent = self.parents[node]
        if isinstance(parent, ast.BoolOp | ast.BinOp | ast.IfExp) and node is not getattr(parent, "test", None):
            return self.is_put_to_use(parent)
        if isinstance(parent, ast.Call) and node is not parent.func:
            return last_word(parent.func) not in _INSPECTORS
        is_a_type_or_test = any(node is getattr(parent, key, None) for key in ("annotation", "returns", "test"))
        return not (is_a_type_or_test or isinstance(parent, _LOOKS) or self.is_aliased(node))

    def _evaluate(self, node: ast.AST) -> Iterable[Meaning]:
        if isinstance(node, ast.Name) or _is_own_attribute(node):
            return self._values(self._spans_of(node), node)
        if isinstance(node, ast.Attribute):
            return self._member(node.value, node.attr, node)
        if isinstance(node, ast.Call):
            if getattr(node.func, "id", None) == "getattr" and (attribute := _literal(node, 1)):
                return self._member(node.args[0], attribute, node)
            callees = [each for each in self.meanings(node.func) if each.name and not each.called_at]
            if last_word(node.func) == "__import__" and (module := _literal(node, 0)):
                has_fromlist = len(node.args) > 3 or any(each.arg == "fromlist" for each in node.keywords)
                return [Meaning(module if has_fromlist else module.partition(".")[0], node)]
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

    def _values(self, spans: list[Span], node: ast.AST) -> Iterable[Meaning]:
        firsts = [span.timeline.bindings[span.first] for span in spans]
        if not spans:
            yield from _UNKNOWN
            if isinstance(node, ast.Name):
                yield from (Meaning(star + node.id, node) for star in self.stars)
        elif self._stars and isinstance(node, ast.Name) and firsts[0].node in self._top_level:
            # A star counts unless a binding is sure to come after it.
            last = max((binding.after for binding in firsts if binding.block == _EVERYWHERE), default=(0, 0))
            yield from (Meaning(star + node.id, node) for at, star in self._stars if at > last)
        for span in spans:
            for each in self._bound_in(span):
                yield each if each.origin or not each.name else each._replace(origin=node)

    def _bound_in(self, span: Span) -> frozenset[Meaning]:
        """What an import binds has no origin until it is read."""
        if span.stop - span.first == 1:
            value = span.bindings[0].value
            return self.meanings(value) if isinstance(value, ast.expr) else frozenset({Meaning(value or "")})
        if span in self._spanned:
            return self._spanned[span]
        (left, right), cycles = span.split(), self._cycles
        found = _merged(self._bound_in(left) | self._bound_in(right))
        if cycles == self._cycles:  # else it lacks what the cycle cut off
            self._spanned[span] = found
        return found

    def _visit(self, node: ast.AST, scope: Scope, block: Stretch) -> None:
        """Most of a scan's time goes here, so the commonest nodes take the shortest way."""
        kind = type(node)
        if kind is ast.Name or kind is ast.Attribute or kind is ast.Call:
            context = type(getattr(node, "ctx", None))
            if context is ast.Store:
                self._note_assignment(node, scope, block)
            elif context is not ast.Del:
                self.reads[node] = scope
            if kind is ast.Name:
                return
        elif kind in _BINDERS:
            self._note(node, scope, block)
        inner = self._open(node, scope) if kind in _SCOPES else None
        for key in node._fields:
            children = getattr(node, key, None)
            if type(children) is not list:
                if key in _LEAVES or not isinstance(children, ast.AST):
                    continue
                children = [children]
            where, stretch = scope, block
            if inner and (key == "body" or kind in _COMPREHENSIONS):
                where, stretch = inner, _EVERYWHERE
            elif key in _BLOCKS and children and kind is not ast.Module and kind is not ast.With:
                stretch = (start(children[0]), end(children[-1]))
            for child in children:
                if isinstance(child, ast.AST):
                    self.parents[child] = node
                    if type(child) is not ast.Constant:
                        self._visit(child, where, stretch)

    def _open(self, node: ast.AST, around: Scope) -> Scope:
        scope = Scope(node, around)
        self.scopes.append(scope)
        if isinstance(node, _FUNCTIONS):
            given = node.args
            for parameter in filter(
                None, (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
            ):
                scope.bindings[parameter.arg].append(Binding((0, 0), _EVERYWHERE, None, parameter))
        return scope

    def _note(self, node: ast.AST, scope: Scope, block: Stretch) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            _bind(scope, node.name, Binding(end(node), block, None, node))
        elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            _bind(scope, node.name, Binding(start(node), None, None, node))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.append(node)
            for name, dotted in imported(node):
                _bind(scope, name, Binding(end(node), block, dotted, node))
                self._assigned.append((name, dotted))
        elif isinstance(node, ast.Global | ast.Nonlocal) and scope.parent:
            scope.owners.update(dict.fromkeys(node.names, self.module if type(node) is ast.Global else scope.parent))

    def _note_assignment(self, target: ast.AST, scope: Scope, block: Stretch) -> None:
        statement = parent = self.parents[target]
        value = None
        if isinstance(parent, ast.Tuple) and isinstance(outer := self.parents[parent], ast.Assign):
            statement = outer
            if isinstance(outer.value, ast.Tuple) and len(outer.value.elts) == len(parent.elts):
                value = dict[ast.AST, ast.expr](zip(parent.elts, outer.value.elts, strict=True))[target]
        elif isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            if (value := parent.value) is None:
                return
        else:
            statement = target
        if value is not None:
            self._assigned.append((last_word(target), value))
        if isinstance(target, ast.Name):
            _bind(scope, target.id, Binding(end(statement), block, value, statement))
        elif isinstance(target, ast.Attribute) and _is_own_attribute(target) and (owner := _class_around(scope)):
            owner.bindings[f".{target.attr}"].append(Binding((0, 0), None, value, statement))


def _prefix(node: ast.ImportFrom) -> str:
    return "." * node.level + (f"{node.module}." if node.module else "")


def imported(node: ast.Import | ast.ImportFrom) -> Iterable[tuple[str, str]]:
    """The names that an import binds, each with what it stands for. Of a star, those that matter here."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            package = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (package, package)
            continue
        prefix = _prefix(node)
        if alias.name != "*":
            yield alias.asname or alias.name, prefix + alias.name
        else:
            yield from ((name, prefix + name) for name in starred(prefix[:-1]))


def _bind(scope: Scope, name: str, binding: Binding) -> None:
    scope.bindings[name].append(binding)


def _home(name: str, declaring: Scope) -> Scope:
    """Where a name that is declared global or nonlocal lives."""
    scope = declaring.owners[name]
    while scope.parent and (isinstance(scope.node, ast.ClassDef) or name not in scope.bindings):
        scope = scope.parent
    return scope


def _class_around(scope: Scope | None) -> Scope | None:
    while scope is not None and not isinstance(scope.node, ast.ClassDef):
        scope = scope.parent
    return scope
