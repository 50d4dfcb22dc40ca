"""The descriptions that linear-attention calls are reduced to. All strides are free."""

from dataclasses import dataclass

from infinishim.core.specs import TensorSpec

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
class StatefulProblem:
    """An operation that carries a state through each request's tokens. `out` is (rows, tokens, ...)."""

    requests: Requests
    out: TensorSpec


@dataclass
class ConvProblem(StatefulProblem):
    """A depthwise convolution over each request's state columns and then its tokens.

    x and out are (rows, tokens, C), weight is (C, W) and bias (C,). The pool is (slots, C, W - 1) and holds
    the latest inputs, oldest first.
    """

    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None


@dataclass
class DeltaProblem(StatefulProblem):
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


@dataclass
class GatingProblem:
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
