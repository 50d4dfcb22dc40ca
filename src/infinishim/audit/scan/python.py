"""Find the legacy operators that a Python module uses, without running it."""

import ast
import contextlib
import io
import tokenize
import warnings
from collections.abc import Callable, Iterator, Set

from infinishim.audit.scan.findings import EXCUSE, Comment, Finding, Findings, Mention, Use, excuse
from infinishim.audit.scan.python_doubts import Doubts
from infinishim.audit.scan.python_names import Meaning, Names, end, imported, last_word, origins, start
from infinishim.audit.scan.python_text import as_python_reads
from infinishim.audit.scan.source import UnreadableError
from infinishim.audit.scan.spellings import IN_PLACE, LAYERS, MODULES, SPELLINGS, WORDS
from infinishim.routing.catalogue import Entry

Trace = Callable[[str], Set[str]]
"""From a dotted name that a module imports, to where it may end in the project's other modules."""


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
    """Of one module, whose lines end in "\\n".

    Args:
        trace: Without it, the module is read alone.
        aliases: The other names that the project's modules give to operators.
        holders: The names that they give to modules of operators; empty unless one may take a member unseen.
    """

    def __init__(
        self, text: str, trace: Trace | None = None, aliases: Set[str] = frozenset(), holders: Set[str] = frozenset()
    ) -> None:
        self.tree = parse(text)
        self.names = Names(self.tree, through_stars=trace is not None)
        self._trace: Trace = trace or (lambda name: {name})
        self.findings = Findings()
        self.nodes: dict[Finding, ast.AST] = {}
        """The expression that names the operator at each site."""
        self._lines = text.split("\n")
        doubts = Doubts(self.names, self._trace, holders)
        self._words = self.names.carriers(WORDS | IN_PLACE | aliases)
        self._find_sites(doubts)
        self.findings.untraced = doubts.all()
        self._find_imports()
        self.findings.layers = sorted(set(self._layers())) if "RoPE" in as_python_reads(text) else []
        self.findings.sites.sort(key=lambda site: (site.line, site.column, site.entry.name))
        if EXCUSE.search(text):
            self._excuse([token for token in comments(text) if EXCUSE.search(token.string)])

    def _excuse(self, tokens: list[tokenize.TokenInfo]) -> None:
        found = [Comment(each.start[0], each.start[0], not each.line[: each.start[1]].strip()) for each in tokens]
        excuse(self.findings.sites, found)
        lines = {each.line + each.stands_alone for each in found}
        self.findings.untraced = [each for each in self.findings.untraced if each.line not in lines]
        self.findings.layers = [line for line in self.findings.layers if line not in lines]

    def call_of(self, callee: ast.AST) -> ast.Call | None:
        parent = self.names.parents[callee]
        return parent if isinstance(parent, ast.Call) and parent.func is callee else None

    def _operators(self, node: ast.AST) -> list[Meaning]:
        return [
            meaning._replace(name=name)
            for meaning in self.names.meanings(node)
            for name in self._trace(meaning.name)
            if name in SPELLINGS
        ]

    def exported(self) -> Iterator[str]:
        """The top-level names under which another module can get an operator from this one."""
        for name in self._words & self.names.module.bindings.keys():
            for binding in self.names.module.bindings[name]:
                if isinstance(binding.value, ast.expr):
                    is_operator = any(not each.called_at for each in self._operators(binding.value))
                else:
                    is_operator = any(each in SPELLINGS for each in self._trace(binding.value or ""))
                if is_operator:
                    yield name

    def _find_sites(self, doubts: Doubts) -> None:
        used: list[Meaning] = []
        aliases, instance_calls = [], []
        for node in [node for node in self.names.reads if last_word(node) in self._words]:
            meanings = self._operators(node)
            call = self.call_of(node)
            if not meanings:
                doubts.weigh(node, call)
                continue
            instance_calls += [(each.called_at, call) for each in meanings if each.called_at and call]
            meanings = [meaning for meaning in meanings if not meaning.called_at]
            parent = self.names.parents[node]
            if isinstance(parent, ast.Attribute) and self._operators(parent):
                continue  # a module that is named after the function in it
            if not call and self.names.is_aliased(node):
                aliases += [(node, meaning) for meaning in meanings if meaning.origin is node]
                continue
            used += meanings
            for entry, name in {SPELLINGS[meaning.name]: meaning.name for meaning in meanings}.items():
                self._add(node, entry, "class" if name.endswith("Infinilm") else "call", call)
        # An alias is as good as an import if this module uses it. Otherwise another module may.
        followed = origins(used)
        for node, meaning in aliases:
            if node in followed:
                self._include(start(node)[0])
            else:
                self._add(node, SPELLINGS[meaning.name], "reference", None)
        made_by = {self.call_of(node): site for site, node in self.nodes.items() if site.use == "class"}
        for constructor, call in instance_calls:
            if constructor in made_by:
                made_by[constructor].also_at.append(range(call.lineno, (call.end_lineno or 0) + 1))

    def _layers(self) -> Iterator[int]:
        """A layer's calls cannot be followed without running the module."""
        words = self.names.carriers({"RoPE"})
        for node in self.names.reads:
            if last_word(node) not in words or not self.names.is_put_to_use(node):
                continue
            if any(not each.called_at and self._trace(each.name) & LAYERS for each in self.names.meanings(node)):
                yield start(node)[0]

    def _column(self, line: int, bytes_in: int) -> int:
        text = self._lines[line - 1]
        return (bytes_in if text.isascii() else len(text.encode()[:bytes_in].decode())) + 1

    def _add(self, node: ast.AST, entry: Entry, use: Use, call: ast.Call | None) -> None:
        line, column = start(call or node)[0], self._column(*start(call or node))
        arguments = ", ".join(map(ast.unparse, [*call.args, *call.keywords])) if call else ""
        site = Finding(entry, use if call else "reference", line, column, end(call or node)[0], arguments)
        site.end_column = self._column(*end(call or node))
        site.indirect = not any(SPELLINGS.get(each.name) is entry for each in self.names.meanings(node))
        self.findings.sites.append(site)
        self.nodes[site] = node

    def _find_imports(self) -> None:
        for node in self.names.imports:
            names = [dotted for _, dotted in imported(node)]
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            if any(name in SPELLINGS or name in MODULES for name in names):
                self._include(node.lineno, node.end_lineno)

    def _include(self, line: int, last: int | None = None) -> None:
        self.findings.includes.append(Mention(line, " ".join(map(str.strip, self._lines[line - 1 : last or line]))))
