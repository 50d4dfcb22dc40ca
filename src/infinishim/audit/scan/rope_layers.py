"""Find the uses of InfiniCore's RoPE layers, which call the `rope` entry point on their user's behalf."""

from infinishim.audit.scan import Scan
from infinishim.audit.scan.cpp_tree import CppTree, Place
from infinishim.audit.scan.excuses import excused_lines


def rope_layers(scan: Scan) -> list[Place]:
    places = CppTree(scan).layer_uses()
    excused = {path: excused_lines(path) for path in {place.path for place in places}}
    places = [place for place in places if place.line not in excused[place.path]]
    places += [
        Place(path, line, "infinicore.nn.RoPE") for path, file in scan.files.items() for line in file.findings.layers
    ]
    return sorted(places)
