"""The catalogue's operators, each tied to its contract and to its mapping onto the canonical side."""

import importlib
import pkgutil

from infinishim.routing.route import ROUTES, Route


def route_named(qualified: str) -> Route:
    if qualified not in ROUTES:
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
    if qualified not in ROUTES:
        raise ValueError(f"operator is {qualified!r}; needs one that this release routes")
    return ROUTES[qualified]
