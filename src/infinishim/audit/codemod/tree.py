"""What the scanned Python modules do to one another's names.

A module is known by the last word of its name, so a namesake errs on the safe side. A file is parsed only when it holds
the words that a question is about.
"""

import contextlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

from infinishim.audit.codemod.facts import ANY, OWN_TENSORS, SUFFIX, UNKNOWN, Facts, Touch, import_of
from infinishim.audit.scan import Scan
from infinishim.audit.scan.notebook import python_in
from infinishim.audit.scan.python_text import as_python_reads
from infinishim.audit.scan.source import UnreadableError
from infinishim.routing.catalogue import ENTRIES, OPS, Entry

_LIBRARIES = ("infini", "infinicore")
_TAMPERING = ("setattr", "delattr", "patch", "vars", "__dict__", "__globals__")
_RECORDS_GRAPHS = "start_graph_recording"
_STAR = re.compile(r"import[\s\\]*\*")
_TO_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() or chr(byte) == "_" else 32 for byte in range(256))
_CHUNK = 1 << 16


class Place(NamedTuple):
    path: str
    line: int


def stem_of(path: str) -> str:
    stem = os.path.splitext(os.path.basename(path))[0]
    return os.path.basename(os.path.dirname(path)) if stem == "__init__" else stem


def _words(text: str) -> Iterator[list[bytes]]:
    """A stretch at a time, so that a table of numbers is never held as millions of objects."""
    data, done = text.encode(errors="replace").translate(_TO_WORDS) + b" ", 0
    while done < len(data):
        stop = data.index(b" ", min(done + _CHUNK, len(data) - 1)) + 1
        yield data[done:stop].split()
        done = stop


class Tree:
    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._paths = [path for path in scan.paths if scan.walk.languages[path] in ("python", "notebook")]
        self._facts = cache(self._facts_of)
        self._takers = cache(self._find_takers)
        self._neighbours = cache(self._find_neighbours)
        self._is_starred = cache(self._find_star)
        self._beside_tensors = cache(self._find_makers_and_their_importers)
        self._is_given_tensors = cache(self._find_giver)
        self._trials = cache(self._find_trials)
        self.spelling = cache(self._find_spelling)
        self.setter = cache(self._find_setter)
        self.catchers = cache(self._find_catchers)
        self.is_method = cache(self._find_method)
        self.replacer = cache(self._find_replacer)
        self.may_rebind = cache(self._may_rebind)

    def is_used(self, path: str, name: str) -> bool:
        """Whether another module may get `name` from the one at `path`, by name or through stars."""
        users = self._holding(name) if self._is_starred(stem_of(path)) else self._takers(stem_of(path), name)
        return len(users) > (path in users)

    def tampering(self, path: str, entry: Entry, holders: Set[str]) -> Place | None:
        """Where an operator or its successor is looked for or replaced, or one of the names that lead to it.

        Args:
            holders: The names through which a site in the module at `path` reaches the operator.
        """
        stem, own = stem_of(path), self._facts(path)
        owners = {entry.module.rpartition(".")[2], "ops", *holders}
        members = [Touch(owner, name) for owner in owners for name in (entry.name, str(entry.successor))]
        wholes = [Touch(owner, ANY) for owner in owners]
        steps = [Touch(*pair) for module in (OPS, entry.module) for pair in pairwise(module.split("."))]
        names = [Touch(owner, name) for owner in (stem, UNKNOWN, "__main__") for name in holders]
        keys = [*members, *wholes, *steps, *names, Touch(stem, ANY)]
        found = [Place(path, own.replaced[key]) for key in keys if key in own.replaced] if own else []
        found += [Place(path, own.probed[key]) for key in (*members, *wholes) if key in own.probed] if own else []
        for table, wanted in (
            (self._users_of_the_libraries, [*members, *wholes, *steps]),
            *((self._neighbours(stem, word), keys) for word in (*holders, *_TAMPERING)),
        ):
            found += [table[key] for key in wanted if key in table]
        return min(found, default=None)

    def trials(self, path: str, function: str) -> dict[str, Place]:
        """The errors that are caught around calls of a function, in its module and in those that name that module.

        Without a `function`, they are those around imports of the module.
        """
        own = facts.tried.get(function, {}) if (facts := self._facts(path)) else {}
        return self._trials(stem_of(path), function) | {error: Place(path, line) for error, line in own.items()}

    def may_hold(self, kind: str, path: str) -> bool:
        """Whether the module makes tensors of this kind, or is named beside one that does."""
        return path in self._beside_tensors(kind) or self._is_given_tensors(kind, stem_of(path))

    @cached_property
    def records_graphs(self) -> bool:
        return bool(self._holding(_RECORDS_GRAPHS))

    @cached_property
    def _index(self) -> dict[bytes, set[str]]:
        """The files that hold each word that can be asked about."""
        wanted = [*_LIBRARIES, *_TAMPERING, _RECORDS_GRAPHS, OWN_TENSORS, *(entry.name for entry in ENTRIES)]
        wanted += ["torch", *self._by_stem]
        wanted += [as_python_reads("\n".join(file.lines)) for file in self._scan.files.values() if file.is_python]
        vocabulary = {word for text in wanted for words in _words(text) for word in words}
        index = defaultdict(set)
        for path in self._paths:
            with contextlib.suppress(UnreadableError):
                text = as_python_reads(python_in(path))
                for word in {word for words in _words(text) for word in vocabulary.intersection(words)}:
                    index[word].add(path)
                if SUFFIX in text:
                    index[SUFFIX.encode()].add(path)
                if _STAR.search(text):
                    index[ANY.encode()].add(path)
        return index

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._paths:
            paths[stem_of(path)].append(path)
        return dict(paths)

    def _holding(self, word: str) -> Set[str]:
        return self._index.get(word.encode(errors="replace"), frozenset())

    def _facts_of(self, path: str) -> Facts | None:
        try:
            return Facts(python_in(path), stem_of(path))
        except (UnreadableError, RecursionError):
            return None

    def _each(self, paths: Iterable[str]) -> Iterator[tuple[str, Facts]]:
        return ((path, facts) for path in sorted(paths) if (facts := self._facts(path)))

    def _touches(self, paths: Iterable[str]) -> dict[Touch, Place]:
        """A test for a computed name is left out: it can only choose between the calls beside it."""
        table: dict[Touch, Place] = {}
        for path, facts in self._each(paths):
            probed = {key: line for key, line in facts.probed.items() if key.name not in (ANY, "ops")}
            for key, line in {**probed, **facts.replaced}.items():
                table.setdefault(key, Place(path, line))
        return table

    @cached_property
    def _users_of_the_libraries(self) -> dict[Touch, Place]:
        return self._touches({path for word in _LIBRARIES for path in self._holding(word)})

    def _find_neighbours(self, stem: str, word: str) -> dict[Touch, Place]:
        return self._touches(self._holding(stem) & self._holding(word))

    def _find_trials(self, stem: str, function: str) -> dict[str, Place]:
        found: dict[str, Place] = {}
        for path, facts in self._each(self._holding(stem) & self._holding(function or stem)):
            for error, line in (
                facts.tried.get(function or import_of(stem), {}).items() if stem in facts.imported else ()
            ):
                found.setdefault(error, Place(path, line))
        return found

    def _find_catchers(self, name: str) -> dict[str, Place]:
        """The errors that a decorator or a context manager of this name catches."""
        each = self._each(self._holding(name))
        return {error: Place(path, line) for path, f in each for error, line in f.catchers.get(name, {}).items()}

    def _find_method(self, name: str) -> bool:
        return any(name in facts.methods for _, facts in self._each(self._holding(name)))

    def _find_replacer(self, path: str, name: str) -> Place | None:
        """Where a global of the module at `path` is assigned, deleted or patched from outside."""
        return self._neighbours(stem_of(path), name).get(Touch(stem_of(path), name))

    def _find_takers(self, stem: str, name: str) -> set[str]:
        keys = {Touch(stem, name), Touch(UNKNOWN, name)}
        paths = self._holding(stem) & self._holding(name)
        return {path for path in paths if (facts := self._facts(path)) is None or not keys.isdisjoint(facts.taken)}

    def _find_star(self, stem: str) -> bool:
        return any(stem in facts.stars for _, facts in self._each(self._holding(stem) & self._holding(ANY)))

    def _find_spelling(self, name: str) -> Place | None:
        """Where a deprecated name is written down for some other end than to use the operator."""
        for path in sorted(self._holding(SUFFIX)):
            facts = self._facts(path)
            if name in facts.spelled if facts else path in self._holding(name):
                return Place(path, facts.spelled[name] if facts else 0)
        return None

    def _find_setter(self, attribute: str) -> Place | None:
        """Where an attribute of this name is given something else than a module of operators."""
        each = self._each(self._holding(attribute))
        return next((Place(path, f.attributes[attribute]) for path, f in each if attribute in f.attributes), None)

    def _may_rebind(self, module: str, name: str, meanings: frozenset[str]) -> bool:
        """Whether importing `module` whole may give `name` a meaning that is none of these."""
        if module.partition(".")[0] in sys.stdlib_module_names and module not in self._by_stem:
            return False
        pending, seen = [module.rpartition(".")[2]], set()
        while pending:
            seen.add(stem := pending.pop())
            if stem in sys.stdlib_module_names and stem not in self._by_stem:
                continue
            for facts in map(self._facts, self._by_stem.get(stem, [""])):
                if facts is None or not facts.globals.get(name, meanings) <= meanings:
                    return True
                pending += facts.stars - seen
        return False

    def _find_makers_and_their_importers(self, kind: str) -> set[str]:
        makers = {path for path, facts in self._each(self._holding(kind)) if kind in facts.tensors}
        return makers | {path for stem in set(map(stem_of, makers)) for path in self._importers(stem)}

    def _importers(self, stem: str) -> Iterator[str]:
        for path, facts in self._each(self._holding(stem)):
            if stem in facts.imported:
                yield path

    def _find_giver(self, kind: str, stem: str) -> bool:
        each = self._each(self._holding(stem) & self._beside_tensors(kind))
        return any(stem in facts.imported for _, facts in each)
