"""The router: one `Route` per operator decides, counts, warns and runs."""

from collections.abc import Callable, Mapping, Sequence
from sys import _getframe
from types import FrameType
from typing import Protocol

from torch.compiler import is_compiling

from ..canonical.ranking import LAST_RESORT
from ..canonical.selection import no_provider, select
from ..core.call import Call
from ..core.decision import Decision, Refusals
from ..core.dispatch import Choice, Contract, Dispatcher
from ..core.errors import InvalidCallError, ProviderRefusedError
from ..core.expect import either
from ..core.frames import callers_frame
from ..core.operation import Operation
from ..core.plan import Plan
from ..core.policy import Policy
from ..core.reasons import Reason
from ..core.views import Arguments
from ..legacy.operator import legacy_choice
from .catalogue import CATALOGUE
from .ledger import LEDGER, Tally
from .shadow import run_shadowed
from .sites import Site, site_named, site_of, warn_at
from .streams import on_stream

ToCanonical = Callable[..., Operation | Sequence[Reason]]
"""From a valid legacy call's specs: its replacement's operation on views of them, or why views do not suffice."""

ROUTES: dict[str, "Route"] = {}

_SITES_PER_PLAN = 256

_NO_REPLACEMENT = Reason(
    "no-replacement", "the operator has no canonical replacement; needs one", "keep this call on legacy"
)
_NO_PROVIDERS = Reason("policy", "the policy names no provider; needs at least one", "set `providers`, or unset it")
_SLOWER = Reason(
    "last-resort",
    "plain torch is slower on this device than upstream's own kernel; needs a provider for the device",
    "install a provider for this device",
)


class Upstream(Protocol):
    """Upstream's own kernel for one operator, where upstream is installed."""

    def accepts(self, call: Call) -> bool:
        """Whether the call keeps to upstream's narrower contract, outside which it aborts the process."""

    def run(self, args: Arguments) -> None:
        """Run it on torch tensors in the contract's order, in order with torch's current stream."""


class Route(Dispatcher):
    """One operator of the catalogue.

    Args:
        qualified: Its name in the catalogue.
        contract: Its own contract. For a legacy operator, the result is what the legacy route runs.
        to_canonical: Needed only if the canonical route runs another operation, or not every call can take it.
        indices: The values of upstream's `implementation_index` that it answers to. All mean "let the router pick".
    """

    def __init__(
        self,
        qualified: str,
        contract: Contract,
        to_canonical: ToCanonical | None = None,
        *,
        renamed: Mapping[str, str] | None = None,
        forward_only: bool = False,
        indices: tuple[int, ...] = (0,),
    ) -> None:
        super().__init__(qualified, contract, renamed=renamed, forward_only=forward_only)
        self.entry = CATALOGUE[qualified]
        self.indices = indices
        self.upstream: Upstream | None = None
        """Call `clear_cache` after changing it."""
        self._to_canonical = to_canonical
        ROUTES[qualified] = self

    def choose(self, call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
        has_legacy = self.entry.kind != "current"
        canonical = self._canonical(call, operation, policy) if has_legacy else operation
        if isinstance(canonical, Operation):
            choice, refusals = select(canonical, call.platform, policy, struck)
        else:
            choice, refusals = None, {"canonical": tuple(canonical)}
        if policy.target is not None:
            return choice or Choice(Decision("legacy", None, refusals), lambda: operation.prepare_torch(call.platform))
        may_fall_back = has_legacy and policy.fallback
        upstream = self.upstream if may_fall_back and self.upstream and self.upstream.accepts(call) else None
        if choice and upstream and _is_last_resort(choice.decision, call, policy):
            choice, refusals = None, {**refusals, LAST_RESORT: (_SLOWER,)}
        if choice:
            return choice
        if not may_fall_back:
            raise no_provider(call, refusals, has_legacy)
        if upstream:
            return Choice(Decision("legacy", None, refusals, upstream=True), lambda: upstream.run)
        return legacy_choice(operation, call.platform, refusals)

    def _canonical(self, call: Call, operation: Operation, policy: Policy) -> Operation | Sequence[Reason]:
        if self.entry.replacement is None:
            return (_NO_REPLACEMENT,)
        if policy.providers == () and policy.target is None:
            return (_NO_PROVIDERS,)
        return self._to_canonical(*call.values) if self._to_canonical else operation

    def call(self, args: Arguments, stream: int | None = None, index: int | None = None, depth: int = 2) -> None:
        """Run the operator for whoever called the stand-in that calls this.

        `stream` and `index` are upstream's `stream` and `implementation_index`. `depth` is how many frames up
        the caller is likely to be; a wrong guess only costs time. This is the hot path.
        """
        if index is not None and index not in self.indices:
            raise InvalidCallError(f"implementation_index is {index!r}; needs None or {either(self.indices)}")
        if is_compiling():
            self._trace_with_site(args, stream)
            return
        plan, ready = self.resolve(args)
        try:
            frame = _getframe(depth)
        except ValueError:  # the stand-in is the first frame of its thread
            frame = _getframe(1)
        known = plan.sites.get((id(frame.f_code), frame.f_lasti))
        tally = known[0] if known else self._tally_at_frame(plan, frame)
        if next(tally.counter) >= tally.due:
            LEDGER.checkpoint(tally)
        try:
            if stream is None and not plan.policy.verify:
                plan.run(ready)
            else:
                self._run_with_options(plan, ready, tally, stream)
        except ProviderRefusedError as error:
            self._retract(plan, tally, error)
            self.call(args, stream)

    def _run(self, args: Arguments, site: str) -> None:
        plan, ready = self.resolve(args)
        known = plan.sites.get(site)
        tally = known[0] if known else self._enrol(plan, site_named(site), site)
        if next(tally.counter) >= tally.due:
            LEDGER.checkpoint(tally)
        try:
            self._run_with_options(plan, ready, tally, None)
        except ProviderRefusedError as error:
            self._retract(plan, tally, error)
            self._run(args, site)

    def _run_with_options(self, plan: Plan, args: Arguments, tally: Tally, stream: int | None) -> None:
        with on_stream(stream, plan.call.device):
            if plan.policy.verify:
                run_shadowed(self, self.upstream, plan, args, tally)
            else:
                plan.run(args)

    def _trace_with_site(self, args: Arguments, stream: int | None) -> None:
        from .traced_site import traced_site

        if stream is not None and any(getattr(arg, "is_cpu", True) is False for arg in args):
            raise InvalidCallError("stream is given under torch.compile, which picks the stream; needs None")
        self._trace(args, traced_site())

    def _retract(self, plan: Plan, tally: Tally, error: ProviderRefusedError) -> None:
        with LEDGER.lock:
            tally.uncounted += 1
        self.strike(plan.call, plan.decision, error)

    def _tally_at_frame(self, plan: Plan, frame: FrameType) -> Tally:
        frame, _ = callers_frame(frame)
        key = (id(frame.f_code), frame.f_lasti)
        known = plan.sites.get(key)
        return known[0] if known else self._enrol(plan, site_of(frame), key, frame.f_code)

    def _enrol(self, plan: Plan, site: Site, key: object, code: object = None) -> Tally:
        """Meet a site that is new to this plan. Holding its `code` keeps the id in `key` from being reused."""
        tally = LEDGER.tally(site.path, site.line, plan.call, plan.decision)
        try:
            warn_at(site, self.entry, plan.decision)
        except Warning:  # a filter made it an error; the ledger counts whatever the filters say
            next(tally.counter)
            LEDGER.checkpoint(tally)
            raise
        if len(plan.sites) >= _SITES_PER_PLAN:
            plan.sites.clear()
        plan.sites[key] = (tally, code)
        return tally


def _is_last_resort(decision: Decision, call: Call, policy: Policy) -> bool:
    unnamed = LAST_RESORT not in (policy.providers or ())
    return decision.provider == LAST_RESORT and unnamed and call.platform.is_accelerator and bool(decision.costs)
