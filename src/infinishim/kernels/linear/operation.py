"""Linear attention, joined to its implementations. Each is imported on first need, as Triton may be absent."""

from collections.abc import Iterator

from infinishim.core.operation import Pool, TritonOperation, do_nothing
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.linear.problem import ConvProblem, DeltaProblem, GatingProblem, StatefulProblem


class Stateful(StatefulProblem, TritonOperation):
    def prepare_trivial(self) -> Runner | None:
        if self.requests.count and self.requests.slots:
            return None
        return lambda args: args[self.out.position].zero_()

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", f"gathers the requests' slots of {self.requests.state.name}")

    def prepare_check(self, thorough: bool) -> Runner:
        from infinishim.kernels.linear.value_checks import prepare

        return prepare(self.requests, thorough)

    def pools(self) -> Iterator[Pool]:
        requests = self.requests
        if indices := tuple(filter(None, (requests.reads, requests.writes))):
            yield Pool((requests.state,), indices, leading=0 if requests.reads else requests.count)


class CausalConv(ConvProblem, Stateful):
    def prepare_torch(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.conv import prepare

        return prepare(self)

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.conv_kernel import prepare

        return prepare(self, platform)

    def prepare_reference(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.reference import prepare_conv

        return prepare_conv(self)


class DeltaRule(DeltaProblem, Stateful):
    def prepare_reference(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.reference import prepare_delta_rule

        return prepare_delta_rule(self)


class RecurrentDeltaRule(DeltaRule):
    """The rule for one token of each request."""

    def prepare_torch(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.delta import prepare_recurrent

        return prepare_recurrent(self, platform)

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.recurrent_kernel import prepare

        return prepare(self, platform)


class ChunkedDeltaRule(DeltaRule):
    """The rule for any number of tokens, a chunk of them at a time."""

    def prepare_torch(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.delta import prepare_chunked

        return prepare_chunked(self, platform)

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.chunked import prepare

        return prepare(self, platform)

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield from super().torch_costs(platform)
        if self.requests.offsets is not None and platform.is_accelerator:
            yield Reason("host-sync", f"reads {self.requests.offsets.name} on the host")


class Gating(GatingProblem, TritonOperation):
    def prepare_torch(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.gating import prepare

        return prepare(self)

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.gating_kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.a.numel else do_nothing

    def prepare_reference(self, platform: Platform) -> Runner:
        from infinishim.kernels.linear.reference import prepare_gating

        return prepare_gating(self)
