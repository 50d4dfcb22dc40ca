"""The write to a dense cache, in torch and through its kernel."""

from collections.abc import Iterator

import torch

from infinishim.core.operation import TritonOperation, Window, do_nothing
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.index_range import prepare_range_check
from infinishim.kernels.kv_caching.problem import DenseWriteProblem


class DenseWrite(DenseWriteProblem, TritonOperation):
    """See `DenseWriteProblem` for its fields and their meaning."""

    def prepare_torch(self, platform: Platform) -> Runner:
        tensors = viewer(self.k, self.v, self.starts, self.k_cache, self.v_cache)

        def run(args: Arguments) -> None:
            k, v, starts, k_cache, v_cache = tensors(args)
            starts = starts.long()[:, None]
            seq = torch.arange(len(k), device=k.device)[:, None]
            # A window that lies inside the cache is rewritten whole, so nothing is counted on the host.
            places = starts.clamp(0, self.capacity - self.tokens) + torch.arange(self.tokens, device=k.device)
            tokens = (places - starts).clamp(0, self.tokens - 1)
            is_new = (starts + tokens == places)[..., None, None]
            for new, cache in ((k, k_cache), (v, v_cache)):
                cache[seq, :, places] = torch.where(is_new, new[seq, :, tokens], cache[seq, :, places])

        return run

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.kv_caching.kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.k.numel or self.v.numel else do_nothing

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", "gathers the new tokens before it writes them")

    def prepare_check(self, thorough: bool) -> Runner:
        meaning = f"so that {self.tokens} new tokens fit a cache of {self.capacity}"
        return prepare_range_check(self.starts, self.capacity - self.tokens, meaning)

    def pools(self) -> Iterator[Window]:
        yield Window((self.k_cache, self.v_cache), self.starts, self.tokens)
