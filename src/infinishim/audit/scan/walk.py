"""List the source files under some paths, as git would see them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

PYTHON = (".py", ".pyw")
CPP = (
    ".c", ".cc", ".cpp", ".cxx", ".c++", ".cu", ".hip", ".maca", ".mu", ".mlu", ".xpu",
    ".h", ".hh", ".hpp", ".hxx", ".h++", ".cuh", ".muh", ".inc", ".inl", ".ipp", ".tpp",
)  # fmt: skip
_SOURCES = PYTHON + CPP
_BUILD_FILE = re.compile(
    r"cmakelists\.txt|cmake\w*presets\.json|.*ops\.json|(gnu)?makefile.*|dockerfile.*|meson\.build|setup\.(py|cfg)"
    r"|.*\.(lua|cmake|mk|bazel|bzl|toml|ya?ml|sh|bash|bat|ps1|env|dockerfile)",
    re.IGNORECASE,
)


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
        """Folders left out that no pattern names, and what each is."""
        self.build_files: set[str] = set()
        patterns = [pattern.removeprefix("./") for pattern in exclude]
        folders = dict.fromkeys((self.root, os.getcwd())) if exclude else ()
        # From the working directory, only a pattern that spells a path counts: "build" must not hide build/demo
        # from whoever asks to scan it.
        self._exclude = [
            Patterns.of(folder, [each for each in patterns if folder == self.root or "/" in each.rstrip("/")])
            for folder in folders
        ]

    def is_excluded(self, path: str, is_folder: bool = False) -> bool:
        return any(patterns.verdict(path, is_folder) for patterns in self._exclude)

    def covers(self, path: str) -> bool:
        """Whether the scan was asked about `path`, which need not exist."""
        inside = any(path == given or path.startswith(os.path.join(given, "")) for given in self.paths)
        return inside and not self.is_excluded(path)

    def files(self) -> list[str]:
        found: set[str] = set()
        for path in self.paths:
            if os.path.isdir(path):
                found.update(self._descend(path, self._inherited_rules(path)))
            elif not self.is_excluded(path):
                found.add(path)
        return sorted(found)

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

    def _descend(self, top: str, inherited: list[Patterns]) -> Iterator[str]:
        pending = [(top, inherited)]
        while pending:
            folder, rules = pending.pop()
            try:
                with os.scandir(folder) as listing:
                    entries = {entry.name: entry for entry in listing}
            except OSError as error:
                self.unreadable[folder] = error.strerror or str(error)
                continue
            if "pyvenv.cfg" in entries and folder != top:
                self.skipped[folder] = "a virtual environment"
                continue
            if ".gitignore" in entries:
                rules = rules + self._rules_in(folder)
            for name, entry in entries.items():
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                may_list = not is_folder and _BUILD_FILE.fullmatch(name) and not self.is_excluded(entry.path)
                if may_list and not _ignored(rules, entry.path, is_folder=False):
                    self.build_files.add(entry.path)
                wanted = name != ".git" if is_folder else name.lower().endswith(_SOURCES)
                if not wanted or _ignored(rules, entry.path, is_folder) or self.is_excluded(entry.path, is_folder):
                    continue
                if entry.is_symlink() and self._is_found_anyway(entry.path):
                    continue
                if not is_folder:
                    yield entry.path
                elif entry.is_symlink():
                    self.skipped[entry.path] = "a link to a folder"
                else:
                    pending.append((entry.path, rules))

    def _is_found_anyway(self, link: str) -> bool:
        target = Path(os.path.realpath(link))
        is_source = os.path.isdir(target) or (os.path.isfile(target) and target.name.lower().endswith(_SOURCES))
        return is_source and any(target.is_relative_to(os.path.realpath(path)) for path in self.paths)
