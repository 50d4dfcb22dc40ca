"""The router: one `Route` per operator joins its contract, its chooser and its watcher to a dispatcher."""

from collections.abc import Mapping
from sys import _getframe

from torch.compiler import is_compiling

from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import either
from infinishim.core.views import Arguments
from infinishim.dispatch.dispatcher import Dispatcher
from infinishim.dispatch.operator import Contract, Operator
from infinishim.routing.catalogue import CATALOGUE
from infinishim.routing.choice import Chooser, Respell, ToCanonical, Upstream
from infinishim.routing.watching import Watcher

ROUTES: dict[str, "Route"] = {}


class Route:
    """One operator of the catalogue.

    Args:
        qualified: Its name in the catalogue.
        contract: Its own contract. For a legacy operator, the result is what the legacy route runs.
        to_canonical: Needed only if the canonical route runs another operation, or not every call can take it.
        respell: For the provider `infiniops`, unless the operation says which operator it is, as attention's does.
        indices: The values of upstream's `implementation_index` that it answers to. All mean "let the router pick".
    """

    def __init__(
        self,
        qualified: str,
        contract: Contract,
        to_canonical: ToCanonical | None = None,
        *,
        renamed: Mapping[str, str] | None = None,
        respell: Respell | None = None,
        indices: tuple[int, ...] = (0,),
    ) -> None:
        self.operator = Operator(qualified, contract, renamed=renamed)
        self.indices = indices
        self.chooser = Chooser(CATALOGUE[qualified], to_canonical, respell)
        self.dispatcher = Dispatcher(self.operator, self.chooser.choose, Watcher(self.operator, self.chooser).run)
        ROUTES[qualified] = self

    def fall_back_on(self, upstream: Upstream | None) -> None:
        """Make upstream's own kernel the legacy route or, with None, ours again."""
        self.chooser.upstream = upstream
        self.dispatcher.clear_cache()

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
        try:
            frame = _getframe(depth)
        except ValueError:  # the stand-in is the first frame of its thread
            frame = _getframe(1)
        self.dispatcher.run(args, frame, stream)

    def _trace_with_site(self, args: Arguments, stream: int | None) -> None:
        from infinishim.routing.traced_site import traced_site

        if stream is not None and any(getattr(arg, "is_cpu", True) is False for arg in args):
            raise InvalidCallError("stream is given under torch.compile, which picks the stream; needs None")
        self.dispatcher.trace(args, traced_site())
