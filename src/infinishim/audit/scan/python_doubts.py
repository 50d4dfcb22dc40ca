"""Find where a Python module may reach a legacy operator by a way that cannot be followed without running it."""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Set

from infinishim.audit.scan.findings import Mention
from infinishim.audit.scan.python_names import Names, imported, last_word, start
from infinishim.audit.scan.spellings import (
    COMMON,
    DEPRECATED,
    EMBEDDED,
    FOREIGN,
    IN_PLACE,
    MODULES,
    NAMED,
    OWN,
    SPELLINGS,
    SYMBOL,
    WORDS,
)

_FRAGMENT = re.compile(r"[\w{}%]*(_infinilm|Infinilm)")
_OPEN_ENDED = re.compile(r"([\w.]+)[.:](?:\{\w*\}|%s|$)")
_TRACED_TO_A_MODULE = ("paged_attention", "relu_infinilm", "rope")
"""One operator of each module that has any."""
_MODULES_AND_PACKAGES = MODULES | {"infinicore.ops"}
_WITH_THEIR_PARENTS = MODULES | {"infini", "infinicore.nn"}
_OTHER_LIBRARIES = ("numpy.", "random.", "torch.")


class Doubts:
    def __init__(self, names: Names, trace: Callable[[str], Set[str]], holders: Set[str]) -> None:
        self._names, self._trace, self._holders = names, trace, holders
        self._found: set[Mention] = set()

    def weigh(self, node: ast.AST, call: ast.Call | None) -> None:
        """An expression that may bear an operator's name, and that was not traced to one."""
        for word in self._untraced_words(node):
            if word not in COMMON or self._is_like_ours(node, call, COMMON[word]):
                home = "infini.ops" if word in DEPRECATED else "infinicore"
                self._found.add(Mention(start(node)[0], f"{word} is not traced to {home}"))

    def all(self) -> list[Mention]:
        for node in self._names.parents:
            if type(node) is ast.Constant and isinstance(node.value, str | bytes):
                self._weigh_string(node, node.value if isinstance(node.value, str) else node.value.decode("latin-1"))
            elif (owner := _looked_into(node)) and self._holds_operators(owner) and not self._is_a_dtype(node):
                self._found.add(Mention(start(node)[0], f"a member of {ast.unparse(owner)} is chosen at run time"))
            elif type(node) is ast.Call and last_word(node.func) == "globals":
                for module in MODULES.intersection(star[:-1] for star in self._names.stars):
                    self._found.add(Mention(node.lineno, f"a member of {module} is chosen at run time"))
            elif type(node) is ast.MatchClass:
                self._weigh_pattern(node)
            elif type(node) is ast.Attribute:
                self._weigh_symbol(node, node.attr)
            elif _runs_text(node) and any(map(self._is_anothers_docstring, ast.walk(node))):
                self._found.add(Mention(start(node)[0], "another module's docstring is run"))
        words = self._names.carriers({*self._holders, "nn", "import_module", "__import__", "importorskip"})
        for node in self._names.reads if self._holders else ():
            if last_word(node) not in words and last_word(getattr(node, "func", node)) not in words:
                continue
            if self._imports_by_a_variable(node):
                self._found.add(Mention(start(node)[0], "a module of operators may be imported by a computed name"))
            if self._names.is_put_to_use(node) and self._is_a_module_of_ours(node):
                self._found.add(Mention(start(node)[0], f"{ast.unparse(node)} is handed on as a value"))
        for node in self._names.imports:
            if isinstance(self._names.parents[node], ast.ClassDef):
                for name in (name for _, name in imported(node) if name in SPELLINGS):
                    self._found.add(Mention(node.lineno, f"{_last(name)} is imported into a class"))
        return sorted(self._found)

    def _weigh_pattern(self, pattern: ast.MatchClass) -> None:
        """As in `case object(relu_infinilm=run)`, which takes the attribute."""
        statement: ast.AST = pattern
        while not isinstance(statement, ast.Match):
            statement = self._names.parents[statement]
        for word in WORDS.intersection(map(_stem, pattern.kwd_attrs)):
            if word not in COMMON or any(map(self._holds_operators, ast.walk(statement.subject))):
                self._found.add(Mention(pattern.lineno, f"a pattern takes {word}"))

    def _weigh_symbol(self, node: ast.AST, word: str) -> None:
        is_wrapped = self._calls_foreign_code and word not in WORDS and word.isidentifier()
        if named := (EMBEDDED.search(word) if is_wrapped else None) or (word.startswith("_Z") and SYMBOL.search(word)):
            self._found.add(Mention(start(node)[0], f"a native symbol names {named[0]}"))

    @functools.cached_property
    def _calls_foreign_code(self) -> bool:
        return any(name.partition(".")[0] in FOREIGN for node in self._names.imports for _, name in imported(node))

    @functools.cached_property
    def _may_run_its_docstrings(self) -> bool:
        reads = self._names.reads
        return any(map(_runs_text, reads)) and any(last_word(node) in ("__doc__", "getdoc") for node in reads)

    def _is_anothers_docstring(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and last_word(node.func) == "getdoc" and node.args:
            return any(each.name for each in self._names.meanings(node.args[0]))
        return last_word(node) == "__doc__" and any(each.name for each in self._names.meanings(node))

    def _is_a_module_of_ours(self, node: ast.AST) -> bool:
        names = {each.name for each in self._names.meanings(node) if not each.called_at}
        return any(name in _WITH_THEIR_PARENTS and name not in SPELLINGS for name in names)

    def _imports_by_a_variable(self, node: ast.AST) -> bool:
        """As in `import_module(os.getenv("BACKEND", "infinicore"))`."""
        if type(node) is not ast.Call or last_word(node.func) not in ("import_module", "__import__") or not node.args:
            return False
        return not isinstance(node.args[0], ast.Constant | ast.JoinedStr) and self._quotes_a_module

    @functools.cached_property
    def _quotes_a_module(self) -> bool:
        return any(type(node) is ast.Constant and node.value in MODULES for node in self._names.parents)

    def _is_a_dtype(self, lookup: ast.AST) -> bool:
        """As in `getattr(infinicore, config.torch_dtype)`, and not `getattr(ops, KERNELS[x.dtype])`."""
        if not isinstance(lookup, ast.Call) or len(lookup.args) < 2 or "dtype" not in ast.unparse(lookup.args[1]):
            return False
        is_called = getattr(self._names.parents[lookup], "func", None) is lookup
        return not is_called and not any(each.name.endswith("ops") for each in self._names.meanings(lookup.args[0]))

    def _untraced_words(self, node: ast.AST) -> Iterator[str]:
        word = last_word(node)
        for meaning in self._names.meanings(node):
            if meaning.called_at or (meaning.name.startswith(_OTHER_LIBRARIES) and word not in DEPRECATED):
                continue
            if meaning.name:
                is_alias = meaning.origin is not node
                if not is_alias and not self._is_settled(meaning.name) and _stem(_last(meaning.name)) in WORDS:
                    yield _stem(_last(meaning.name))
            elif _stem(word) in WORDS and not self._names.is_bound(node):
                from_stars = [self._is_settled(star + word) for star in self._names.stars]
                if not (isinstance(node, ast.Name) and any(from_stars)):
                    yield _stem(word)

    def _is_settled(self, name: str) -> bool:
        return self._trace(name) == {OWN}

    def _is_like_ours(self, node: ast.AST, call: ast.Call | None, arguments: int) -> bool:
        if call is None:
            spelled = [ast.unparse(node), *(each.name for each in self._names.meanings(node))]
            return any(re.search(r"\b(_?infinicore|functional|F)\b", each) for each in spelled)
        unpacks = any(isinstance(each, ast.Starred) for each in call.args) or not all(k.arg for k in call.keywords)
        return unpacks or len(call.args) + len(call.keywords) >= arguments

    def _holds_operators(self, owner: ast.AST) -> bool:
        if isinstance(owner, ast.Subscript) and getattr(owner.slice, "value", None) in MODULES:  # of sys.modules
            return True
        if isinstance(owner, ast.Attribute) and owner.attr in self._holders and self._is_out_of_sight(owner):
            return True
        return any(
            each.name in MODULES
            or any(
                self._trace(f"{each.name}.{word}") - {"", OWN, f"{each.name}.{word}"} for word in _TRACED_TO_A_MODULE
            )
            for each in self._names.meanings(owner)
            if each.name and not each.called_at
        )

    def _is_out_of_sight(self, attribute: ast.Attribute) -> bool:
        """Whether it is of an object, such as an instance whose base class set it."""
        owners = [each.name for each in self._names.meanings(attribute.value)]
        return not self._names.is_bound(attribute) and any(self._trace(each) == {OWN} or not each for each in owners)

    def _weigh_string(self, node: ast.Constant, text: str) -> None:
        parent = self._names.parents[node]
        if isinstance(parent, ast.Expr) and not self._may_run_its_docstrings:  # prose, but for a doctest's code
            lines = (line.lstrip() for line in text.split("\n"))
            text = "\n".join(line for line in lines if line.startswith((">>> ", "... ")))
        elif _is_literal_lookup(parent, node) or _is_in_all(self._names.parents.get(parent)):
            self._weigh_symbol(node, text)
            return
        if named := NAMED.search(text):
            self._found.add(Mention(node.lineno, f"a string names {_last(named[0])}"))
        elif text in COMMON and isinstance(parent, ast.Call) and last_word(parent.func).endswith(("getter", "caller")):
            self._found.add(Mention(node.lineno, f"a string names {text}"))
        elif (fragment := _FRAGMENT.fullmatch(text)) and self._is_joined(node, text):
            self._found.add(Mention(node.lineno, f"a name that ends in {fragment[1]} is put together"))
        elif module := self._module_opened_by(node, text):
            self._found.add(Mention(node.lineno, f"a member of {module} is chosen at run time"))
        else:
            self._weigh_symbol(node, text)

    def _module_opened_by(self, node: ast.AST, text: str) -> str | None:
        """As in `"infini.ops." + name`."""
        match = _OPEN_ENDED.match(text)
        if match and self._is_joined(node, text) and self._spells_a_module(match[1]) and not self._is_for_people(node):
            return match[1]
        return None

    def _is_for_people(self, text: ast.AST) -> bool:
        """Whether it is printed, or a `repr`, so that nothing is looked up by it."""
        while isinstance(taker := self._names.parents[text], ast.JoinedStr | ast.BinOp):
            text = taker
        if isinstance(taker, ast.Return):
            return getattr(self._names.parents[taker], "name", "") in ("__repr__", "__str__")
        is_raised = isinstance(self._names.parents.get(taker), ast.Raise)
        return isinstance(taker, ast.Call) and (is_raised or last_word(taker.func) == "print")

    def _spells_a_module(self, text: str) -> bool:
        first, dot, rest = text.partition(".")
        meanings = [first, *(each.value for each in self._names.module.bindings.get(first, ()))]
        return any(f"{each}{dot}{rest}" in _MODULES_AND_PACKAGES for each in meanings)

    def _is_joined(self, node: ast.AST, text: str) -> bool:
        is_piece = isinstance(self._names.parents[node], ast.JoinedStr | ast.BinOp | ast.AugAssign)
        return is_piece or "{" in text or "%" in text


def _last(dotted: str) -> str:
    return re.split("[.:]", dotted)[-1]


def _stem(word: str) -> str:
    return word[:-1] if word in IN_PLACE else word


def _runs_text(node: ast.AST) -> bool:
    return type(node) is ast.Call and getattr(node.func, "id", None) in ("exec", "eval")


def _is_literal_lookup(call: ast.AST, name: ast.AST) -> bool:
    return isinstance(call, ast.Call) and call.args[1:2] == [name] and last_word(call.func) in ("getattr", "hasattr")


def _is_in_all(statement: ast.AST | None) -> bool:
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    return getattr(targets[0], "id", None) == "__all__"


def _looked_into(node: ast.AST) -> ast.expr | None:
    """The object whose members an expression takes by a name that is not written out."""
    if type(node) is ast.Attribute:
        return node.value if node.attr in ("__dict__", "__getattribute__") else None
    if type(node) is not ast.Call or not node.args:
        return None
    function = last_word(node.func)
    is_computed = function == "getattr" and len(node.args) > 1 and not isinstance(node.args[1], ast.Constant)
    is_getter = isinstance(node.func, ast.Call) and last_word(node.func.func) in ("attrgetter", "methodcaller")
    return node.args[0] if is_computed or is_getter or function in ("vars", "getmembers") else None
