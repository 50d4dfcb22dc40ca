"""Tell, at the moment of each import, whether upstream is there to wrap or a stand-in must take its place."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from infinishim.compat import aliases, wrapping


class Finder:
    """A `sys.meta_path` entry. Deciding this late lets a program put upstream on `sys.path` after `install`."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in ("infini", "infinicore") or name in self._asking or target:
            return None
        if aliases.is_stand_in(sys.modules.get(name.rpartition(".")[0])):
            return aliases.spec_for(name)
        self._asking.add(name)
        try:
            return self._upstream_or_stand_in(name)
        finally:
            self._asking.discard(name)

    def _upstream_or_stand_in(self, name: str) -> ModuleSpec | None:
        found = importlib.util.find_spec(name)
        if name == "infini":  # other InfiniTensor projects share this package, so any will do
            return found or aliases.spec_for(name)
        # A mere folder of the name, such as upstream's `test/infinicore`, is found too but has no origin.
        if found is None or (found.origin is None and found.submodule_search_locations):
            return aliases.spec_for(name) if name in wrapping.PACKAGES else None
        wrapping.watch(name)
        return importlib.util.find_spec(name)  # again, so that wrapt's own finder has its turn
