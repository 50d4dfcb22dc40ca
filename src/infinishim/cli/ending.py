"""Print the summary that ends `infinishim run`, in a process that none of the program's modules can reach."""

import sys
from pathlib import Path

from infinishim.audit.summary import print_summary
from infinishim.routing.ledger.records import Reading, read_data, read_ledgers


def ledgers_of(folder: Path, run_name: str, but: str = "") -> Reading:
    return read_ledgers(*(path for path in folder.glob(f"{run_name}-*.jsonl") if str(path) != but))


def main() -> None:
    """The program's own records come on standard input, since it has them whatever became of the folder."""
    folder, run_name, own_file = sys.argv[1:]
    reading = ledgers_of(Path(folder), run_name, but=own_file)
    read_data(sys.stdin.buffer.read(), "the program's counts", reading)
    print_summary(reading.records, sys.stderr)
