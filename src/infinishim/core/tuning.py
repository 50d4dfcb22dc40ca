"""Tuning files: the provider orders that `infinishim bench --save` measured."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from infinishim.core.platform import Platform
from infinishim.core.writing import update

FORMAT = "infinishim-tuning"
VERSION = 1

Orders = tuple[tuple[tuple[str, str], tuple[str, ...]], ...]
"""((architecture, kind of call), provider names) pairs."""


def architecture(platform: Platform) -> str:
    """The name under which a platform's orders are filed, such as "nvidia-9.0" or "cpu"."""
    major, minor = platform.capability
    return f"{platform.vendor}-{major}.{minor}" if major else platform.vendor


def dumps(orders: Mapping[str, Mapping[str, Sequence[str]]]) -> str:
    """The text of a file holding `orders[architecture][kind]`."""
    return json.dumps({"format": FORMAT, "version": VERSION, "orders": orders}, indent=2, sort_keys=True) + "\n"


def save(path: str | os.PathLike[str], machine: str, orders: Mapping[str, Sequence[str]]) -> None:
    """Add one architecture's orders to what the file holds now, which may be more than when they were measured."""

    def merged(held: bytes | None) -> bytes:
        machines: dict[str, dict[str, Sequence[str]]] = {}
        for (other, kind), names in () if held is None else load(path):
            machines.setdefault(other, {})[kind] = names
        machines.setdefault(machine, {}).update(orders)
        return dumps(machines).encode()

    update(path, merged)


def load(path: str | os.PathLike[str]) -> Orders:
    """Read a tuning file, or raise `ValueError` saying what is wrong with it."""
    problem = f"tuning is {os.fspath(path)!r}, which"
    try:
        data = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{problem} cannot be read ({error}); needs a file from `infinishim bench`") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{problem} is not a tuning file; needs one from `infinishim bench --save`")
    if data.get("version") != VERSION:
        raise ValueError(f"{problem} has version {data.get('version')!r}; this release reads {VERSION}")
    machines = data.get("orders")
    if not isinstance(machines, dict) or not all(isinstance(kinds, dict) for kinds in machines.values()):
        raise ValueError(f"{problem} has no orders; needs a mapping from architecture to kind of call")
    orders = []
    for machine, kinds in machines.items():
        for kind, names in kinds.items():
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError(f"{problem} gives {names!r} for {machine} {kind}; needs a list of names")
            orders.append(((machine, kind), tuple(names)))
    return tuple(orders)
