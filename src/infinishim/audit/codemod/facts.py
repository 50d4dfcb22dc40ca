"""What one Python module does to names that are not its own: takes them, looks for them or replaces them."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple, TypeVar

from infinishim.audit.codemod.document import lines_of, without_numbers
from infinishim.audit.codemod.handlers import (
    BROAD_ERRORS,
    LOOKUP_ERRORS,
    definition_around,
    errors_answered,
    errors_caught,
    errors_expected,
    function_around,
    names_that_run,
    swallows_errors,
    words_of_call,
)
from infinishim.audit.scan.findings import EXCUSE, LEGACY
from infinishim.audit.scan.python import parse
from infinishim.audit.scan.python_names import Names, imported, last_word
from infinishim.audit.scan.spellings import MODULES, SPELLINGS

ANY = "*"
"""For a name that is computed."""

UNKNOWN = "?"
"""For an owner that may be any object, a module included."""

FALLBACK = "fallback"
"""In place of an error, for a function that is called because other code has failed."""

Key = TypeVar("Key")

CORE_TENSORS = "infinicore"
OWN_TENSORS = "data_ptr"
"""Of a class that has only what InfiniOps asks of a tensor. Each kind is a word that its maker holds."""

SUFFIX = "_infinilm"

PACKAGES = MODULES - set(SPELLINGS)

_DEPRECATED = frozenset(entry.name for entry in LEGACY if entry.kind == "deprecated")
_SUCCESSORS = frozenset(entry.successor for entry in LEGACY)
_DOTTED = re.compile(r"[\w*]+(?:[.:][\w*]+)*")
_MAKES_CORE_TENSORS = re.compile(r"\binfinicore\.(Tensor|from_\w+|strided_\w+|empty\w*|zeros|ones|nn\.[A-Z]\w+)$")
_IMPORTERS = frozenset({"import_module", "importorskip", "find_spec", "__import__"})
_WRITERS = frozenset({"setattr", "delattr", "object", "multiple", "patch", "spy", "wrap_function_wrapper"})
_DICT_WRITERS = frozenset({"dict", "update", "setitem", "delitem", "setdefault", "pop", "__setitem__"})
_READERS = frozenset(
    {"getattr", "hasattr", "dir", "vars", "print", "repr", "str", "type", "id", "isinstance", "help", "getmembers"}
    | {"getfile", "reload", "debug", "info", "warning", "format"}
)


class Touch(NamedTuple):
    """Of the member `name` of something that is known by the last word of its own name."""

    owner: str
    name: str


class Facts:
    """The tables give the first line of each. A line with an `infinishim: ignore` comment is in none.

    Attributes:
        replaced: What it assigns, deletes, patches or hands to code that may.
        probed: What it tests for.
        spelled: The deprecated names that it writes down, other than to use the operator.
        attributes: The attributes that it sets, on any object, to something else than a module of operators.
        tried: For each function that it calls or hands on, and each module that it imports, the errors that it
            catches around that.
        catchers: The errors that each of its decorators and context managers catches.
        methods: The names of its classes' functions, which may be properties.
        taken: What it reads.
        stars: The last words of the modules that it imports whole.
        imported: Every word of the modules that it imports.
        globals: What its top-level names are imported as; "" for those that are not.
        tensors: The kinds of tensor that it makes besides torch's: `CORE_TENSORS` and `OWN_TENSORS`.
    """

    def __init__(self, text: str, stem: str) -> None:
        self.replaced: dict[Touch, int] = {}
        self.probed: dict[Touch, int] = {}
        self.spelled: dict[str, int] = {}
        self.attributes: dict[str, int] = {}
        self.tried: dict[str, dict[str, int]] = {}
        self.catchers: dict[str, dict[str, int]] = {}
        self.methods: set[str] = set()
        self.taken: set[Touch] = set()
        self.stars: set[str] = set()
        self.imported: set[str] = set()
        self.globals: dict[str, set[str]] = {}
        self.tensors: set[str] = set()
        _Reader(self, text, stem).read()


class _Reader:
    def __init__(self, facts: Facts, text: str, stem: str) -> None:
        self._facts, self._stem = facts, stem
        self._names = names = Names(parse(without_numbers(text)))
        self._parents = names.parents
        self._excused = ignored_lines(text)
        self._imports = [dotted for statement in names.imports for _, dotted in imported(statement)]
        self._modules = names.carriers({dotted.rpartition(".")[2] for dotted in self._imports} | _IMPORTERS) - {""}
        self._runs_strings = any(type(node) is ast.Name and node.id in ("exec", "eval") for node in names.reads)

    def read(self) -> None:
        facts, names = self._facts, self._names
        for statement in names.imports:
            spelled = [getattr(statement, "module", None) or "", *(alias.name for alias in statement.names)]
            facts.imported.update(words := ".".join(spelled).split("."))
            for word in words if (errors := errors_caught(statement, self._parents)) else ():
                self._note(facts.tried.setdefault(import_of(word), {}), errors, statement)
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                facts.stars.add((statement.module or "").rpartition(".")[2])
        for module, _, name in (dotted.rpartition(".") for dotted in self._imports):
            if module not in MODULES:
                facts.taken.add(Touch(module.rpartition(".")[2], name))
        for name, bindings in names.module.bindings.items():
            facts.globals[name] = {each.value if isinstance(each.value, str) else "" for each in bindings}
        if any(map(_MAKES_CORE_TENSORS.search, self._imports)):
            facts.tensors.add(CORE_TENSORS)
        for node in self._parents:
            if isinstance(node, ast.Call):
                self._trial(node)
            elif isinstance(node, ast.Yield):
                self._catch_for_others([definition_around(node, self._parents)], node)
        for node in self._parents:
            if isinstance(node, ast.Attribute):
                self._attribute(node)
            elif isinstance(node, ast.Call):
                self._call(node)
                if last_word(node.func) == "join":
                    self._string(node)
            elif isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp):
                self._string(node)
            elif isinstance(node, ast.ClassDef):
                self._class(node)
            elif isinstance(node, ast.keyword) and node.arg in _DEPRECATED:
                self._note(facts.spelled, [node.arg], node)

    def _note(self, table: dict[Key, int], keys: Iterable[Key], node: ast.AST) -> None:
        line = getattr(node, "lineno", 0)
        if line not in self._excused:
            for key in keys:
                table[key] = min(table.get(key, line), line)

    def _trial(self, call: ast.Call) -> None:
        errors = errors_caught(call, self._parents)
        if errors_answered(call, self._parents) & (LOOKUP_ERRORS | BROAD_ERRORS):
            errors.add(FALLBACK)
        if expected := errors_expected(call):  # a context manager that is kept, or returned
            is_returned = isinstance(self._parents[call], ast.Return)
            for name in filter(None, [function_around(call, self._parents)] if is_returned else self._targets(call)):
                self._note(self._facts.catchers.setdefault(name, {}), expected, call)
        tried = [(word, errors) for word in words_of_call(call.func)]
        if call.args:  # a function may be among them
            around = errors_caught(call.args[-1], self._parents)
            tried += [(last_word(arg), around) for arg in call.args]
        for word, caught in tried:
            for name in (word, *self._sources.get(word, ())) if word and caught else ():
                self._note(self._facts.tried.setdefault(name, {}), caught, call)
        if errors and isinstance(call.func, ast.Name):
            functions = list(self._definitions_around(call))
            parameters = (each for function in functions for each in ast.walk(function.args))
            if any(getattr(each, "arg", None) == call.func.id for each in parameters):
                self._catch_for_others(functions, call)

    def _definitions_around(self, node: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
        while node in self._parents:
            if isinstance(node := self._parents[node], ast.FunctionDef | ast.AsyncFunctionDef):
                yield node

    def _catch_for_others(self, functions: Iterable[ast.AST], node: ast.AST) -> None:
        """These functions run other code at `node`."""
        errors = errors_caught(node, self._parents)
        for name in (name for each in functions if errors for name in names_that_run(each, self._parents)):
            self._note(self._facts.catchers.setdefault(name, {}), errors, node)

    @cached_property
    def _sources(self) -> dict[str, set[str]]:
        """The names of what each name or attribute is given, as `Model` for `self.model = Model()`."""
        sources = defaultdict(set)
        for node in self._parents:
            if isinstance(node, ast.alias) and node.asname:
                sources[node.asname].add(node.name)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in self._targets(node.value):
                    sources[target].update(words_of_call(node.value))
        return sources

    def _may_be_missing(self, node: ast.AST) -> bool:
        by_callers = self._facts.tried.get(function_around(node, self._parents), ())
        return not LOOKUP_ERRORS.isdisjoint([*errors_caught(node, self._parents), *by_callers])

    def _replace(self, owners: Iterable[str], names: Iterable[str], node: ast.AST) -> None:
        names = list(names)
        self._note(self._facts.replaced, [Touch(owner, name) for owner in owners for name in names], node)
        self._note(self._facts.attributes, names, node)

    def _dotted(self, node: ast.AST) -> set[str]:
        """What an expression may stand for, if it can be a module or a member of one; "" for anything else."""
        root = node
        while isinstance(root, ast.Attribute) and root.attr not in self._modules:
            root = root.value
        if isinstance(root, ast.Call) and last_word(root.func) != "getattr":
            root = root.func
        if last_word(root) not in self._modules or node not in self._names.reads:
            return {""}
        return {"" if each.called_at else each.name for each in self._names.meanings(node)}

    def _owners(self, node: ast.AST) -> set[str]:
        if getattr(node, "id", None) in ("self", "cls"):
            return set()
        if isinstance(node, ast.Subscript):  # as of sys.modules
            node = node.slice
        if (text := _template(node, self._constants)) != ANY:
            return {text.rpartition(".")[2].replace(ANY, UNKNOWN)}
        owners = set()
        for dotted in self._dotted(node):
            top = dotted.partition(".")[0]
            if not dotted:
                owners |= {UNKNOWN, last_word(node)}
            elif top not in ("torch", "numpy") and (top not in sys.stdlib_module_names or top == dotted):
                owners.add(dotted.rpartition(".")[2])
        return owners

    def _attribute(self, node: ast.Attribute) -> None:
        facts = self._facts
        if not isinstance(node.ctx, ast.Load):
            self._note(facts.replaced, [Touch(owner, node.attr) for owner in self._owners(node.value)], node)
            self._note(facts.spelled, _DEPRECATED & {node.attr}, node)
            facts.taken.update(Touch(owner, node.attr) for owner in self._owners(node.value))
            if not self._is_given_a_package(node):
                self._note(facts.attributes, [node.attr], node)
            return
        if node.attr == "__dict__":
            self._namespace(node, self._owners(node.value))
        elif node.attr == "__globals__":
            self._namespace(node, {UNKNOWN})
        for dotted in self._dotted(node.value):
            if dotted not in MODULES:
                facts.taken.add(Touch(dotted.rpartition(".")[2] or UNKNOWN, node.attr))
            elif node.attr in _SUCCESSORS and self._may_be_missing(node):
                self._note(facts.probed, [Touch(dotted.rpartition(".")[2], node.attr)], node)
            if dotted and _MAKES_CORE_TENSORS.search(f"{dotted}.{node.attr}"):
                facts.tensors.add(CORE_TENSORS)

    def _is_given_a_package(self, target: ast.AST) -> bool:
        statement = self._parents[target]
        return isinstance(statement, ast.Assign | ast.AnnAssign) and self._is_package(statement.value)

    def _is_package(self, value: ast.expr | None) -> bool:
        return value is None or getattr(value, "value", ...) is None or self._dotted(value) <= PACKAGES

    def _class(self, node: ast.ClassDef) -> None:
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._note(self._facts.attributes, [statement.name], statement)
                self._facts.methods.add(statement.name)
                if not isinstance(statement, ast.ClassDef) and swallows_errors(statement):
                    self._note(self._facts.catchers.setdefault(node.name, {}), ["BaseException"], statement)
                if statement.name == OWN_TENSORS and "Tensor" not in map(last_word, node.bases):
                    self._facts.tensors.add(OWN_TENSORS)
                continue
            for each in ast.walk(statement):
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                    is_field = isinstance(self._parents[each], ast.AnnAssign)  # which a constructor may fill
                    if is_field or not self._is_given_a_package(each):
                        self._note(self._facts.attributes, [each.id], each)
                elif isinstance(each, ast.Import | ast.ImportFrom):
                    others = [name for name, dotted in imported(each) if dotted not in PACKAGES]
                    self._note(self._facts.attributes, others, each)

    def _call(self, call: ast.Call) -> None:
        verb = "getattr" if last_word(call) else last_word(call.func)
        given = {each.arg: each.value for each in call.keywords}
        args = [*call.args, *(given[key] for key in ("target", "attribute", "name") if key in given)]
        if isinstance(call.func, ast.Name) and verb in ("globals", "locals", "vars"):
            self._namespace(call, self._owners(args[0]) if args else {self._stem})
        elif isinstance(call.func, ast.Name) and verb == "exec" and len(args) == 1:
            self._replace([self._stem], [ANY], call)
        elif args and (verb in ("hasattr", "dir", "getmembers") or (verb == "getattr" and len(args) == 3)):
            parent = self._parents[call]
            named = parent.left if verb == "dir" and isinstance(parent, ast.Compare) else args[1:2] and args[1]
            name = _name(named) if named else ANY
            self._note(self._facts.probed, [Touch(owner, name) for owner in self._owners(args[0])], call)
        elif args and verb == "multiple":
            self._replace(self._owners(args[0]), [name or ANY for name in given], call)
        elif len(args) > 1 and verb in _WRITERS and (_template(args[0]) == ANY or _name(args[1]) != ANY):
            self._replace(self._owners(args[0]), [_name(args[1])], call)
        elif verb not in _READERS and verb not in _WRITERS:
            for at, arg in enumerate([*call.args, *given.values()]):
                if isinstance(arg, ast.Name | ast.Attribute):
                    name = _name(call.args[at + 1]) if at + 1 < len(call.args) else ANY
                    modules = self._dotted(arg) & PACKAGES if name == ANY else self._dotted(arg) - {""}
                    if modules:
                        self._replace([each.rpartition(".")[2] for each in modules], [name], call)

    def _namespace(self, node: ast.AST, owners: set[str]) -> None:
        """`node` is the dictionary of these owners' members."""
        parent = self._parents[node]
        call = self._parents[parent] if isinstance(parent, ast.Attribute) else parent
        if isinstance(parent, ast.Subscript) and not isinstance(parent.ctx, ast.Load):
            self._replace(owners, [_name(parent.slice)], node)
        elif isinstance(call, ast.Call) and last_word(call.func) in _DICT_WRITERS | {"exec"}:
            keys = [key for arg in call.args if arg is not node for key in getattr(arg, "keys", [arg])]
            if last_word(call.func) not in ("dict", "update"):
                keys = keys[:1]
            self._replace(owners, [*map(_name, keys), *(each.arg or ANY for each in call.keywords)], node)
        else:
            name = _name(parent.left) if isinstance(parent, ast.Compare) else ANY
            self._note(self._facts.probed, [Touch(owner, name) for owner in owners], node)

    def _string(self, node: ast.expr) -> None:
        parent = self._parents[node]
        if (
            isinstance(parent, ast.JoinedStr | ast.BinOp | ast.Expr)
            or (text := _template(node, self._constants)) == ANY
        ):
            return
        last = re.split("[.:]", text)[-1]
        is_read = isinstance(parent, ast.Call) and last_word(parent.func) in _READERS
        if ANY in last and last.endswith(SUFFIX) and not is_read:
            self._note(self._facts.spelled, [name for name in _DEPRECATED if fnmatchcase(name, last)], node)
        if self._runs_strings:
            self._note(self._facts.spelled, _DEPRECATED.intersection(re.findall(r"\w+", text)), node)
        if not _DOTTED.fullmatch(text):
            return
        *_, owner, name = UNKNOWN, *re.split("[.:]", text)
        owner, name = UNKNOWN if ANY in owner else owner, ANY if ANY in name else name
        self._facts.taken.add(Touch(owner, name))
        call = self._parents[parent] if isinstance(parent, ast.Dict) else parent
        verb = last_word(call.func) if isinstance(call, ast.Call) else ""
        if text in PACKAGES or text == "infini":
            is_stored = isinstance(parent, ast.Subscript) and not isinstance(parent.ctx, ast.Load)
            is_patched = verb in _WRITERS and not any(map(_is_name, getattr(call, "args", [])[1:2]))
            if is_stored or verb in _DICT_WRITERS or (is_patched and verb != "multiple"):
                self._replace(["ops" if text == "infini" else name], [ANY], node)
        elif verb not in _IMPORTERS:
            if name != text and text.partition(".")[0] != "torch":
                self._note(self._facts.replaced, [Touch(owner, name)], node)
            is_lookup = isinstance(parent, ast.Call) and last_word(parent) and len(parent.args) == 2
            if name in _DEPRECATED and not is_lookup and "__all__" not in self._targets(parent):
                self._note(self._facts.spelled, [name], node)

    @cached_property
    def _constants(self) -> dict[str, str]:
        """The names that are given one string, and nothing else."""
        values = defaultdict(set)
        for node in self._parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                statement = self._parents[node]
                value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
                values[node.id].add(_template(value) if value else ANY)
            elif isinstance(node, ast.arg):
                values[node.arg].add(ANY)
        return {name: texts.pop() for name, texts in values.items() if len(texts) == 1}

    def _targets(self, value: ast.AST) -> Iterator[str]:
        statement = self._parents.get(value)
        return map(last_word, getattr(statement, "targets", [getattr(statement, "target", value)]))


def ignored_lines(text: str) -> set[int]:
    return {number for number, line in enumerate(lines_of(text), 1) if EXCUSE.search(line)}


def import_of(module: str) -> str:
    """Stands for a module's top level among the names of functions."""
    return f"import {module}"


def _template(node: ast.AST, constants: Mapping[str, str] = {}) -> str:
    """The string that an expression builds, with `ANY` for each part that is computed."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return re.sub(r"\{\w*\}|%s", ANY, node.value)
    if isinstance(node, ast.Name):
        return constants.get(node.id, ANY)
    parts: list[ast.expr] = []
    if isinstance(node, ast.JoinedStr):
        parts = [each.value if isinstance(each, ast.FormattedValue) else each for each in node.values]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "join" and node.args:
        parts = [part for each in getattr(node.args[0], "elts", ()) for part in (node.func.value, each)][1:]
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mod):
        parts = [node.left, node.right] if isinstance(node.op, ast.Add) else [node.left]
    return re.sub(r"\*+", ANY, "".join(_template(part, constants) for part in parts)) or ANY


def _name(node: ast.AST) -> str:
    text = _template(node)
    return text if text.isidentifier() else ANY


def _is_name(node: ast.AST) -> bool:
    return _name(node) != ANY
