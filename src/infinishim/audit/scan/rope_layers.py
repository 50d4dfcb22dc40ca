"""Find the uses of InfiniCore's RoPE layers, which call the `rope` entry point on their user's behalf."""

import ast
from collections.abc import Iterator

from infinishim.audit.scan import File, Scan
from infinishim.audit.scan.cpp_tree import CppTree, Place
from infinishim.audit.scan.excuses import excused_lines
from infinishim.audit.scan.python import parse
from infinishim.audit.scan.source import UnreadableError


def _made_in(file: File) -> Iterator[Place]:
    """Where Python code makes one. Its calls cannot be followed without running it."""
    try:
        nodes = list(ast.walk(parse("\n".join(file.lines))))
    except UnreadableError:
        return
    imports = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imports.update({alias.asname or alias.name: alias.name for alias in node.names})
        elif isinstance(node, ast.ImportFrom):
            imports.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            first, *rest = ast.unparse(node.func).split(".")
            parts = [*imports.get(first, first).split("."), *rest]
            if parts[-1] == "RoPE" and "infinicore" in parts:
                yield Place(file.path, node.lineno, "infinicore.nn.RoPE")


def rope_layers(scan: Scan) -> list[Place]:
    places = CppTree(scan).layer_uses()
    for file in scan.files.values():
        if file.is_python and any("RoPE" in line for line in file.lines):
            places += _made_in(file)
    excused = {path: excused_lines(path) for path in {place.path for place in places}}
    return sorted(place for place in places if place.line not in excused[place.path])
