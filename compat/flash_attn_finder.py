"""Answer `import flash_attn`, and questions about its version, with the stand-in. Importing this needs no torch."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from infinishim.compat import aliases

VERSION = "2.8.3"
"""The release whose signatures the stand-in has."""

_FA4 = "flash_attn.cute"
"""FlashAttention 4 is another distribution that lives in this package, and stays itself."""

_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\nSummary: infinishim's stand-in\n",
    "top_level.txt": "flash_attn\n",
}


def _is_answered(name: str) -> bool:
    return name.partition(".")[0] == "flash_attn" and not f"{name}.".startswith(f"{_FA4}.")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _FA4:
            real = PathFinder.find_spec("flash_attn")
            return real and PathFinder.find_spec(name, list(real.submodule_search_locations or ()))
        return aliases.spec_for(name) if _is_answered(name) and not target else None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """For `importlib.metadata`: libraries look there before they import flash_attn."""
        from importlib.metadata import Distribution
        from pathlib import Path

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return _METADATA.get(filename)

            def locate_file(self, path: Any) -> Path:
                return Path(__file__).parent / path

        wanted = getattr(context, "name", None) or "flash_attn"
        if wanted.lower().replace("-", "_") == "flash_attn" and getattr(context, "path", sys.path) == sys.path:
            yield StandIn()


_FINDER = _Finder()
_set_aside: dict[str, ModuleType] = {}


def _take_loaded() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_answered(name)}


def start() -> None:
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    _set_aside.update(_take_loaded())
    if getattr(_set_aside.get("flash_attn"), "__name__", "") == "flash_attn":
        warnings.warn(
            "flash_attn was imported before install(flash_attn=True); code that already holds it keeps the real one",
            RuntimeWarning,
            stacklevel=3,
        )


def stop() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
        _take_loaded()
        sys.modules.update(_set_aside)
        _set_aside.clear()
