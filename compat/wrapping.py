"""Wrap upstream's modules, at once or as they are imported. Torch and wrapt load only if there is one to wrap."""

import sys
from types import ModuleType

from infinishim.compat import aliases

PACKAGES = ("infini.ops", "infinicore")

_wrapped: set[str] = set()
_started = False


def start() -> None:
    """Wrap what is imported already."""
    global _started
    _started = True
    for package in PACKAGES:
        _wrap(package)


def watch(name: str) -> None:
    """Wrap upstream's module `name` once its import, which is about to begin, has ended."""
    # A submodule that its package imports waits for the package, whose libraries may have to load before torch's.
    package = next((p for p in PACKAGES if name == p or (p in _wrapped and name.startswith(f"{p}."))), None)
    if package is None:
        return
    import wrapt

    def hook(module: ModuleType) -> None:
        if _started:  # wrapt cannot withdraw a hook
            _wrap(package)

    wrapt.register_post_import_hook(hook, name)


def stop() -> None:
    """Put upstream's own functions back."""
    global _started
    _started = False
    if _wrapped:
        from infinishim.compat.upstream.wrappers import restore

        restore()
        _wrapped.clear()


def _wrap(package: str) -> None:
    module = sys.modules.get(package)
    if module is not None and not aliases.is_stand_in(module):
        from infinishim.compat.upstream.wrappers import wrap

        _wrapped.add(package)
        wrap(package)
