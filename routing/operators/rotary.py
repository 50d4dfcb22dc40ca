"""Rotary embedding. Both routes run one kernel, so staying on legacy costs no speed."""

from infinishim.canonical.contracts import rotary as canonical
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.legacy.contracts import rotary as legacy
from infinishim.routing.route import Route

_TWO_TABLES = Reason(
    "rotary-tables",
    "sin_table and cos_table are separate arguments; needs one table with the cosines first",
    "join each row of cos_table and then of sin_table once, and call rotary_embedding with the opposite is_neox",
)


def _obstacles(
    input: TensorSpec, pos_ids: TensorSpec, sin: TensorSpec, cos: TensorSpec, is_neox: bool, out: TensorSpec
) -> list[Reason]:
    """Never empty: only addresses, which a description lacks, could show two tables to be halves of one."""
    reasons = [_TWO_TABLES]

    def note(code: str, seen: str, needed: str, remedy: str) -> None:
        reasons.append(Reason(code, f"{seen}; needs {needed}", remedy))

    if pos_ids.dtype != "int64":
        note("index-dtype", f"pos_ids is {pos_ids.dtype}", "int64", "build the positions as int64")
    if input.ndim == 4 and pos_ids.numel != input.shape[0] * input.shape[1]:
        note("shared-positions", "pos_ids is shared by the batch", "one per token", "repeat it for each sequence")
    if (input.strides, input.misalignment) != (out.strides, out.misalignment):
        note("in-place", f"out is not {input.name}", "to rotate in place", "copy to out first, and rotate that")
    if input.dtype == "float64":
        note("dtype", f"{input.name} is float64", "float16, bfloat16 or float32", "rotate in float32")
    return reasons


ROTARY_EMBEDDING_INFINILM = Route("infini.ops.rotary_embedding_infinilm", legacy.rotary_embedding, _obstacles)
ROTARY_EMBEDDING = Route("infini.ops.rotary_embedding", canonical.rotary_embedding, indices=(0, 1))
CORE_ROPE = Route("infinicore.nn.functional.rope", legacy.rotary_embedding, _obstacles, renamed={"input": "x"})
