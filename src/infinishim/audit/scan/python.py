"""Find the legacy operators that a Python module uses, without running it."""

import ast
import contextlib
import io
import tokenize
import warnings
from collections.abc import Iterator

from infinishim.audit.scan.findings import EXCUSE, LEGACY, Comment, Finding, Findings, Mention, Use, excuse
from infinishim.audit.scan.python_names import Meaning, Names, end, imported, last_word, start
from infinishim.audit.scan.source import UnreadableError
from infinishim.audit.scan.spellings import MODULES, SPELLINGS
from infinishim.routing.catalogue import Entry

_DEPRECATED = frozenset(
    name for entry in LEGACY if entry.kind == "deprecated" for name in (entry.name, entry.class_name)
)
_WORDS = _DEPRECATED | {entry.name for entry in LEGACY}


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the scanned code's escapes
            return ast.parse(text)
    except SyntaxError as error:
        raise UnreadableError(f"syntax error on line {error.lineno}: {error.msg}") from None
    except (ValueError, MemoryError) as error:
        raise UnreadableError(f"cannot be parsed ({error!r})") from None


def comments(text: str) -> Iterator[tokenize.TokenInfo]:
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        yield from (token for token in tokens if token.type == tokenize.COMMENT)


class PythonScan:
    """Of one module, whose lines end in "\\n"."""

    def __init__(self, text: str) -> None:
        self.tree = parse(text)
        self.names = Names(self.tree)
        self.findings = Findings()
        self.nodes: dict[Finding, ast.AST] = {}
        """The expression that names the operator at each site."""
        self._lines = text.split("\n")
        self._find_sites()
        self._find_imports()
        self.findings.sites.sort(key=lambda site: (site.line, site.column, site.entry.name))
        if EXCUSE.search(text):
            excuse(
                self.findings.sites,
                [
                    Comment(token.start[0], token.start[0], not token.line[: token.start[1]].strip())
                    for token in comments(text)
                    if EXCUSE.search(token.string)
                ],
            )

    def call_of(self, callee: ast.AST) -> ast.Call | None:
        parent = self.names.parents[callee]
        return parent if isinstance(parent, ast.Call) and parent.func is callee else None

    def _operators(self, node: ast.AST) -> list[Meaning]:
        return [meaning for meaning in self.names.meanings(node) if meaning.name in SPELLINGS]

    def _find_sites(self) -> None:
        followed: set[ast.AST | None] = set()
        aliases, instance_calls = [], []
        words = self.names.carriers(_WORDS)
        for node in [node for node in self.names.reads if last_word(node) in words]:
            meanings = self._operators(node)
            call = self.call_of(node)
            if not meanings:
                if call:
                    self._note_if_untraced(node)
                continue
            instance_calls += [(each.called_at, call) for each in meanings if each.called_at and call]
            meanings = [meaning for meaning in meanings if not meaning.called_at]
            parent = self.names.parents[node]
            if isinstance(parent, ast.Attribute) and self._operators(parent):
                continue  # a module that is named after the function in it
            if not call and self.names.is_aliased(node):
                aliases += [(node, meaning) for meaning in meanings if meaning.origin is node]
                continue
            followed.update(meaning.origin for meaning in meanings)
            for entry, name in {SPELLINGS[meaning.name]: meaning.name for meaning in meanings}.items():
                self._add(node, entry, "class" if name.endswith("Infinilm") else "call", call)
        # An alias is as good as an import if this module uses it. Otherwise another module may.
        for node, meaning in aliases:
            if node in followed:
                self._include(start(node)[0])
            else:
                self._add(node, SPELLINGS[meaning.name], "reference", None)
        made_by = {self.call_of(node): site for site, node in self.nodes.items() if site.use == "class"}
        for constructor, call in instance_calls:
            if constructor in made_by:
                made_by[constructor].also_at.append(range(call.lineno, (call.end_lineno or 0) + 1))

    def _add(self, node: ast.AST, entry: Entry, use: Use, call: ast.Call | None) -> None:
        line, bytes_in = start(call or node)
        column = len(self._lines[line - 1].encode()[:bytes_in].decode()) + 1
        arguments = ", ".join(map(ast.unparse, [*call.args, *call.keywords])) if call else ""
        site = Finding(entry, use if call else "reference", line, column, end(call or node)[0], arguments)
        site.end_column = len(self._lines[site.last_line - 1].encode()[: end(call or node)[1]].decode()) + 1
        self.findings.sites.append(site)
        self.nodes[site] = node

    def _note_if_untraced(self, callee: ast.AST) -> None:
        if isinstance(callee, ast.Name) and callee.id in _DEPRECATED:
            bindings = self.names.bindings(callee.id, callee)
            if not bindings or any(isinstance(binding.value, str) for binding in bindings):
                self.findings.untraced.append(Mention(callee.lineno, callee.id))
        elif isinstance(callee, ast.Attribute) and callee.attr in _DEPRECATED:
            self.findings.untraced.append(Mention(callee.lineno, callee.attr))

    def _find_imports(self) -> None:
        for node in self.names.imports:
            names = [dotted for _, dotted in imported(node)]
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            if any(name in SPELLINGS or name in MODULES for name in names):
                self._include(node.lineno)

    def _include(self, line: int) -> None:
        self.findings.includes.append(Mention(line, self._lines[line - 1].strip()))
