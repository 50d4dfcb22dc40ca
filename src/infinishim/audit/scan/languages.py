"""Tell what a file holds, by its name or else by its first line."""

import codecs
import os
import re
from typing import Literal

from infinishim.audit.scan.source import MAX_BYTES

Language = Literal["python", "notebook", "cpp", "other"]
"""Any other text is not scanned, but it may embed, generate or name a legacy call, unless it is known not to."""

PYTHON = (".py", ".pyw")
CPP = (
    ".c", ".cc", ".cpp", ".cxx", ".c++", ".cu", ".hip", ".maca", ".mu", ".mlu", ".xpu", ".cppm", ".ixx", ".mm",
    ".h", ".hh", ".hpp", ".hxx", ".h++", ".cuh", ".muh", ".inc", ".inl", ".ipp", ".tpp", ".tcc", ".txx",
)  # fmt: skip
OTHER = (
    ".sh", ".bash", ".zsh", ".bat", ".ps1", ".slurm", ".sbatch", ".pyx", ".pxd", ".pxi", ".ipy", ".qmd", ".rs", ".go",
    ".in", ".j2", ".jinja", ".jinja2", ".tmpl", ".tpl", ".template", ".mako", ".yaml", ".yml", ".pyz", ".pex",
)  # fmt: skip
_PROSE = (".md", ".mdx", ".markdown", ".rst", ".adoc", ".tex", ".txt", ".log", ".out", ".err")
"""Unless the first line makes it a script."""
_DATA = (
    ".pdf", ".pyi", ".bak", ".orig", ".rej", ".html", ".sarif", ".xml", ".jsonl", ".csv", ".tsv", ".svg", ".png",
    ".jpg", ".jpeg", ".wav", ".npy", ".npz", ".pt", ".safetensors", ".parquet", ".o", ".d", ".a", ".so",
)  # fmt: skip
_BY_SUFFIX: dict[str, Language | None] = {
    **dict.fromkeys(_DATA),
    **dict.fromkeys(OTHER, "other"),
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
    if suffix == ".pyc":  # Python imports none from __pycache__ without its source
        is_cached = os.path.basename(os.path.dirname(path)) == "__pycache__"
        return None if is_cached or os.path.isfile(path[:-1]) else "other"
    language = "other" if path.endswith("CMakeLists.txt") else _BY_SUFFIX.get(suffix)
    if language is None and os.path.islink(path):
        language = _BY_SUFFIX.get(os.path.splitext(os.path.realpath(path))[1].lower())
    if language or suffix in _BY_SUFFIX or not os.path.isfile(path):
        return language
    try:
        with open(path, "rb", buffering=0) as file:
            head, size = file.read(256).removeprefix(codecs.BOM_UTF8), os.fstat(file.fileno()).st_size
    except OSError:
        return None if suffix else "other"
    if _RUNS_PYTHON.match(head):
        return "python"
    if head.startswith(b"#!"):
        return "other"
    is_text = b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "other" if is_text and suffix not in _PROSE and (size <= MAX_BYTES or not suffix) else None
