"""Spell a form in a site's own names, so that each of the site's arguments is still evaluated once."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from infinishim.audit.codemod.cpp.call import Argument, CppCall, read_call
from infinishim.audit.codemod.cpp.forms import FORMS, MAYBE, SLOT, TENSOR, TYPES, Form, exact
from infinishim.audit.codemod.cpp.layout import Item
from infinishim.audit.codemod.cpp.source import CppSource
from infinishim.audit.codemod.fixer import decline
from infinishim.routing.catalogue import CATALOGUE, OPS, Entry

NAMESPACE = "::infini::ops::"
_WRAPPERS = re.compile(r"(?:[@#\w:<>]+[({])?\$(\w+)[)}]?")
_PIECES = re.compile(r"\$(\w+)|[#@]")
_STRING = re.compile(r'(?:std::string[({])?("[^"]*")?s?[)}]?')


def form_of(entry: Entry) -> Form:
    return FORMS[entry.name.removesuffix("_infinilm")]


def successor_of(entry: Entry) -> Entry:
    return CATALOGUE[f"{OPS}.{entry.successor}"]


def call_of(source: CppSource, first: int, entry: Entry, longest: float = math.inf) -> CppCall:
    count = len(form_of(entry).parameters.split())
    return read_call(source, first, (count + 2, count), longest)


class Draft:
    """Of the call that replaces one of a deprecated operator. Without `call`, it is in the parameters' names."""

    def __init__(self, entry: Entry, call: CppCall | None, helpers: str, opened: Container[str] = ()) -> None:
        """`opened` are the namespaces that the project adds to."""
        self.entry, self.call, self.form = entry, call, form_of(entry)
        self._helpers = helpers
        parameters = ["handle", "config", *self.form.parameters.split()]
        self.arguments: dict[str, Argument] = {}
        if call:
            self.arguments = dict(zip(parameters[-len(call.arguments) :], call.arguments, strict=True))
        self.names = {name: self.arguments[name].text if call else name for name in self.arguments or parameters}
        """What each slot is spelled as."""
        self._named = call.source.tokens[call.first : call.opening] if call else []
        self.namespace = self._namespace(opened)
        self.names |= {name: self.unused(name) for name in self.form.given}
        self.templates = self._templates()

    def _namespace(self, opened: Container[str]) -> str:
        """As the site spells it, unless the canonical name may be missing or taken there: InfiniCore's are."""
        if self.entry.class_name not in self._named:
            return NAMESPACE
        before = self._named[: self._named.index(self.entry.class_name)]
        words = before[before.index("<") + 1 :] if "<" in before else before
        is_sure = len(words) > 1 and (words[-4:-2] == ["infini", "::"] or words[-2] not in opened)
        return "".join(words) if is_sure else NAMESPACE

    def _templates(self) -> list[str]:
        templates = list(self.form.templates)
        if "handle" not in self.names:  # the short call, with the default of each
            is_needed = templates[1] != "$config"
            templates[:2] = ["#Handle{}", templates[1].replace("$config", "#Config{}")] * is_needed
        if "approximate" in self.names and (literal := _STRING.fullmatch(self._compact("approximate"))):
            if literal[1] not in (None, '""', '"none"'):
                raise decline("signature", f'approximate is {literal[1]}; needs "none" or ""', "correct the call")
            templates[-2] = "$approximate" if literal[1] == '"none"' else 'std::string{"none"}'
        if "padding" in self.names:
            templates[-3] = templates[-3].replace("$padding.size()", self._spatial_rank())
        return [SLOT.sub(self._exact, template) for template in templates]

    def _exact(self, slot: re.Match[str]) -> str:
        return exact(slot[1], self.arguments[slot[1]].text) if slot[1] in self.arguments else slot[0]

    def _compact(self, name: str) -> str:
        return "".join(self.call.words(self.arguments[name])) if self.call else name

    def _spatial_rank(self) -> str:
        """From an argument that costs nothing to read again, if there is one."""
        for name in ("padding", "stride", "dilation"):
            listed = re.fullmatch(r"[\w:<>]+\{(\w+(?:,\w+)*)\}", self._compact(name))
            items = listed[1].split(",") if listed else []
            if len(items) > 2 or (items and all(map(str.isdigit, items))):  # two names may be iterators
                return str(len(items))
        ranks = {name: f"${name}.size()" for name in ("padding", "stride", "dilation")}
        ranks |= {name: f"${name}.ndim() - 2" for name in ("input", "weight", "out")}
        return next((rank for name, rank in ranks.items() if self.is_inert(name)), ranks["padding"])

    def is_inert(self, name: str) -> bool:
        return self.call is None or self.call.is_inert(self.arguments[name])

    def repeated(self, templates: Iterable[str]) -> list[str]:
        """The parameters that need a local: their arguments would be evaluated twice, or bind to an operator."""
        templates = list(templates)
        uses = Counter(name for template in templates for name in SLOT.findall(template))
        operands = {name for each in templates for pair in re.findall(r"!\$(\w+)|\$(\w+)\.", each) for name in pair}
        return [name for name in self.arguments if (uses[name] > 1 or name in operands) and not self.is_inert(name)]

    def dropped(self) -> list[str]:
        used = {name for template in self.templates for name in SLOT.findall(template)}
        return [name for name in self.arguments if name not in used]

    def unused(self, wanted: str) -> str:
        second = f"{wanted}_view" if wanted in self.arguments and wanted not in TYPES else f"{wanted}_arg"
        candidates = itertools.chain([wanted, second], (f"{wanted}_{number}" for number in itertools.count(2)))
        return next(name for name in candidates if not (self.call and self.call.source.is_taken(name, self.call.first)))

    def name(self, parameters: Sequence[str]) -> list[tuple[str, str]]:
        """Give arguments names. Returns the type and name of each, and the text that it had."""
        named = []
        for parameter in parameters:
            text, self.names[parameter] = self.names[parameter], self.unused(parameter)
            named.append((self.spell(TYPES.get(parameter, TENSOR)), text))
        return named

    def declarations(self, parameters: Sequence[str]) -> list[str]:
        named = zip(parameters, self.name(parameters), strict=True)
        return [f"const {kind} {self.names[parameter]} = {text};" for parameter, (kind, text) in named]

    def can_be_hoisted(self, parameter: str) -> bool:
        """Whether the argument's value is still good after a statement of its own."""
        kind = TYPES.get(parameter, TENSOR)
        if self.call is None or parameter in ("handle", "config"):  # either may be of a derived class
            return self.call is None
        if not {"move", "forward"}.isdisjoint(self.call.words(self.arguments[parameter])):
            return False  # a local would really move from it, and `Call` never did
        return kind not in (TENSOR, MAYBE) or not self.call.may_view_a_temporary(self.arguments[parameter])

    def spell(self, template: str) -> str:
        marks = {"#": self.namespace, "@": self._helpers}
        return _PIECES.sub(lambda found: self.names[found[1]] if found[1] else marks[found[0]], template)

    def callee(self, operator: Entry) -> str:
        return f"{self.namespace}{operator.class_name}::Call"

    def items(self, templates: Sequence[str]) -> list[Item]:
        """An old argument's comments go to the new one that is it, or a view of it, or else is made from it."""
        homes: dict[str, int] = {}
        for at, template in reversed(list(enumerate(templates))):
            homes |= dict.fromkeys(SLOT.findall(template), at)
        for at, template in enumerate(templates):
            if (found := _WRAPPERS.fullmatch(template)) and "unread" not in template:
                homes[found[1]] = at
        first = next(at for at, template in enumerate(templates) if "$" in template and "config" not in template)
        for name in self.dropped():  # whatever now stands in its place
            homes[name] = first + list(self.arguments).index(name)
        origins = {at: self.arguments[name] for name, at in homes.items() if name in self.arguments}
        return [Item(self.spell(template), origins.get(at)) for at, template in enumerate(templates)]
