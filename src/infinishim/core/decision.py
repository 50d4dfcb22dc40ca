"""Where a call goes, and why it goes nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from infinishim.core.reasons import Reason

Refusals = Mapping[str, tuple[Reason, ...]]

_NOT_THE_CALLS_FAULT = frozenset({"unavailable", "device"})


@dataclass(frozen=True)
class Decision:
    """The router's answer for one call description.

    Attributes:
        route: "canonical" or "legacy".
        provider: The canonical provider that runs the call; None on the legacy route.
        refusals: Every objection of each provider that was asked first. Under the name "canonical" stand
            the objections that hold for any provider, such as an operator having no replacement.
        costs: The copies and host syncs that the chosen implementation makes.
        upstream: Whether the legacy route is upstream's own kernel rather than infinishim's.
        notes: Why the call gets a slower kernel than the implementation's best on this device, if it does.
    """

    route: Literal["canonical", "legacy"]
    provider: str | None = None
    refusals: Refusals = field(default_factory=dict)
    costs: tuple[Reason, ...] = ()
    upstream: bool = False
    notes: tuple[Reason, ...] = ()

    @property
    def reasons(self) -> tuple[Reason, ...]:
        """What keeps a legacy call there: the objections of the provider that came closest to taking it."""
        if self.route == "canonical":
            return ()
        return min(
            self.refusals.values(),
            key=lambda reasons: (sum(r.code in _NOT_THE_CALLS_FAULT for r in reasons), len(reasons)),
            default=(),
        )

    def __str__(self) -> str:
        place = "upstream's kernel" if self.upstream else self.provider
        lines = [f"{self.route}, on {place}" if place else self.route]
        lines += [f"  {cost}" for cost in (*self.costs, *self.notes)]
        return "\n".join(lines + refusal_lines(self.refusals))


def refusal_lines(refusals: Refusals) -> list[str]:
    lines = []
    for name, reasons in refusals.items():
        lines.append(f"{name} refuses:")
        lines += [f"  {reason}" + (f" ({reason.remedy})" if reason.remedy else "") for reason in reasons]
    return lines
