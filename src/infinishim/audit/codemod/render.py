"""Write a canonical call in the place of a legacy one, keeping its comments."""

import ast
import re
from collections import defaultdict
from dataclasses import replace

from infinishim.audit.codemod.document import Document, unused_name
from infinishim.audit.codemod.fixer import SLOT, Arg, Canonical, decline
from infinishim.audit.codemod.ordering import arrange
from infinishim.audit.codemod.outcome import Edit

_PRIMARIES = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.Tuple)


class Renderer:
    """Of one call. `args` are those that the source gives, in its order."""

    def __init__(self, document: Document, call: ast.Call, args: dict[str, Arg], canonical: Canonical) -> None:
        self._document, self._call = document, call
        self._nodes = {name: arg.node for name, arg in args.items() if arg.node}
        parent = document.scan.names.parents[call]
        is_whole = isinstance(parent, ast.Expr | ast.Return | ast.Assign | ast.AnnAssign) and parent.value is call
        self._statement = parent if is_whole and document.begins_a_line(parent) else None
        if isinstance(parent, ast.Expr):
            canonical = replace(canonical, result="None")
        if self._statement is None:
            canonical = _without_locals(canonical)
        self._canonical = canonical
        writers = {name for name, arg in args.items() if arg.runs_code}
        active = [
            name
            for name, arg in args.items()
            if name not in canonical.resolved and (not arg.is_inert or (writers and self._may_be_rebound(arg)))
        ]
        self._hoisted, self._order = arrange(canonical, active, writers)
        self._returns = canonical.result != "None"
        if self._statement is None and (self._hoisted or canonical.before or self._returns):
            raise decline(
                "needs-statement",
                "the rewrite takes several statements; needs the call to be a statement on a line of its own",
                "move the call to a line of its own",
            )
        self._newline = document.newline(call)
        self._indent = document.indent(self._statement or call)
        self._locals = self._name_locals()

    def _may_be_rebound(self, arg: Arg) -> bool:
        return arg.node is not None and any(each.is_remote for each in self._document.scan.names.bindings_of(arg.node))

    def edit(self, callee: str) -> Edit:
        edit = self._edit(callee)
        if any(edit.start <= each.start < edit.end and each.text not in edit.text for each in self._document.comments):
            raise decline("comment", "a comment stands inside text that the rewrite drops; needs to be moved")
        return edit

    def _edit(self, callee: str) -> Edit:
        if "\n" in callee or "\r" in callee:  # it leaned on brackets to span lines
            callee = f"({callee})"
        document, call, canonical = self._document, self._call, self._canonical
        if self._statement is None:
            return Edit(document.start(call), document.end(call), self._render_call(callee, document.lead(call)))
        lines = [f"{self._locals[name]} = {self._assignable(self._nodes[name])}" for name in self._hoisted]
        lines += [f"{self._locals[name]} = {self._fill(text)}" for name, text in canonical.made.items()]
        lines += map(self._fill, canonical.before)
        first = document.start(self._statement)
        head = document.text[first : document.start(call)]
        tail = document.text[document.end(call) : document.end(self._statement)]
        if not self._returns:
            lines.append(head + self._render_call(callee, self._indent + head) + tail)
        else:
            lines.append(self._render_call(callee, self._indent))
            if (result := self._fill(canonical.result)) != self._target() or "#" in head + tail:
                lines.append(head + result + tail)
        return Edit(first, document.end(self._statement), (self._newline + self._indent).join(lines))

    def _target(self) -> str | None:
        """The one name that the statement assigns, if that is all it does."""
        targets = getattr(self._statement, "targets", [])
        return getattr(targets[0], "id", None) if len(targets) == 1 else None

    def _name_locals(self) -> dict[str, str]:
        scope = self._document.scan.names.reads[self._call]
        is_local = isinstance(scope.node, ast.FunctionDef | ast.AsyncFunctionDef)
        taken = set(self._document.identifiers(scope.node if is_local else self._document.scan.tree))
        names = {}
        for name in (*self._hoisted, *self._canonical.made):
            names[name] = unused_name("x" if name == "input" else name, taken)
            taken.add(names[name])
        target = self._target()
        if "result" in names and target and target not in self._document.identifiers(self._call):
            names["result"] = target
        return names

    def _assignable(self, node: ast.expr) -> str:
        text = self._document.source(node)
        if "\n" not in text and "\r" not in text:
            return text
        try:
            ast.parse(text, mode="eval")
        except SyntaxError:  # it leaned on the call's brackets to span lines
            return f"({text})"
        return text

    def _fill(self, template: str) -> str:
        def value(match: re.Match[str]) -> str:
            if match[1] in self._locals:
                return self._locals[match[1]]
            node = self._nodes[match[1]]
            before, after = template[: match.start()], template[match.end() :]
            stands_alone = (not before or before.endswith(("(", "[", ", "))) and after[:1] in ("", ",", ")", "]")
            text = self._document.source(node)
            return text if stands_alone or isinstance(node, _PRIMARIES) else f"({text})"

        return SLOT.sub(value, template)

    def _positional(self) -> int:
        """How many arguments go unnamed: none from the first that moved, or that the source named."""
        named = {name for name, node in self._nodes.items() if node not in self._call.args}
        for at, (name, home) in enumerate(zip(self._order, self._canonical.arguments, strict=True)):
            slots = SLOT.findall(str(self._canonical.arguments[name]))
            if at == self._canonical.positional or name != home or not named.isdisjoint(slots[:1]):
                return at
        return len(self._order)

    def _render_call(self, callee: str, lead: str) -> str:
        document, positional = self._document, self._positional()
        texts = {
            name: ("" if at < positional else f"{name}=") + self._fill(str(self._canonical.arguments[name]))
            for at, name in enumerate(self._order)
        }
        above, beside = self._comments()
        inner, joined = self._indent + document.step, ", ".join(texts.values())
        is_flat = not above and not beside and "\n" not in joined and "\r" not in joined
        if is_flat and self._call.lineno == self._call.end_lineno and len(lead + callee + joined) + 2 <= document.width:
            return f"{callee}({joined})"
        if is_flat and len(inner + joined) <= document.width and not self._is_one_to_a_line():
            return self._newline.join([f"{callee}(", inner + joined, f"{self._indent})"])
        lines = ["  ".join([f"{callee}(", *beside.pop("", ())])]
        for name, text in texts.items():
            slot = next(iter(SLOT.findall(str(self._canonical.arguments[name]))), None)
            lines += [inner + comment for comment in above.pop(slot, ())]
            lines.append("  ".join([f"{inner}{text},", *beside.pop(slot, ())]))
        lines += [inner + comment for rest in (*beside.values(), *above.values()) for comment in rest]
        return self._newline.join([*lines, f"{self._indent})"])

    def _is_one_to_a_line(self) -> bool:
        return len({node.lineno for node in self._nodes.values()}) == len(self._nodes)

    def _comments(self) -> tuple[dict[str | None, list[str]], dict[str | None, list[str]]]:
        """Those between the arguments, by the argument that each stands above or beside; "" for neither."""
        document = self._document
        above: dict[str | None, list[str]] = defaultdict(list)
        beside: dict[str | None, list[str]] = defaultdict(list)
        spans = {name: (document.start(node), document.end(node)) for name, node in self._nodes.items()}
        func = range(document.start(self._call.func), document.end(self._call.func))
        for offset, _, text in document.comments:
            if not document.start(self._call) < offset < document.end(self._call) or offset in func:
                continue
            if any(first < offset < last for first, last in spans.values()):
                continue
            if document.text[:offset].rstrip(" \t")[-1] in "\r\n":
                above[next((name for name, (first, _) in spans.items() if first > offset), "")].append(text)
            else:
                beside[next((name for name, (_, last) in reversed(spans.items()) if last <= offset), "")].append(text)
        return above, beside


def _without_locals(canonical: Canonical) -> Canonical:
    """With what it would assign first written out where it is used."""

    def spelled(value: object) -> str:
        return SLOT.sub(lambda match: canonical.made.get(match[1], match[0]), str(value))

    return replace(canonical, arguments={name: spelled(value) for name, value in canonical.arguments.items()}, made={})
