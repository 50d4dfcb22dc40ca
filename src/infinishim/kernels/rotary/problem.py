"""The one description that both forms of rotary embedding are reduced to."""

from dataclasses import dataclass

from infinishim.core.specs import TensorSpec


@dataclass
class RotaryProblem:
    """`(x, y)` becomes `(x cos - y sin, x sin + y cos)`, in float32 or wider, rounded once.

    Only dims `offset` to `offset + 2 * pairs` of each head are written. All strides are free. A position
    outside the tables takes their nearest row.
    """

    x: TensorSpec
    """(batch, tokens, heads, head_dim), as are `out`, which may be the same view, and `key`."""
    out: TensorSpec
    positions: TensorSpec
    """(batch, tokens) of any integer dtype."""
    cos: TensorSpec
    """One row per position; the cosines are its first `pairs` columns."""
    sin: TensorSpec
    """The sines are its last `pairs` columns, so one table can serve as both."""
    pairs: int
    interleaved: bool
    """Whether pair `i` is dims `(2i, 2i + 1)` rather than `(i, i + pairs)`."""
    key: TensorSpec | None = None
    """More heads, turned in place."""
    offset: int = 0
    inverse: bool = False
