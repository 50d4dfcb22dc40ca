"""An audit in each format. A format is a module with `write(report, file)`, imported when it is asked for."""

import importlib
from typing import TextIO

from infinishim.audit.reports.common import Report

_MODULES = {"terminal": "terminal", "json": "plain_json", "markdown": "markdown", "sarif": "sarif", "html": "page"}


def write(name: str, report: Report, file: TextIO) -> None:
    importlib.import_module(f".{_MODULES[name]}", __name__).write(report, file)
