"""Attention, joined to its implementations. Each is imported on first need, as Triton may be absent."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from infinishim.core.operation import Pool, TritonOperation, do_nothing
from infinishim.core.platform import Platform
from infinishim.core.policy import Policy
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.attention.problem import AttentionProblem

OPTIONS = (
    "window_left",
    "window_right",
    "softcap",
    "alibi",
    "lse",
    "batch_idx",
    "leftpad",
    "k_new",
    "cos",
    "sinks",
    "k_scale",
    "batch_invariant",
)
"""Those that both the torch implementation and the Triton kernels honour."""


class Attention(AttentionProblem, TritonOperation):
    """See `AttentionProblem` for its fields and their meaning."""

    def under(self, policy: Policy) -> "Attention":
        return replace(self, batch_invariant=True) if policy.batch_invariant else self

    def prepare_torch(self, platform: Platform) -> Runner:
        from infinishim.kernels.attention.chunked import prepare

        return prepare(self, platform)

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.attention.select import prepare

        return prepare(self, platform)

    def triton_notes(self, platform: Platform) -> Iterable[Reason]:
        from infinishim.kernels.attention.select import notes

        return notes(self, platform)

    def prepare_trivial(self) -> Runner | None:
        if not self.out.numel:
            return do_nothing
        if self.k.numel and self.capacity and self.batch:
            return None
        outputs = viewer(self.out, self.lse)

        def see_no_keys(args: Arguments) -> None:
            out, lse = outputs(args)
            out.zero_()
            if lse is not None:
                lse.fill_(float("inf"))

        return see_no_keys

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        if self.table is not None:
            yield Reason("copy", "gathers the pages in use, a chunk at a time")
        else:
            yield Reason("copy", "computes a tile at a time in temporaries")
        if platform.is_accelerator and self.indices:
            yield Reason("host-sync", "reads the lengths on the host")

    def prepare_check(self, thorough: bool) -> Runner:
        from infinishim.kernels.attention.value_checks import prepare

        return prepare(self, thorough)

    def prepare_reference(self, platform: Platform) -> Runner:
        from infinishim.kernels.attention.reference import prepare

        return prepare(self, platform)

    def pools(self) -> Iterator[Pool]:
        from infinishim.kernels.attention.lengths import pages_followed, spans

        def reach(args: Arguments) -> int:
            return max([1, *(span.end for span in spans(self, args))])

        if self.table is not None:
            yield Pool((self.k, self.v), (self.table,), followed=lambda args: pages_followed(self, args))
        elif self.batch_idx is not None:
            yield Pool((self.k, self.v), (self.batch_idx,), reach=reach)
        elif self.cu_k is None:
            yield Pool((self.k, self.v), (), leading=self.batch, reach=reach)
