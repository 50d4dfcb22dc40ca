"""The layers of a Llama. Their weights start out unset, to be filled by `load_state_dict`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from infinishim.compat.infinicore.device import device as Device
from infinishim.compat.infinicore.dtype import dtype as DType
from infinishim.compat.infinicore.nn.functional.layers import embedding, expect_unset, linear, rms_norm
from infinishim.compat.infinicore.nn.functional.rope import RopeAlgo, rope
from infinishim.compat.infinicore.nn.module import Module, Parameter
from infinishim.compat.infinicore.tensor import Tensor, empty, placed
from infinishim.core.expect import expect
from infinishim.kernels.layers import rotary_tables


class Linear(Module):
    """Unlike torch's, it has no bias by default. `alpha` scales the product."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Device | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.alpha = in_features, out_features, 1.0
        self.weight = Parameter(empty([out_features, in_features], dtype=dtype, device=device))
        self.bias = Parameter(empty([out_features], dtype=dtype, device=device)) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, alpha=self.alpha)


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: None = None,
        _freeze: bool = False,
        device: Device | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        expect_unset(padding_idx=padding_idx, max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
        expect_unset(_weight=_weight, _freeze=_freeze)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(empty([num_embeddings, embedding_dim], dtype=dtype, device=device))

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight)


class RMSNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: Device | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        expect(elementwise_affine, "elementwise_affine", elementwise_affine, "True, as in InfiniCore")
        sizes: Any = [normalized_shape] if isinstance(normalized_shape, Integral) else normalized_shape
        self.normalized_shape, self.eps = list(sizes), eps
        self.weight = Parameter(empty(self.normalized_shape, dtype=dtype, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class RoPE(Module):
    """Rotary position embedding, with its tables."""

    def __init__(
        self,
        max_position_embeddings: int,
        rope_theta: float,
        head_dim: int,
        device: Device | None = None,
        dtype: DType | None = None,
        rotary_dim: int | None = None,
        mrope_section: None = None,
        mrope_interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.max_position_embeddings, self.rope_theta, self.head_dim = max_position_embeddings, rope_theta, head_dim
        self.rotary_dim = size = head_dim if rotary_dim is None else rotary_dim
        expect(0 < size <= head_dim and not size % 2, "rotary_dim", size, f"an even number from 2 to {head_dim}")
        expect(mrope_section is None, "mrope_section", mrope_section, "None, as mrope is outside infinishim's scope")
        tables = rotary_tables(max_position_embeddings, size, rope_theta)
        self._sin_table, self._cos_table = (Tensor(table.to(**placed(dtype, device))) for table in tables)

    def forward(
        self, states: Tensor, position_ids: Tensor, *args: Tensor, algo: RopeAlgo = RopeAlgo.GPT_NEOX, out: Any = None
    ) -> Any:
        """`(states, position_ids)` rotates in place, unless `out` is given. `(q, k, positions)` returns a new pair."""
        tables = self._sin_table, self._cos_table
        if not args:
            return rope(states, position_ids, *tables, algo, out=states if out is None else out)
        pairs = zip((states, position_ids), out or (None, None), strict=True)
        return tuple(rope(x, args[0], *tables, algo, out=target) for x, target in pairs)
