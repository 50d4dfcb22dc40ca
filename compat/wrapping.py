"""Wrap upstream's modules as they are imported."""

PACKAGES = ("infini.ops", "infinicore")


def start() -> None:
    """Wrap what is imported already."""


def watch(name: str) -> None:
    """Wrap upstream's module `name` once its import, which is about to begin, has ended."""


def stop() -> None:
    """Put upstream's own functions back."""
