"""Tell what a file holds, by its name or else by its first line."""

import os
import re
from typing import Literal

Language = Literal["python", "notebook", "cpp", "other"]
"""Code in another language is not scanned, but it may embed or generate a legacy call."""

PYTHON = (".py", ".pyw")
CPP = (
    ".c", ".cc", ".cpp", ".cxx", ".c++", ".cu", ".hip", ".maca", ".mu", ".mlu", ".xpu", ".cppm", ".ixx", ".mm",
    ".h", ".hh", ".hpp", ".hxx", ".h++", ".cuh", ".muh", ".inc", ".inl", ".ipp", ".tpp", ".tcc", ".txx",
)  # fmt: skip
_OTHER = (
    ".sh", ".bash", ".zsh", ".bat", ".ps1", ".slurm", ".sbatch", ".pyx", ".pxd", ".pxi", ".ipy", ".qmd", ".rs", ".go",
    ".in", ".j2", ".jinja", ".jinja2", ".tmpl", ".tpl", ".template", ".mako", ".yaml", ".yml",
)  # fmt: skip
_DATA = (
    ".json", ".jsonl", ".md", ".rst", ".txt", ".csv", ".log", ".png", ".jpg", ".jpeg", ".wav", ".npy", ".npz", ".pt",
    ".safetensors", ".parquet", ".pyc", ".o", ".a", ".so",
)  # fmt: skip
_BY_SUFFIX: dict[str, Language | None] = {
    **dict.fromkeys(_DATA),
    **dict.fromkeys(_OTHER, "other"),
    **dict.fromkeys(PYTHON, "python"),
    **dict.fromkeys(CPP, "cpp"),
    ".ipynb": "notebook",
}
BUILD_FILE = re.compile(
    r"cmakelists\.txt|cmake\w*presets\.json|.*ops\.json|(gnu)?makefile.*|dockerfile.*|meson\.build|setup\.(py|cfg)"
    r"|.*\.(lua|cmake|mk|bazel|bzl|toml|ya?ml|sh|bash|bat|ps1|env|dockerfile)",
    re.IGNORECASE,
)
_RUNS_PYTHON = re.compile(rb"#![^\r\n]*(python|pypy|pytest|torchrun|\b(uv|pipx|pdm|hatch) run\b)")


def language_of(path: str) -> Language | None:
    """None for data and prose."""
    suffix = os.path.splitext(path)[1].lower()
    language = _BY_SUFFIX.get(suffix)
    if language is None and os.path.islink(path):
        language = _BY_SUFFIX.get(os.path.splitext(os.path.realpath(path))[1].lower())
    if language or suffix in _BY_SUFFIX or not os.path.isfile(path):
        return language
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(256).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return None if suffix else "other"
    if _RUNS_PYTHON.match(head):
        return "python"
    return "other" if head.startswith(b"#!") or not (suffix or b"\0" in head) else None
