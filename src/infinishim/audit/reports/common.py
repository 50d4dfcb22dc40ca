"""What the formats say alike."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from infinishim.audit.baseline import Comparison
from infinishim.audit.evidence import calls_in, reached_by, route_name, verification
from infinishim.audit.model import Audit, Site, relative
from infinishim.audit.remedies import Remedy, rank
from infinishim.audit.scan.cpp_tree import Place
from infinishim.audit.text import count, percent
from infinishim.audit.todo import Task, is_glue, tasks_of
from infinishim.audit.traces import Traces
from infinishim.routing.catalogue import Entry, kernel_on, missing_on, whereabouts

_USES = {
    "class": "through its class",
    "reference": "named here, and called elsewhere",
    "run-time": "seen only at run time",
}
BACKINGS = {
    "deprecated": "moves with the deprecated call behind it",
    "moved": "has no deprecated call behind it any more",
    "current": "already runs on FlashAttention",
    "unknown": "may reach a deprecated call in InfiniCore; scan its sources too, to follow the chain",
}


@dataclass
class Report:
    whole: Audit
    comparison: Comparison | None = None
    kind: str | None = None
    """The only kind of site to show."""
    traces: Traces = field(default_factory=Traces)

    def __post_init__(self) -> None:
        self._tasks = tasks_of(self.whole)
        self.audit = self.whole.only(self.kind)
        self.tasks = [task for task in self._tasks if self.kind in (None, task.entry.kind)]
        if self.kind == "deprecated":
            self.tasks = [replace(task, callers=[], layers=[]) for task in self.tasks]
        self.todo = [site for task in self.tasks for site in task.sites]
        rest = [site for site in self.audit.sites if not site.todo]
        self.flagged = [site for site in rest if self.kind or _needs_a_look(site)]
        """Not to do, and yet not folded away."""
        self.folded = [site for site in rest if not (self.kind or _needs_a_look(site))]

    @cached_property
    def remedies(self) -> list[Remedy]:
        return rank(self.audit)

    @cached_property
    def _cpp_advice(self) -> dict[Site, str]:
        from infinishim.audit.codemod.cpp import advice_for

        return advice_for(self.audit)

    def advice(self, site: Site) -> str:
        """What to write in place of a site; empty if it can stay."""
        if site.is_settled:
            return ""
        if site.missing:
            return site.missing.remedy
        if site.guarded:
            return f"remove this fallback once every call fits {site.entry.successor}"
        return self.code(site) or ". ".join(filter(None, [way(site.entry), site.entry.traps]))

    def code(self, site: Site) -> str:
        """The advice for a C++ site, which is in its own names."""
        return "" if site.is_settled or site.missing else self._cpp_advice.get(site, "")

    def path(self, path: str) -> str:
        return relative(path, self.audit.root)

    def where(self, entry: Entry) -> str:
        """Where upstream has an operator's successor."""
        operator, platform = entry.successor, self.audit.platform
        if operator is None:
            return ""
        if platform is None:
            return f"{operator} exists for {whereabouts(operator)}"
        if kernel := kernel_on(operator, platform):
            option = f", with {kernel.option}" if kernel.option else ""
            return f"{operator} exists for {platform}, as implementation {kernel.implementation}{option}"
        return f"{operator} does not exist for {platform}"

    def way(self, entry: Entry) -> str:
        """The way off an operator on the platform that was asked about."""
        missing = self.audit.platform and entry.successor and missing_on(entry.successor, self.audit.platform)
        return missing.remedy if missing else way(entry)

    def callers(self, task: Task) -> tuple[list[Site], list[Site]]:
        """Those in the product, and those in tests and bindings."""
        groups: tuple[list[Site], list[Site]] = ([], [])
        for site in task.callers:
            groups[is_glue(site.path, self.audit.root)].append(site)
        return groups

    @cached_property
    def _hindrances(self) -> list[str]:
        """What, besides a site to do, keeps the migration from counting as done."""
        audit = self.whole
        layers = sum(len(task.layers) for task in self._tasks)
        amounts = (
            (len(audit.unreadable), "file", "could not be read"),
            (audit.doubts, "place", "in the notices may hide one"),
            (layers, "use", "of InfiniCore's RoPE layer may reach one"),
            (self.traces.deprecated().total(), "traced call", "reached one"),
        )
        found = [f"{count(number, noun)} {what}" for number, noun, what in amounts if number]
        return found if audit.scan.paths else [*found, "no source file was scanned"]

    @property
    def is_done(self) -> bool:
        return not self._hindrances and not any(site.todo for site in self.whole.sites)

    @property
    def lead(self) -> str:
        """The first thing that every report says."""
        if self.todo:
            deprecated = sum(site.entry.kind == "deprecated" for site in self.todo)
            guarded, unknown = sum(site.guarded for site in self.todo), len(self.todo) - deprecated
            parts = [count(deprecated, "deprecated call") + f" ({guarded:,} guarded)" * bool(guarded)] * bool(
                deprecated
            )
            parts += [f"{count(unknown, 'entry-point call')} that may reach a deprecated one"] * bool(unknown)
            return f"To do: {', and '.join(parts)}"
        if left := sum(site.todo for site in self.whole.sites):
            return f"To do: no site of kind {self.kind}, but {left:,} of the other kind"
        if self._hindrances:
            return f"No deprecated call was found, but {', and '.join(self._hindrances)}"
        excused = sum(site.excused and site.backing in (None, "unknown") for site in self.whole.sites)
        listings = sum(len(task.listings) for task in self._tasks)
        imports = len({(each.path, each.line) for task in self._tasks for each in task.imports})
        untidy = [
            count(number, noun)
            for number, noun in ((listings, "build-list line"), (imports, "unused import"))
            if number
        ]
        return (
            "The migration is done: no deprecated call is left"
            + f", besides {excused:,} excused" * bool(excused)
            + f". Tidy up {' and '.join(untidy)}" * bool(untidy)
        )

    @property
    def headline(self) -> str:
        audit = self.audit
        files = count(len(audit.scan.paths), "file") + " scanned"
        if audit.unreadable:
            files += f", {len(audit.unreadable):,} unreadable"
        kind = f" of kind {self.kind}" if self.kind else ""
        if not audit.sites:
            return f"No legacy call sites{kind} ({files})"
        parts = [f"{number:,} {status}" for status, number in audit.counts().items() if number]
        return f"{count(len(audit.sites), 'legacy call site')}{kind}: {', '.join(parts)} ({files})"

    @property
    def fold(self) -> str:
        """What is folded away; empty if nothing is."""
        backings = [site.backing for site in self.folded]
        parts = (
            (backings.count("deprecated"), "calling through the above"),
            (backings.count("moved"), "whose adapter has moved"),
            (backings.count("current"), "already on FlashAttention"),
        )
        what = ", ".join(f"{number:,} {text}" for number, text in parts if number)
        return f"{count(len(backings), 'entry-point site')} with nothing to change: {what}" if backings else ""

    @property
    def traffic(self) -> str:
        """How the recorded calls went; empty if there are none."""
        audit = self.audit
        judged, parts = audit.judged_calls, []
        least = "at least " * any(site.figures.at_least for site in audit.sites)
        if judged:
            verb = f"would run canonical on {audit.target}" if audit.target else "ran canonical"
            parts.append(
                f"{percent(1 - audit.refused_calls / judged)} of {least}{count(judged, 'recorded call')} {verb}"
            )
        if audit.calls > judged:
            parts.append(f"{count(audit.calls - judged, 'call')} from C++ can be judged only with --target")
        return "; ".join(parts)

    @property
    def traced(self) -> list[str]:
        """The calls in upstream's trace logs."""
        return [
            f"{each.operator}{' (deprecated)' * each.is_deprecated}: {count(calls, 'call')} "
            f"on {each.platform}, implementation {each.implementation}"
            for each, calls in self.traces.ranked()
        ]

    @property
    def verdict(self) -> str:
        """Of the baseline; empty without one."""
        if self.comparison is None:
            return ""
        new, stale, unreadable = self.comparison
        parts = [count(len(new), "new site"), f"{sum(number for _, number in stale):,} stale"]
        parts += [count(len(unreadable), "new unreadable file")] if unreadable else []
        return f"Baseline {'failed' if self.comparison.failed else 'passed'}: {', '.join(parts)}"

    @property
    def stale(self) -> list[str]:
        return [
            f"{key.path}: {key.operator}({key.arguments})" + (f", {number} times" if number > 1 else "")
            for key, number in (self.comparison.stale if self.comparison else ())
        ]


def _needs_a_look(site: Site) -> bool:
    return site.is_new or site.excused or bool(site.figures.mismatches or (site.refused and site.entry.replacement))


def way(entry: Entry) -> str:
    """The way off an operator, in a clause."""
    if entry.recipe is None:
        return f"use {entry.replacement}"
    operator, steps, changes = entry.recipe
    return f"use {operator}: {steps}" + (f"; {changes}" if changes else "")


def place(site: Site, path: str) -> str:
    """`path` is the site's, as the format shows paths."""
    if site.finding and site.finding.cell:
        return f"{path}:cell {site.finding.cell}:{site.finding.cell_line}"
    return f"{path} in {site.symbol}" if site.symbol else f"{path}:{site.line}"


def by_file(places: Iterable[Place]) -> list[tuple[str, str]]:
    """Each path, with its lines as "85, 86"."""
    lines = defaultdict(list)
    for each in places:
        lines[each.path].append(str(each.line))
    return [(path, ", ".join(numbers)) for path, numbers in lines.items()]


def remarks(site: Site) -> list[str]:
    """All but the reasons that there is to say of a site."""
    lines = [_USES[site.use]] if site.use in _USES else []
    if site.guarded:
        lines.append(f"runs only where {site.entry.successor} does not fit")
    if site.borrowed and not site.records:
        lines.append(f"judged by {count(calls_in(site.borrowed), 'call')} recorded on the way to it")
    return lines + verification(site.figures) + reached_by(site.figures)


def label(site: Site) -> str:
    return site.status + ", guarded" * site.guarded + ", new" * site.is_new + ", excused" * site.excused


def routes(site: Site) -> list[str]:
    return sorted({route_name(record.decision) for record in site.records if not record.native})
