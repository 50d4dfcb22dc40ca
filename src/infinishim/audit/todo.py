"""What someone must still change: the sites, grouped by operator, each with the code that depends on it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from infinishim.audit.build_lists import Listing, build_lists
from infinishim.audit.chain import served
from infinishim.audit.model import Audit, Site, relative
from infinishim.audit.scan.cpp_tree import Place
from infinishim.audit.scan.findings import EXCUSE, LEGACY
from infinishim.audit.scan.rope_layers import rope_layers
from infinishim.routing.catalogue import CATALOGUE, FUNCTIONAL, Entry

_ROPE = CATALOGUE[f"{FUNCTIONAL}.rope"]
_DEPRECATED = {name: entry for entry in LEGACY if entry.kind == "deprecated" for name in (entry.name, entry.class_name)}
_GLUE = re.compile(r"(^|/)(tests?|pybind\w*|bindings?)/|(^|/)test_[^/]*$|_test\.\w+$")


@dataclass(eq=False)
class Task:
    entry: Entry
    sites: list[Site] = field(default_factory=list)
    callers: list[Site] = field(default_factory=list)
    """Uses of the entry points that end in these sites."""
    layers: list[Place] = field(default_factory=list)
    """Uses of a RoPE layer, which calls such an entry point."""
    listings: list[Listing] = field(default_factory=list)
    """The lines of build files that name the operator."""
    imports: list[Listing] = field(default_factory=list)
    """Includes and imports of an operator that has no site left. They break when upstream removes it."""


def is_glue(path: str, root: str) -> bool:
    """Whether a file is a test or a Python binding, by its path."""
    return _GLUE.search(relative(path, root)) is not None


def _idle_imports(audit: Audit) -> Iterator[Listing]:
    used = {site.entry for site in audit.sites}
    for path, file in audit.scan.files.items():
        for line, text in sorted(set(file.findings.includes)):
            entries = () if EXCUSE.search(text) else (_DEPRECATED.get(word) for word in re.findall(r"\w+", text))
            yield from (
                Listing(path, line, entry, text) for entry in dict.fromkeys(entries) if entry and entry not in used
            )


def tasks_of(audit: Audit) -> list[Task]:
    """One for each operator, and one more where it also stands behind an entry point. Deprecated calls come first."""
    callers = defaultdict(list)
    found: dict[tuple[Entry, frozenset[Entry]], Task] = {}
    for site in audit.sites:
        if site.backing == "deprecated":
            callers[site.entry].append(site)
        elif site.todo:
            found.setdefault((site.entry, served(site)), Task(site.entry)).sites.append(site)
    layers = [] if audit.backings[_ROPE] == "moved" else rope_layers(audit.scan)
    if layers and audit.backings[_ROPE] == "unknown":
        found.setdefault((_ROPE, frozenset()), Task(_ROPE))
    for (entry, entry_points), task in found.items():
        task.callers = [site for each in sorted(entry_points) for site in callers[each]]
        task.layers = layers if _ROPE in (entry, *entry_points) else []
    first = {task.entry: task for task in reversed(found.values())}

    def task_for(entry: Entry) -> Task:
        if entry not in first:
            first[entry] = found[entry, frozenset()] = Task(entry)
        return first[entry]

    for listing in build_lists(audit.scan, audit.notices):
        task_for(listing.entry).listings.append(listing)
    for listing in _idle_imports(audit):
        task_for(listing.entry).imports.append(listing)
    return sorted(found.values(), key=lambda task: (not task.sites, task.entry.kind != "deprecated"))
