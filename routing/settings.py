"""Set the routing policy."""

from contextlib import AbstractContextManager
from typing import Any

from infinishim.canonical.providers import registry
from infinishim.canonical.targets import target_named
from infinishim.core.policy import parse, process_policy, scoped, set_for_process


def _changes(settings: dict[str, Any]) -> dict[str, Any]:
    changes = parse(settings)
    registry.require_known(changes.get("providers") or ())
    if changes.get("target") is not None:
        target_named(changes["target"])
    return changes


def policy(**settings: Any) -> AbstractContextManager[None]:
    """Change the policy inside a `with` block, for this thread or task only. Keys left out keep their value.

    Args:
        providers: Names to try, in order; None for the default order. An empty list sends every legacy call
            to legacy. Operators that none of the named providers has keep their default order.
        fallback: Whether a call that no provider accepts may run on legacy. Otherwise it raises.
        finite_cache: Promises that unused cache slots hold no NaN or infinity, which some providers leak.
        check: Also validate index values, at the price of a host sync.
        verify: The share of calls, from 0 to 1, to run again on an independent path and compare.
        on_mismatch: "warn" or "raise", when that comparison fails.
        reproducers: A folder in which to save the inputs of such a call.
        tuning: A file of provider orders from `infinishim bench --save`.
        target: A provider's name, or "infiniops". A call outside that target's contract raises, on any device.
        batch_invariant: Give a sequence's result the same bits whatever else is in its batch.
    """
    return scoped(**_changes(settings))


def configure(**settings: Any) -> None:
    """Change the policy of the whole process. Takes the keys of `policy`, and overrides `INFINISHIM_*`."""
    set_for_process(process_policy().but(**_changes(settings)))
