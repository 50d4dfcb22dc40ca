"""A user's project in a scratch folder, and the audit and migrate commands run on it in this process."""

import json
import runpy
import textwrap

from typer.testing import CliRunner

from infinishim.cli.main import build
from infinishim.routing.ledger.counting import LEDGER

_APP = build(("audit", "migrate"))

HEADER = """\
import torch
from infinishim.compat.infini import ops
from support.paged import Batch
"""
DECODE = "ops.paged_attention_infinilm(b.q, b.k_cache, b.v_cache, b.table, b.lens, None, b.scale, b.out)"


def command(*args):
    return CliRunner().invoke(_APP, [str(arg) for arg in args], catch_exceptions=False)


def decodes(*batches):
    """A module with one decode site for each (options of `Batch`, calls). They stand on lines 5, 7, 9 and so on."""
    loops = (f"for b in [Batch([1, 1], [5, 9], {options})] * {calls}:\n    {DECODE}\n" for options, calls in batches)
    return HEADER + "".join(loops)


class Project:
    def __init__(self, root, ledger=None):
        self.root, self.ledger = root, ledger or root.parent / "ledger"
        root.mkdir(parents=True, exist_ok=True)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def run(self, name, **given):
        """Run a file into the ledger, and return its globals."""
        with LEDGER.recording(self.ledger):
            return runpy.run_path(str(self.root / name), given, "__main__")

    def _command(self, name, options):
        return command(name, self.root, *options, *(("--ledger", self.ledger) if self.ledger.exists() else ()))

    def audit(self, *options):
        return self._command("audit", options)

    def migrate(self, *options):
        return self._command("migrate", options)

    def report(self, *options):
        return json.loads(self.audit("--format", "json", *options).stdout)

    def sites(self, *keys, options=()):
        return [tuple(site[key] for key in keys) for site in self.report(*options)["sites"]]
