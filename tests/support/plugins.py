"""Providers made for a test, registered as plugins are."""

from types import SimpleNamespace

from infinishim.canonical.providers import Attention, Implementation, Platform, Provider, registry


def register(monkeypatch, name, prepare, operation=Attention, rules=(), costs=(), notes=(), **fields):
    """Needs the `fresh_router` fixture."""
    implementations = {operation: Implementation(prepare, rules, costs, notes=notes)}
    provider = Provider(name, "made for a test", implementations, Platform("cpu", "cpu"), **fields)
    known = registry.entry_points(group=registry.ENTRY_POINT_GROUP)
    point = SimpleNamespace(name=name, value=name, load=lambda: provider)
    monkeypatch.setattr(registry, "entry_points", lambda group: [*known, point])
    registry.forget()
