"""Follow braces through C++ tokens: which namespace, class or function a token is in, and what is aliased there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Name = tuple[str, ...]
"""`a::b::c` is ("a", "b", "c")."""

_CLASS_KEYS = ("class", "struct")
_DEEPEST = 8  # namespaces; those that hold operators are far shallower
_NOT_FUNCTIONS = ("__attribute__", "__launch_bounds__", "__declspec", "alignas", "decltype")


@dataclass(eq=False)
class Alias:
    name: Name
    at: int
    """The index of the last token of `name`."""
    home: Name = ()
    """The namespace that declares it."""
    is_used: bool = False


@dataclass
class Scope:
    kind: Literal["namespace", "class", "code"]
    namespace: Name = ()
    owners: frozenset[str] = frozenset()
    """The words that name the classes and the function around it, base classes included."""
    aliases: dict[str, Alias] = field(default_factory=dict)
    opened: tuple[Name, ...] = ()
    """By `using namespace`."""
    function: Name = ()
    """The function around it, as its definition spells it."""

    def expand(self, name: Name) -> Name:
        for at, word in enumerate(name):
            if (alias := self.aliases.get(word)) and (not at or alias.home[-1:] == name[at - 1 : at]):
                alias.is_used = True
                return alias.name + name[at + 1 :]
        return name

    def candidates(self, name: Name) -> list[Name]:
        """What `name` may be in full, if it is not declared in this file."""
        around = [self.namespace[:length] for length in range(len(self.namespace) + 1)]
        return [prefix + name for prefix in (*around, *self.opened)]

    def enter(self, head: Sequence[str]) -> "Scope":
        """The scope that a brace opens, given the tokens between it and the statement before."""
        inner = Scope("code", self.namespace, self.owners, self.aliases, self.opened, self.function)
        if "namespace" in head:
            inner.kind = "namespace"
            names = filter(str.isidentifier, head[head.index("namespace") + 1 :])
            inner.namespace = (*self.namespace, *names)[:_DEEPEST]
        elif len(head) > 1 and head[-2] == "extern":
            inner.kind = "namespace"
        elif (words := class_head(head)) is not None:
            inner.kind = "class"
            inner.owners |= words
        elif self.kind != "code":
            inner.function = function_name(head)
            inner.owners |= set(inner.function)
        return inner


def _past_template(head: Sequence[str]) -> Sequence[str]:
    """What follows `template <...>`, whose parameters may be spelled `class T`."""
    if "template" not in head:
        return head
    depth = 0
    for at in range(head.index("template"), len(head)):
        depth += (head[at] == "<") - (head[at] == ">")
        if head[at] == ">" and not depth:
            return head[at + 1 :]
    return head


def class_head(head: Sequence[str]) -> set[str] | None:
    """The words of a class's name and bases, if these tokens declare a class."""
    if "class" not in head and "struct" not in head:
        return None
    head = _past_template(head)
    at = next((at for at, token in enumerate(head) if token in _CLASS_KEYS), None)
    if at is None or "=" in head[at:] or head[:at].count("(") > head[:at].count(")") or head[-1] == ")":
        return None
    return set(filter(str.isidentifier, head[at + 1 :]))


def function_name(head: Sequence[str]) -> Name:
    for at in range(1, len(head)):
        word = head[at - 1]
        if head[at] == "(" and word.isidentifier() and not word.isupper() and word not in _NOT_FUNCTIONS:
            return name_ending_at(head, at - 1)[0]
    return ()


def name_ending_at(tokens: Sequence[str], at: int) -> tuple[Name, int]:
    """The qualified name whose last word is `tokens[at]`, and the index of its first token."""
    first = at
    while first > 1 and tokens[first - 1] == "::" and _may_qualify(tokens[first - 2]):
        first -= 2
    return tuple(tokens[first : at + 1 : 2]), first - (first > 0 and tokens[first - 1] == "::")


def _may_qualify(token: str) -> bool:
    return token.isidentifier() and token not in ("return", "else", "do", "using", "typedef", "namespace", "void")
