"""The checks that contracts are written in. Each error names the argument, what was seen and what is needed."""

from collections.abc import Sequence

from infinishim.core.errors import InvalidCallError
from infinishim.core.specs import TensorSpec

MODEL_DTYPES = ("float16", "bfloat16", "float32")
CODED_DTYPES = ("float8_e4m3fn", "int8")
"""Those of a cache that stands for its contents times a scale."""
INDEX_DTYPES = ("int32", "int64", "uint32")


def either(options: Sequence[object]) -> str:
    """Such as "a, b or c"."""
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def expect(holds: object, name: str, seen: object, needed: str) -> None:
    if not holds:
        raise InvalidCallError(f"{name} is {seen}; needs {needed}")


def expect_dtype(allowed: Sequence[str], *specs: TensorSpec | None) -> None:
    for spec in specs:
        if spec is not None and spec.dtype not in allowed:
            raise InvalidCallError(f"{spec.name} is {spec.dtype}; needs {either(allowed)}")


def expect_one_dtype(allowed: Sequence[str], first: TensorSpec, *others: TensorSpec | None) -> None:
    expect_dtype(allowed, first)
    for spec in others:
        if spec is not None and spec.dtype != first.dtype:
            raise InvalidCallError(f"{spec.name} is {spec.dtype}; needs {first.name}'s {first.dtype}")


def expect_writable(*specs: TensorSpec | None) -> None:
    """No axis may be a broadcast, whose elements would all land on one address."""
    for spec in specs:
        if spec is not None and 0 in spec.strides and spec.numel:
            for size, stride in zip(spec.shape, spec.strides, strict=True):
                if size > 1 and not stride:
                    raise InvalidCallError(
                        f"{spec.name} has an axis of size {size} and stride 0; needs memory for each element"
                    )


def expect_together(**pair: object) -> None:
    """Both of two optional arguments, or neither."""
    (first, one), (second, other) = pair.items()
    if (one is None) != (other is None):
        given, missing = (first, second) if other is None else (second, first)
        raise InvalidCallError(f"{missing} is None but {given} is given; needs both or neither")


class Sizes:
    """Matches shapes to named axes. The first tensor to name an axis fixes its size for the rest."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, str]] = {}

    def __getitem__(self, axis: str) -> int:
        return self._known[axis][0]

    def match(self, spec: TensorSpec | None, axes: str) -> None:
        """`axes` is such as "batch heads head_dim". "batch+1" is one longer than "batch"; "1" is just that."""
        if spec is None:
            return
        names = axes.split()
        if len(names) != len(spec.shape):
            raise InvalidCallError(f"{spec.name} has shape {spec.shape}; needs {len(names)}-D ({', '.join(names)})")
        for name, size in zip(names, spec.shape, strict=True):
            axis, extra = (name[:-2], 1) if name.endswith("+1") else (name, 0)
            if axis.isdigit():
                needed, source = int(axis), ""
            else:
                needed, source = self._known.setdefault(axis, (max(size - extra, 0), spec.name))
            if size != needed + extra:
                why = f", as {axis} is {needed} in {source}" if source not in ("", spec.name) else ""
                raise InvalidCallError(
                    f"{spec.name} has shape {spec.shape} for ({', '.join(names)}); "
                    f"needs {needed + extra} in place of {size}{why}"
                )
