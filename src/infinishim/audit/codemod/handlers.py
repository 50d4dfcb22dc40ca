"""Which errors the code around a node catches."""

import ast
from collections.abc import Iterator, Mapping

from infinishim.audit.scan.python_names import last_word

Parents = Mapping[ast.AST, ast.AST]

LOOKUP_ERRORS = frozenset({"AttributeError", "ImportError", "ModuleNotFoundError", "NameError"})
"""Whoever catches one of these may be asking whether a name exists."""

UNRELATED_ERRORS = frozenset(
    {"KeyboardInterrupt", "SystemExit", "GeneratorExit", "StopIteration", "StopAsyncIteration", "CancelledError"}
    | {"OSError", "IOError", "FileNotFoundError", "ConnectionError", "BrokenPipeError", "TimeoutError", "EOFError"}
    | {"ImportError", "ModuleNotFoundError", "KeyError", "Empty", "MemoryError", "OutOfMemoryError"}
)
"""No operator raises one of these for its arguments."""

BROAD_ERRORS = frozenset({"Exception", "BaseException"})

_CATCHERS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
_JUMPS = (ast.Return, ast.Break, ast.Continue)
_RUN_BY_THE_CLASS_NAME = frozenset({"__new__", "__init__", "__post_init__", "__call__", "forward"})
_LISTENERS = ("warns", "deprecated_call", "assertWarns", "assertWarnsRegex")


def ancestry(node: ast.AST, parents: Parents) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node on the way out with its parent, as far as the function that holds them."""
    while node in parents and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield node, parents[node]
        node = parents[node]


def definition_around(node: ast.AST, parents: Parents) -> ast.AST:
    """A function, or else the module."""
    return [node, *(parent for _, parent in ancestry(node, parents))][-1]


def function_around(node: ast.AST, parents: Parents) -> str:
    """Its name; empty at the top level."""
    return getattr(definition_around(node, parents), "name", "")


def names_that_run(definition: ast.AST, parents: Parents) -> list[str]:
    """A function's own, and that of its class if making or calling an object runs it."""
    name, owner = getattr(definition, "name", ""), parents.get(definition)
    return [name, owner.name] if isinstance(owner, ast.ClassDef) and name in _RUN_BY_THE_CLASS_NAME else [name]


def words_of_call(node: ast.AST) -> Iterator[str]:
    """The names that make the value of `Model(size).eval()`, `safely(ValueError)` or `self.layer`."""
    while isinstance(node, ast.Call):
        node = node.func
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Call):
            yield node.attr
            node = node.value
    yield from filter(None, [last_word(node)])


def managers_around(node: ast.AST, parents: Parents) -> Iterator[str]:
    """The names of the context managers."""
    for child, parent in ancestry(node, parents):
        if isinstance(parent, ast.With | ast.AsyncWith) and isinstance(child, ast.stmt):
            yield from (word for item in parent.items for word in words_of_call(item.context_expr))


def swallows_errors(method: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Whether this is an `__exit__` that may return something true."""
    values = (each.value for each in ast.walk(method) if isinstance(each, ast.Return) and each.value)
    return method.name in ("__exit__", "__aexit__") and any(
        not isinstance(value, ast.Constant) or value.value for value in values
    )


def is_within(child: ast.AST, block: list[ast.stmt]) -> bool:
    """Of a child of the block's owner. Takes no longer for a long block."""
    if not block or not isinstance(child, ast.stmt):
        return False
    first, last = block[0], block[-1]
    return (first.lineno, first.col_offset) <= (child.lineno, child.col_offset) <= (last.lineno, last.col_offset)


def errors_caught(node: ast.AST, parents: Parents) -> set[str]:
    """By the last words of their names, and "Warning" if warnings are collected.

    A handler that only cleans up and raises again catches nothing.
    """
    kinds: list[ast.expr | None] = []
    for child, parent in ancestry(node, parents):
        if hasattr(parent, "handlers") and is_within(child, parent.body):  # type: ignore[attr-defined]
            kinds += [handler.type for handler in parent.handlers if not _only_cleans_up(handler)]
            kinds += [None] * any(map(_jumps, getattr(parent, "finalbody", ())))
        elif isinstance(parent, ast.With | ast.AsyncWith) and isinstance(child, ast.stmt):
            calls = [item.context_expr for item in parent.items if isinstance(item.context_expr, ast.Call)]
            kinds += [kind for call in calls for kind in _expected(call)]
            kinds += [ast.Name("Warning")] * any(map(_collects_warnings, calls))
        elif isinstance(parent, ast.Call) and last_word(parent.func) in _CATCHERS and child is not parent.func:
            kinds += parent.args[:1]
    return _named(kinds)


def errors_answered(node: ast.AST, parents: Parents) -> set[str]:
    """Those whose handlers hold the node."""
    handlers = (parent for _, parent in ancestry(node, parents) if isinstance(parent, ast.ExceptHandler))
    return _named([handler.type for handler in handlers if not _only_cleans_up(handler)])


def errors_expected(call: ast.Call) -> set[str]:
    """By a context manager such as `suppress`, wherever it is entered."""
    return _named(_expected(call))


def _expected(call: ast.Call) -> list[ast.expr | None]:
    named = (each.value for each in call.keywords if each.arg == "expected_exception")
    return [*call.args, *named] if last_word(call.func) in _CATCHERS else []


def _named(kinds: list[ast.expr | None]) -> set[str]:
    return {last_word(each) if each else "BaseException" for kind in kinds for each in getattr(kind, "elts", [kind])}


def _collects_warnings(call: ast.Call) -> bool:
    verb = last_word(call.func)
    return verb in _LISTENERS or (verb == "catch_warnings" and any(each.arg == "record" for each in call.keywords))


def _only_cleans_up(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    is_broad = handler.type is None or last_word(handler.type) in BROAD_ERRORS
    raises_again = is_broad and not handler.name and isinstance(last, ast.Raise) and last.exc is None
    return raises_again and not _jumps(handler)


def _jumps(node: ast.AST) -> bool:
    return any(isinstance(each, _JUMPS) for each in ast.walk(node))
