"""List the source files under some paths, as git would see them."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from infinishim.audit.scan.environments import SHARED, environment, installed
from infinishim.audit.scan.languages import BUILD_FILE, Language, language_of
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.tracked import tracked_under

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_LINK = "a link to a folder"
_SPARSE = "a sparse checkout, which lacks some tracked sources"
_SUBMODULE = re.compile(r'^\s*path\s*=\s*"?(.*?)"?\s*$', re.MULTILINE)
_PERHAPS_TRACKED = "matched by an ignore rule, and git cannot say whether it is committed"


class Patterns(NamedTuple):
    """Patterns in .gitignore's syntax, and the folder that they are relative to."""

    prefix: str
    spec: "GitIgnoreSpec"

    @classmethod
    def of(cls, folder: str, lines: Sequence[str]) -> "Patterns":
        from pathspec import GitIgnoreSpec

        return cls(os.path.join(folder, ""), GitIgnoreSpec.from_lines(lines))

    def verdict(self, path: str, is_folder: bool = False) -> bool | None:
        """Whether `path` is ignored; None if no pattern speaks of it."""
        if not path.startswith(self.prefix):
            return None
        return self.spec.check_file(path[len(self.prefix) :] + "/" * is_folder).include


def work_tree(folder: str) -> str | None:
    """The top of the git checkout that holds `folder`."""
    places = (Path(folder), *Path(folder).parents)
    return next((str(place) for place in places if os.path.exists(place / ".git")), None)


def _is_pattern(line: str) -> bool:
    try:
        Patterns.of("", [line])
    except ValueError:  # git skips what it cannot parse
        return False
    return True


def _ignored(rules: Sequence[Patterns], path: str, is_folder: bool) -> bool:
    for patterns in reversed(rules):
        if (verdict := patterns.verdict(path, is_folder)) is not None:
            return verdict
    return False


def _holds_code(folder: str) -> bool:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return any(language_of(path) not in (None, "other") for path in paths)


class _Place(NamedTuple):
    folder: str
    rules: list[Patterns]
    checkout: str
    """The nearest folder above it that was asked for, or that is the top of a git checkout."""
    is_ignored: bool = False


class Walk:
    """The files to scan. All paths are absolute."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], exclude: Sequence[str] = ()) -> None:
        for path in paths:
            if not os.path.exists(path):
                raise ValueError(f"path {path} does not exist; needs a source file or a folder")
        for pattern in exclude:
            if not _is_pattern(pattern):
                raise ValueError(f"--exclude is {pattern!r}; needs a pattern in .gitignore's syntax")
        self.paths = list(dict.fromkeys(map(os.path.abspath, paths)))
        self.root = os.path.commonpath([path if os.path.isdir(path) else os.path.dirname(path) for path in self.paths])
        self.unreadable: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        """What was left out though it may hold the project's code, and what each is."""
        self.absent: list[str] = []
        """Submodules that are not checked out."""
        self.build_files: set[str] = set()
        self.languages: dict[str, Language | None] = {}
        """Of each file found."""
        self._folders: list[str] = []
        self._links: list[str] = []
        self._tracked = functools.cache(tracked_under)
        patterns = [pattern.removeprefix("./") for pattern in exclude]
        folders = dict.fromkeys((self.root, os.getcwd())) if exclude else ()
        # From the working directory, only a pattern that spells a path counts: "build" must not hide build/demo
        # from whoever asks to scan it.
        self._exclude = [
            Patterns.of(folder, [each for each in patterns if folder == self.root or "/" in each.rstrip("/")])
            for folder in folders
        ]

    @property
    def doubtful(self) -> list[str]:
        """What was skipped and is not known to be other people's code."""
        return [path for path, what in self.skipped.items() if what in (_LINK, _SPARSE, _PERHAPS_TRACKED, SHARED)]

    def is_excluded(self, path: str, is_folder: bool = False) -> bool:
        return any(patterns.verdict(path, is_folder) for patterns in self._exclude)

    def covers(self, path: str) -> bool:
        """Whether the scan was asked about `path`, which need not exist."""
        inside = any(path == given or path.startswith(os.path.join(given, "")) for given in self.paths)
        return inside and not self.is_excluded(path)

    def files(self) -> list[str]:
        """Those to scan: the Python and C++ sources, and every file that was asked for by name."""
        for path in self.paths:
            if os.path.isdir(path):
                self._descend(path)
            elif not self.is_excluded(path):
                self.languages[path] = language_of(path)
        if self._links:
            self._follow_links()
        named = set(self.paths)
        return sorted(path for path, language in self.languages.items() if language != "other" or path in named)

    def _rules_in(self, folder: str, name: str = ".gitignore") -> list[Patterns]:
        path = os.path.join(folder, name)
        if not os.path.isfile(path):
            return []
        try:
            lines = unix_lines(decode(read_bytes(path)).text).split("\n")
        except UnreadableError as error:
            self.unreadable[path] = str(error)
            return []
        return [Patterns.of(folder, list(filter(_is_pattern, lines)))]

    def _inherited_rules(self, folder: str) -> list[Patterns]:
        """Those of the folders above. They do not hide a folder that was asked for by name."""
        top = work_tree(folder)
        if top is None:
            return []
        rules = self._rules_in(top, os.path.join(".git", "info", "exclude"))
        for parent in reversed(Path(folder).parents):
            if parent.is_relative_to(top):
                rules += self._rules_in(str(parent))
        return [] if _ignored(rules, folder, is_folder=True) else rules

    def _descend(self, top: str) -> None:
        pending = [_Place(top, self._inherited_rules(top), top)]
        while pending:
            place = pending.pop()
            try:
                with os.scandir(place.folder) as listing:
                    entries = {entry.name: entry for entry in listing}
            except OSError as error:
                self.unreadable[place.folder] = error.strerror or str(error)
                continue
            if place.folder != top:
                if what := environment(place.folder, entries):
                    self.skipped[place.folder] = what
                    continue
                for name in installed(place.folder, entries):
                    if not name.endswith((".dist-info", "__pycache__")):
                        self.skipped[entries.pop(name).path] = "an installed package"
                if ".git" in entries:
                    own = self._rules_in(place.folder, os.path.join(".git", "info", "exclude"))
                    place = _Place(place.folder, own, place.folder)
            if ".gitmodules" in entries:
                self._note_submodules(entries[".gitmodules"].path)
            if (place.folder == top or ".git" in entries) and self._is_sparse(place.folder):
                self.skipped[place.folder] = _SPARSE
            if ".gitignore" in entries:
                place = place._replace(rules=place.rules + self._rules_in(place.folder))
            self._folders.append(place.folder)
            pending += self._list(place, entries)

    def _note_submodules(self, listing: str) -> None:
        with contextlib.suppress(UnreadableError, OSError):
            for name in _SUBMODULE.findall(unix_lines(decode(read_bytes(listing)).text)):
                path = os.path.normpath(os.path.join(os.path.dirname(listing), name))
                if not (os.path.isdir(path) and os.listdir(path)) and not self.is_excluded(path, is_folder=True):
                    self.absent.append(path)

    def _is_sparse(self, folder: str) -> bool:
        top = work_tree(folder)
        if top is None or not os.path.exists(os.path.join(top, ".git", "info", "sparse-checkout")):
            return False
        sources = (path for path in self._tracked(folder) or () if language_of(path) not in (None, "other"))
        return any(not os.path.lexists(path) and not self.is_excluded(path) for path in sources)

    def _list(self, place: _Place, entries: dict[str, os.DirEntry[str]]) -> Iterator[_Place]:
        """Note a folder's files and links, and yield the folders to enter."""
        for name, entry in entries.items():
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            language = None if is_folder or name == ".git" else language_of(entry.path)
            builds = not is_folder and BUILD_FILE.fullmatch(name)
            if name == ".git" or not (is_folder or language or builds) or self.is_excluded(entry.path, is_folder):
                continue
            is_ignored = place.is_ignored or _ignored(place.rules, entry.path, is_folder)
            if is_ignored and not self._is_tracked(entry.path, language, place.checkout):
                continue
            if builds:
                self.build_files.add(entry.path)
            if not (is_folder or language):
                continue
            if entry.is_symlink():
                self._links.append(entry.path)
            elif is_folder:
                yield place._replace(folder=entry.path, is_ignored=is_ignored)
            else:
                self.languages[entry.path] = language

    def _is_tracked(self, path: str, language: Language | None, checkout: str) -> bool:
        if (tracked := self._tracked(checkout)) is not None:
            return path in tracked
        if language != "other" and (language or _holds_code(path)):
            self.skipped[path] = _PERHAPS_TRACKED
        return False

    def _follow_links(self) -> None:
        """Take up each link whose target was not found under a name of its own."""
        real = functools.cache(os.path.realpath)
        seen = set(map(real, self._folders))
        seen.update(
            os.path.join(real(os.path.dirname(path)), os.path.basename(path))
            for path, language in self.languages.items()
            if language != "other"
        )
        for link in sorted(self._links):
            if real(link) in seen:
                continue
            if os.path.isdir(link):
                self.skipped[link] = _LINK
            else:
                self.languages[link] = language_of(link)
                seen.add(real(link))
