"""Write a canonical call in the place of a legacy one, keeping its comments."""

import ast
import re
from collections import defaultdict
from dataclasses import replace

from infinishim.audit.codemod.document import Document, unused_name
from infinishim.audit.codemod.doubts import Doubts
from infinishim.audit.codemod.fixer import HELPER, SLOT, Arg, Canonical, decline
from infinishim.audit.codemod.ordering import arrange
from infinishim.audit.codemod.outcome import Edit
from infinishim.audit.scan.python_names import end

_SEES_LOCALS = frozenset({"locals", "vars", "eval", "exec", "dir"})
_PRIMARIES = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.Tuple)


class Renderer:
    """Of one call. `args` are those that the source gives, in its order; `helper` names the rewrite's own function."""

    def __init__(
        self,
        document: Document,
        call: ast.Call,
        args: dict[str, Arg],
        canonical: Canonical,
        helper: str,
        doubts: Doubts,
    ) -> None:
        self._document, self._call, self._helper = document, call, helper
        self._nodes = {name: arg.node for name, arg in args.items() if arg.node}
        parent = document.scan.names.parents[call]
        is_whole = isinstance(parent, ast.Expr | ast.Return | ast.Assign | ast.AnnAssign) and parent.value is call
        self._scope = document.scan.names.reads[call].node
        self._statement = parent if is_whole and self._has_room(parent) else None
        if isinstance(parent, ast.Expr):
            canonical = replace(canonical, result="None", returns=False)
        if self._statement is None and not canonical.after and canonical.result == "None":
            canonical = _without_locals(canonical)
        self._canonical = canonical
        writers = {name for name, node in self._nodes.items() if doubts.may_write(node)}
        any_runs = not all(arg.is_inert or not arg.node for arg in args.values())
        active = [
            name
            for name, node in self._nodes.items()
            if name not in canonical.resolved
            and (not args[name].is_inert or (any_runs and doubts.may_be_rebound(node)))
        ]
        self._hoisted, self._order = arrange(canonical, active, writers)
        self._returns = canonical.result != "None" or canonical.returns
        if self._statement is None and (self._hoisted or canonical.after or self._returns):
            raise decline(
                "needs-statement",
                "the rewrite takes several statements, and locals; needs the call to be a statement of its own, "
                "outside a class body and out of sight of locals()",
                "move the call to a line of its own",
            )
        self._newline = document.newline(call)
        self._indent = document.indent(self._statement or call)
        self._locals = self._name_locals()

    def _has_room(self, statement: ast.AST) -> bool:
        """For more statements, and for locals that nothing else will notice."""
        document, scope = self._document, self._scope
        if isinstance(scope, ast.ClassDef) or not (
            document.begins_a_line(statement) or document.lead(statement).strip()
        ):
            return False
        return isinstance(scope, ast.Module) or _SEES_LOCALS.isdisjoint(document.identifiers(scope))

    def edit(self, callee: str) -> Edit:
        edit = self._edit(callee)
        if any(each.text not in edit.text for each in self._document.comments_in(edit.start, edit.end)):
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
        first = document.start(self._statement)
        head = document.text[first : document.start(call)]
        tail = document.text[document.end(call) : document.end(self._statement)]
        if not self._returns and not canonical.after:
            lines.append(head + self._render_call(callee, self._indent + head) + tail)
        else:
            lines += [self._render_call(callee, self._indent), *map(self._fill, canonical.after)]
            if not isinstance(self._statement, ast.Expr) or "#" in head + tail:
                lines.append(head + self._fill(canonical.result) + tail)
        has_a_line, last = document.begins_a_line(self._statement), document.end(self._statement)
        if held := self._held():
            for comment in document.comments_in(last, document.after_line(end(self._statement)[0])):
                if has_a_line and not document.text[last : comment.start].strip():
                    lines[-1], last = lines[-1] + document.text[last : comment.end], comment.end
            lines.append(f"del {', '.join(held)}")
        return Edit(first, last, (self._newline + self._indent if has_a_line else "; ").join(lines))

    def _held(self) -> list[str]:
        """The new locals that would keep a tensor's memory after the program has let go of it."""
        last = self._scope.body[-1] if isinstance(self._scope, ast.FunctionDef | ast.AsyncFunctionDef) else None
        if isinstance(self._statement, ast.Return) or self._statement is last:
            return []
        return [local for name, local in self._locals.items() if name not in self._canonical.trivial]

    def _name_locals(self) -> dict[str, str]:
        """At the top level they are private, so that no star carries them into another module."""
        taken, prefix = self._document.identifiers(self._scope), "_" * isinstance(self._scope, ast.Module)
        names: dict[str, str] = {}
        for name in (*self._hoisted, *self._canonical.made):
            names[name] = unused_name(prefix + ("x" if name == "input" else name), taken, set(names.values()))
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
            if match[1] == HELPER:
                return self._helper
            if match[1] in self._locals:
                return self._locals[match[1]]
            node = self._nodes[match[1]]
            before, after = template[: match.start()], template[match.end() :]
            stands_alone = (not before or before.endswith(("(", "[", ", "))) and after[:1] in ("", ",", ")", "]")
            text = self._document.source(node)
            return text if stands_alone or isinstance(node, _PRIMARIES) else f"({text})"

        return SLOT.sub(value, template)

    def _slots(self, argument: str) -> list[str]:
        return [slot for slot in SLOT.findall(str(self._canonical.arguments.get(argument))) if slot != HELPER]

    def _positional(self) -> int:
        """How many arguments go unnamed: none from the first that moved, or that the source named."""
        named = {name for name, node in self._nodes.items() if node not in self._call.args}
        for at, (name, home) in enumerate(zip(self._order, self._canonical.arguments, strict=True)):
            slots = self._slots(name)
            if at == self._canonical.positional or name != home or not named.isdisjoint(slots[:1]):
                return at
        return len(self._order)

    def _render_call(self, callee: str, lead: str) -> str:
        document, positional = self._document, self._positional()
        texts = {
            name: ("" if at < positional else f"{name}=") + self._fill(str(self._canonical.arguments[name]))
            for at, name in enumerate(self._order)
        }
        if self._canonical.through_helper:
            texts, callee = {HELPER: callee, **texts}, self._helper
        above, beside = self._comments()
        inner, joined = self._indent + document.step, ", ".join(texts.values())
        is_flat = not above and not beside and "\n" not in joined and "\r" not in joined
        if is_flat and self._call.lineno == self._call.end_lineno and len(lead + callee + joined) + 2 <= document.width:
            return f"{callee}({joined})"
        if is_flat and len(inner + joined) <= document.width and not self._is_one_to_a_line():
            return self._newline.join([f"{callee}(", inner + joined, f"{self._indent})"])
        lines = ["  ".join([f"{callee}(", *beside.pop("", ())])]
        for name, text in texts.items():
            slot = next(iter(self._slots(name)), None)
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
        for comment in document.comments_in(document.start(self._call), document.end(self._call)):
            offset, _, text = comment
            if offset in func:
                continue
            if any(first < offset < last for first, last in spans.values()):
                continue
            if document.stands_alone(comment):
                above[next((name for name, (first, _) in spans.items() if first > offset), "")].append(text)
            else:
                beside[next((name for name, (_, last) in reversed(spans.items()) if last <= offset), "")].append(text)
        return above, beside


def _without_locals(canonical: Canonical) -> Canonical:
    """With what it would assign first written out where it is used."""

    made = {name: f"({text})" if " if " in text else text for name, text in canonical.made.items()}

    def spelled(value: object) -> str:
        return SLOT.sub(lambda match: made.get(match[1], match[0]), str(value))

    return replace(canonical, arguments={name: spelled(value) for name, value in canonical.arguments.items()}, made={})
