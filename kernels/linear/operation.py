"""The descriptions that linear-attention calls are reduced to. All strides are free."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...core.operation import Pool, TritonOperation, do_nothing
from ...core.platform import Platform
from ...core.reasons import Reason
from ...core.specs import TensorSpec
from ...core.views import Runner

NORM_EPSILON = 1e-6
"""Added to the sum of squares when q and k are normalised."""


@dataclass
class Requests:
    """Which tokens and which state slots belong to each request of a call.

    A request with a slot outside the pool is skipped: its outputs are zeros and no state changes. Tokens
    that no request owns get zeros too. A request without tokens hands its state on unchanged.
    """

    rows: int
    tokens: int
    """In each row."""
    state: TensorSpec
    """The pool, with slots along axis 0."""
    offsets: TensorSpec | None
    """Cuts the only row into requests. Without it, each row is one."""
    reads: TensorSpec | None
    """The slot that each request starts from. Without it, request i starts from slot i."""
    writes: TensorSpec | None
    """The slot that takes each request's final state. Without it, final states are dropped."""

    @property
    def count(self) -> int:
        return self.rows if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def slots(self) -> int:
        return self.state.shape[0]


@dataclass
class Stateful(TritonOperation):
    """An operation that carries a state through each request's tokens. `out` is (rows, tokens, ...)."""

    requests: Requests
    out: TensorSpec

    def prepare_trivial(self) -> Runner | None:
        if self.requests.count and self.requests.slots:
            return None
        return lambda args: args[self.out.position].zero_()

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", f"gathers the requests' slots of {self.requests.state.name}")

    def prepare_check(self, thorough: bool) -> Runner:
        from .checks import prepare

        return prepare(self.requests, thorough)

    def pools(self) -> Iterator[Pool]:
        requests = self.requests
        if indices := tuple(filter(None, (requests.reads, requests.writes))):
            yield Pool((requests.state,), indices, leading=0 if requests.reads else requests.count)


@dataclass
class CausalConv(Stateful):
    """A depthwise convolution over each request's state columns and then its tokens.

    x and out are (rows, tokens, C), weight is (C, W) and bias (C,). The pool is (slots, C, W - 1) and holds
    the latest inputs, oldest first.
    """

    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None

    def prepare_torch(self, platform: Platform) -> Runner:
        from .conv import prepare

        return prepare(self)

    def prepare_triton(self, platform: Platform) -> Runner:
        from .conv_kernel import prepare

        return prepare(self, platform)

    def prepare_reference(self, platform: Platform) -> Runner:
        from .reference import prepare_conv

        return prepare_conv(self)


@dataclass
class DeltaRule(Stateful):
    """Per token and value head: `S = exp(g) S;  S += beta (v - S k) kᵀ;  out = S q / sqrt(K)`.

    q and k are (rows, tokens, Hk, K), v and out (rows, tokens, Hv, V), g and beta (rows, tokens, Hv). The
    pool is (slots, Hv, V, K). Value head h uses key head `h // (Hv / Hk)`.
    """

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    g: TensorSpec
    beta: TensorSpec
    normalise: bool
    """Whether q and k are first scaled to unit length."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.q, self.k, self.v, self.g, self.beta)

    @property
    def heads(self) -> int:
        return self.v.shape[2]

    @property
    def group(self) -> int:
        return self.heads // self.k.shape[2]

    @property
    def key_dim(self) -> int:
        return self.k.shape[3]

    @property
    def value_dim(self) -> int:
        return self.v.shape[3]

    def prepare_reference(self, platform: Platform) -> Runner:
        from .reference import prepare_delta_rule

        return prepare_delta_rule(self)


class RecurrentDeltaRule(DeltaRule):
    """The rule for one token of each request."""

    def prepare_torch(self, platform: Platform) -> Runner:
        from .delta import prepare_recurrent

        return prepare_recurrent(self, platform)

    def prepare_triton(self, platform: Platform) -> Runner:
        from .recurrent_kernel import prepare

        return prepare(self, platform)


class ChunkedDeltaRule(DeltaRule):
    """The rule for any number of tokens, a chunk of them at a time."""

    def prepare_torch(self, platform: Platform) -> Runner:
        from .delta import prepare_chunked

        return prepare_chunked(self, platform)

    def prepare_triton(self, platform: Platform) -> Runner:
        from .chunked import prepare

        return prepare(self, platform)

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield from super().torch_costs(platform)
        if self.requests.offsets is not None and platform.is_accelerator:
            yield Reason("host-sync", f"reads {self.requests.offsets.name} on the host")


@dataclass
class Gating(TritonOperation):
    """`g = -exp(a_log) softplus(a + dt_bias)` and `beta = sigmoid(b)`.

    a, b, g and beta are (rows, tokens, Hv); a_log and dt_bias are (Hv,).
    """

    a_log: TensorSpec
    a: TensorSpec
    b: TensorSpec
    dt_bias: TensorSpec
    sharpness: float
    """The softplus is `log(1 + exp(sharpness x)) / sharpness`."""
    threshold: float
    """Where `sharpness x` is above it, the softplus is x."""
    g: TensorSpec
    beta: TensorSpec

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.a_log, self.a, self.b, self.dt_bias, self.g, self.beta)

    def prepare_torch(self, platform: Platform) -> Runner:
        from .gating import prepare

        return prepare(self)

    def prepare_triton(self, platform: Platform) -> Runner:
        from .gating_kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.a.numel else do_nothing

    def prepare_reference(self, platform: Platform) -> Runner:
        from .reference import prepare_gating

        return prepare_gating(self)
