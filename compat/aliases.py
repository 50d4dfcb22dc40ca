"""Import a stand-in under upstream's name. Both names give the very same module."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = f"{__package__}."


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        """The default will do, as `exec_module` replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(_PREFIX + name)
        # Importing a submodule sets an attribute on its parent, which would replace the class
        # `infinicore.device` with the module of that name. So those that are loaded must be found loaded.
        for loaded, submodule in list(sys.modules.items()):
            if loaded.startswith(f"{_PREFIX}{name}."):
                sys.modules[loaded.removeprefix(_PREFIX)] = submodule


def is_stand_in(module: object) -> bool:
    return getattr(module, "__name__", "").startswith(_PREFIX)


def spec_for(name: str) -> ModuleSpec | None:
    """How to import the stand-in for upstream's module `name`, if there is one."""
    own = importlib.util.find_spec(_PREFIX + name)
    if own is None:
        return None
    is_package = own.submodule_search_locations is not None
    return ModuleSpec(name, _Loader(), origin=own.origin, is_package=is_package)  # type: ignore[arg-type]


def remove() -> None:
    """Forget every alias, so that upstream's names must be imported afresh."""
    aliased = [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in ("infini", "infinicore") and is_stand_in(module)
    ]
    for name in aliased:
        del sys.modules[name]
    if "infini.ops" in aliased and "infini" in sys.modules:
        vars(sys.modules["infini"]).pop("ops", None)
