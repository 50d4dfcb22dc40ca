"""A million calls over 100,000 shapes: time per call, memory and ledger size as they go.

python benchmarks/churn.py

Each shape is called ten times in a row, as a model's layers would. The one sequence is empty, so that the
time is the router's and the CPU's range checks', not attention's.
"""

import resource
import tempfile
import time
import warnings
from pathlib import Path

import torch

from infinishim.compat.infini import ops
from infinishim.routing.ledger.counting import LEDGER

TOKEN_COUNTS, TABLE_WIDTHS, LAYERS, REPORTS = 2000, 50, 10, 5


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    q, out, cache = torch.zeros(TOKEN_COUNTS, 2, 8), torch.zeros(TOKEN_COUNTS, 2, 8), torch.zeros(1, 1, 16, 8)
    table, zeros = torch.zeros(1, TABLE_WIDTHS, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    shapes = torch.randperm(TOKEN_COUNTS * TABLE_WIDTHS)
    with tempfile.TemporaryDirectory() as folder, LEDGER.recording(folder):
        for part in shapes.chunk(REPORTS):
            start = time.process_time()
            for shape in part.tolist():
                tokens, width = shape // TABLE_WIDTHS + 1, shape % TABLE_WIDTHS + 1
                args = q[:tokens], cache, cache, table[:, :width], zeros[:1], zeros, None, 1.0, out[:tokens]
                for _ in range(LAYERS):
                    ops.paged_attention_prefill_infinilm(*args)
            each = (time.process_time() - start) / (len(part) * LAYERS) * 1e6
            calls = sum(record.figures.calls for record in LEDGER.records())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            size = sum(path.stat().st_size for path in Path(folder).iterdir()) / 2**10
            print(
                f"{calls:>9,} calls: {each:.0f} µs each, peak memory {peak:.0f} MiB, ledger {size:.0f} KiB", flush=True
            )


if __name__ == "__main__":
    main()
