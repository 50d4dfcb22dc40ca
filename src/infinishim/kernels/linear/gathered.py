"""Move states between a pool and a dense batch in plain torch, without a host sync."""

import torch
from torch import Tensor

from infinishim.core.views import Arguments
from infinishim.kernels.linear.problem import Requests


class Gathered:
    """The requests of one call, as tensors. No index is trusted."""

    def __init__(self, requests: Requests, args: Arguments) -> None:
        self._requests = requests
        self._pool: Tensor = args[requests.state.position]
        self._offsets = requests.offsets and args[requests.offsets.position]
        self._order = torch.arange(requests.count, device=self._pool.device)
        reads = args[requests.reads.position].long() if requests.reads else self._order
        writes = args[requests.writes.position].long() if requests.writes else reads
        self._reads, self._writes = reads.clamp(0, requests.slots - 1), writes.clamp(0, requests.slots - 1)
        self.served = (reads == self._reads) & (writes == self._writes)
        """(requests,): false for those that are skipped."""

    def initial(self) -> Tensor:
        """A copy of each request's state, in the pool's dtype. A skipped request gets any slot's."""
        return self._pool.index_select(0, self._reads)

    def offsets(self) -> Tensor:
        """(requests + 1,): rising positions among the tokens of all rows."""
        if self._offsets is None:
            return torch.arange(self._requests.count + 1, device=self._pool.device) * self._requests.tokens
        return self._offsets.long().clamp(0, self._requests.tokens).cummax(0).values

    def owners(self) -> Tensor:
        """The request of each token of all rows: -1 before the first, and their count after the last."""
        tokens = torch.arange(self._requests.rows * self._requests.tokens, device=self._pool.device)
        return torch.searchsorted(self.offsets(), tokens, right=True) - 1

    def finish(self, out: Tensor, result: Tensor, final: Tensor) -> None:
        """Write `result` to `out` and `final` to the pool, but zeros and nothing for skipped requests."""
        kept = self.served
        if self._offsets is not None:
            kept = torch.nn.functional.pad(kept, (0, 1))[self.owners()][None]
        kept = kept.view(*kept.shape, *[1] * (out.ndim - kept.ndim))
        torch.where(kept, result.to(out.dtype), out.new_zeros(()), out=out)
        if self._requests.writes is None:
            return
        # Leaving rows out would need their number on the host. So a skipped request repeats a served one's
        # write; and if none is served, they all write back what one slot already holds.
        source = torch.where(self.served, self._order, self.served.int().argmax())
        slots = self._writes[source]
        self._pool[slots] = torch.where(self.served.any(), final[source].to(self._pool.dtype), self._pool[slots[:1]])
