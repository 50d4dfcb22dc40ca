"""Time `infinishim audit` as a whole process, on a generated tree and on one ten times its size.

Half the files are Python and half C++. One in 25 calls a legacy operator. Every file holds near misses, such as
"property" and `namespace infinilm`, and the tree has a .gitignore.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES = 3500
WITH_A_SITE = 25

PYTHON_HEAD = "import infini.ops\nimport infinicore\n"
PYTHON_BLOCK = '''
class Layer{number}:
    """A layer with a property, which scales its input."""

    @property
    def width(self):
        return self.weight.shape[-1] * {number}  # columns
    def forward(self, x, out):
        infini.ops.{operator}(x.view(-1, self.width), out)
        return [row * 0.5 for row in out if row is not None]

'''
CPP_HEAD = '#include <vector>\n#include "infinicore/ops.hpp"\n'
CPP_BLOCK = """
namespace infinilm::layers {{
// Looks a property up, and scales its input.
Tensor Layer{number}::forward(const Tensor &x, std::vector<int64_t> shape) const {{
    auto out = infinicore::op::matmul(x, weight_->permute({{1, 0}}), {number}.0f);
    if (shape.empty()) {{ throw std::runtime_error("no shape for layer {number}"); }}
    infini::ops::{operator}::Call(handle, config, x, out);
    return out->view(shape);
}}
}}  // namespace infinilm::layers

"""


def write_tree(root: Path, files: int) -> int:
    """Returns the number of lines."""
    (root / ".gitignore").write_text("__pycache__/\n*.o\n*.so\n/build/\n.cache/\n*.egg-info/\n")
    lines = 0
    for index in range(files):
        suffix, head, block, current, legacy = (
            ("py", PYTHON_HEAD, PYTHON_BLOCK, "relu", "relu_infinilm"),
            ("cc", CPP_HEAD, CPP_BLOCK, "Relu", "ReluInfinilm"),
        )[index % 2]
        operators = [legacy if index % WITH_A_SITE == 0 else current] + [current] * 7
        text = head + "".join(block.format(number=number, operator=name) for number, name in enumerate(operators))
        folder = root / f"part{index // 250}" / f"unit{index // 10}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{index}.{suffix}").write_text(text)
        lines += text.count("\n")
    return lines


def audit(root: Path) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds, and the sites found."""
    used, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    command = [sys.executable, "-m", "infinishim.cli", "audit", str(root), "--format", "json"]
    report = subprocess.run(command, capture_output=True, check=True).stdout
    wall = time.perf_counter() - began
    return wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used, len(json.loads(report)["sites"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Files | Lines | Sites | Wall, s | CPU, s |\n|--:|--:|--:|--:|--:|")
    for scale in options.scales:
        with tempfile.TemporaryDirectory() as folder:
            files = FILES * scale
            lines = write_tree(Path(folder), files)
            walls, cpus, sites = zip(*(audit(Path(folder)) for _ in range(options.repeats)), strict=True)
        if set(sites) != {files // WITH_A_SITE}:
            sys.exit(f"the audit found {sites} sites, and {files // WITH_A_SITE} were written")
        wall, cpu = statistics.median(walls), statistics.median(cpus)
        print(f"| {files:,} | {lines:,} | {sites[0]:,} | {wall:.2f} | {cpu:.2f} |")


if __name__ == "__main__":
    main()
