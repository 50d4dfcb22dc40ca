"""Legacy rotary embedding."""

from infinishim.core.expect import Sizes, expect
from infinishim.core.signature import Input, OutputOrInput
from infinishim.kernels.rotary import Rotary


def rotary_embedding(
    input: Input, pos_ids: Input, sin_table: Input, cos_table: Input, is_neox: bool, out: OutputOrInput
) -> Rotary:
    """`is_neox` pairs neighbouring dims here, the opposite of what it means everywhere else."""
    sizes = Sizes()
    axes = "batch tokens heads head_dim" if input.ndim > 3 else "tokens heads head_dim"
    sizes.match(input, axes)
    sizes.match(out, axes)
    sizes.match(sin_table, "positions pairs")
    sizes.match(cos_table, "positions pairs")
    fits = sizes["head_dim"] == 2 * sizes["pairs"]
    expect(fits, f"the head size of {input.name}", sizes["head_dim"], f"twice the tables' {sizes['pairs']} columns")
    if input.ndim == 3:
        input, out = input.unsqueeze(0), out.unsqueeze(0)
    batch, tokens = input.shape[:2]
    fits = pos_ids.shape in ((tokens,), (1, tokens), (batch, tokens))
    expect(fits, "the shape of pos_ids", pos_ids.shape, f"{(tokens,)} or {(batch, tokens)}")
    if pos_ids.shape != (batch, tokens):
        pos_ids = pos_ids.as_strided((batch, tokens), (0, pos_ids.strides[-1]))
    return Rotary(input, out, pos_ids, cos_table, sin_table, sizes["pairs"], interleaved=is_neox).validated()
