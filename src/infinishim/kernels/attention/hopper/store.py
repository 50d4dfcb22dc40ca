"""Write a team's finished rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.kernels.attention.common import sinks_of, softmax_end
from infinishim.kernels.attention.hopper.layouts import ROWS, UNIT, copy_layout, sector_layout
from infinishim.kernels.attention.hopper.shared import Plan, places, team_rows
from infinishim.kernels.attention.hopper.softmax import per_row
from infinishim.kernels.attention.pieces import row_at


@gluon.jit
def store(
    acc: gl.tensor, top: gl.tensor, total: gl.tensor, plan: Plan, out: gl.tuple, lse: gl.tuple, sinks: gl.tuple,
    v_scales: gl.tuple, piece_rows: gl.tensor, buffer: gl.shared_memory_descriptor,
    TEAM: gl.constexpr, GROUP: gl.constexpr, HEADS: gl.constexpr, DV: gl.constexpr, WHOLE: gl.constexpr,
) -> None:  # fmt: skip
    """A whole sequence's rows go to `out` and `lse`, and those of a piece to scratch, unless all are `WHOLE`.

    Passing through a `buffer` lets each thread write 16 bytes at a time, but takes more registers.
    """
    rows = team_rows(plan, TEAM, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    heads, real = plan.kv_head * GROUP + rows % GROUP, rows < plan.queries * GROUP
    sink = None
    if sinks[0] is not None:
        sink = sinks_of(sinks[0], sinks[1], heads, real & (plan.piece == 0))
    if v_scales[0] is not None:
        acc *= gl.load(v_scales[0] + plan.kv_head * v_scales[1])
    acc, log_sum = softmax_end(acc, per_row(top, acc), per_row(gl.sum(total, 1), acc), sink)
    if not WHOLE and plan.stored >= 0:
        starts = row_at(piece_rows, (plan.stored + rows // GROUP).to(gl.int64) * HEADS + heads, DV)
        dims = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
        gl.store(gl.multiple_of(starts[:, None] + dims, [16, 16]), acc, mask=real[:, None] & (dims < DV))
        gl.store(starts + DV, log_sum, mask=real)
    else:
        direct: gl.constexpr = acc.type.layout if acc.shape[0] < ROWS else sector_layout(acc.shape[1])
        layout: gl.constexpr = direct if buffer is None else copy_layout(1, acc.shape[1])
        offsets, wanted = places(plan, team_rows(plan, TEAM, acc.shape[0], gl.SliceLayout(1, layout)), out[1:], GROUP)
        columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, layout))[None, :]
        pointers = gl.multiple_of(out[0] + offsets.to(gl.int64)[:, None] * UNIT + columns, [16, 16])
        if buffer is None:
            results = gl.convert_layout(acc.to(out[0].dtype.element_ty), layout)
        else:
            buffer.store(acc.to(buffer.dtype))
            results = buffer.load(layout)
        gl.store(pointers, results, mask=wanted[:, None] & (columns < DV))
        if lse[0] is not None:
            gl.store(lse[0] + places(plan, rows, lse[1:], GROUP)[0], log_sum, mask=real)
