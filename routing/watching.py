"""What happens around a routed call's kernel: it is counted, warned of, put on its stream and verified."""

from types import FrameType

from infinishim.canonical.providers.registry import UPSTREAM
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.views import Arguments
from infinishim.dispatch.frames import callers_frame
from infinishim.dispatch.operator import Operator
from infinishim.dispatch.plan import Plan
from infinishim.routing.choice import Chooser
from infinishim.routing.ledger.counting import LEDGER, Tally
from infinishim.routing.sites import caller_named, caller_of, warn_at
from infinishim.routing.streams import on_stream
from infinishim.routing.verification.shadow import run_shadowed

_KEYS_PER_PLAN = 512


class Watcher:
    """Runs the plans of one operator."""

    def __init__(self, operator: Operator, chooser: Chooser) -> None:
        self._operator, self._chooser = operator, chooser

    def run(self, plan: Plan, args: Arguments, site: FrameType | str, stream: int | None) -> None:
        """`site` is the caller's frame or one below it; from a compiled graph it is "path:line". The hot path."""
        if type(site) is FrameType:
            code, offset = site.f_code, site.f_lasti
            known = plan.sites.get(offset)  # the first site at this offset, which saves building a key
            if known is None or known[1] is not code:
                known = plan.sites.get((id(code), offset))
        else:
            known = plan.sites.get(site)
        tally = known[0] if known else self._tally_of(plan, site)
        if next(tally.counter) >= tally.due:
            LEDGER.checkpoint(tally)
        try:
            if stream is None and not plan.policy.verify:
                plan.run(args)
                return
            with on_stream(stream, plan.call.device):
                if plan.policy.verify:
                    # Upstream's legacy and canonical kernels are mostly one and the same.
                    apart = plan.decision.provider != UPSTREAM and not plan.policy.batch_invariant
                    run_shadowed(self._operator, self._chooser.upstream if apart else None, plan, args, tally)
                else:
                    plan.run(args)
        except ProviderRefusedError:  # the provider that takes the call counts it
            with LEDGER.lock:
                tally.uncounted += 1
            raise

    def _tally_of(self, plan: Plan, site: FrameType | str) -> Tally:
        """Meet a site that may be new to this plan. Holding its code keeps the id in its key from being reused."""
        key: object
        if isinstance(site, str):
            caller, key, code = caller_named(site), site, None
        else:
            frame, _ = callers_frame(site)
            key, code = (id(frame.f_code), frame.f_lasti), frame.f_code
            if known := plan.sites.get(key):
                return known[0]
            caller = caller_of(frame)
        tally = LEDGER.tally(caller.path, caller.line, plan.call, plan.decision)
        try:
            warn_at(caller, self._chooser.entry, plan.decision)
        except Warning:  # a filter made it an error; the ledger counts whatever the filters say
            next(tally.counter)
            LEDGER.checkpoint(tally)
            raise
        if len(plan.sites) >= _KEYS_PER_PLAN:
            plan.sites.clear()
        plan.sites[key] = (tally, code)
        if code:
            plan.sites.setdefault(frame.f_lasti, (tally, code))
        return tally
