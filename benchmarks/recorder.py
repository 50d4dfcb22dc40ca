"""Microseconds that `infinishim run --native` adds to a repeated C++ call. Exits with 1 if that is 1 or more.

The calls go to the tests' mock library, whose functions do almost nothing. Each figure is the best of 200 rounds.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.native import INLINE, build_mock

LIMIT = 1.0


def timings(folder: Path, *prefix: str) -> dict[str, float]:
    output = subprocess.run([*prefix, "./engine", "timings"], cwd=folder, capture_output=True, text=True).stdout
    return {name: float(time) for name, _, time in (line.rpartition(": ") for line in output.splitlines()) if name}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = build_mock(Path(name), INLINE, "-O2")
        plain = timings(folder)
        recorded = timings(folder, sys.executable, "-m", "infinishim.cli", "run", "--native")
    print(f"{'µs a call':<36}{'plain':>8}{'recorded':>10}{'added':>8}")
    for call, time in plain.items():
        print(f"{call:<36}{time:>8.2f}{recorded[call]:>10.2f}{recorded[call] - time:>8.2f}")
    sys.exit(any(recorded[call] - time >= LIMIT for call, time in plain.items()))


if __name__ == "__main__":
    main()
