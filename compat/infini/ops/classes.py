"""The class that upstream gives each operator beside its function."""

from collections.abc import Callable
from typing import Any, ClassVar

from infinishim.routing.catalogue import Entry
from infinishim.routing.explaining import explain
from infinishim.routing.operators import route_named

_DEVICES = (
    "cpu", "cuda", "mlu", "npu", "musa", "nvidia", "metax", "iluvatar", "hygon", "moore", "cambricon", "ascend",
)  # fmt: skip

# Listed are the indices under which upstream serves an operator's whole contract. Callers know the limits of
# its others, such as ATen's varlen having no block table, and would hold back on seeing them.
_LISTED = {"flash_attn_with_kvcache": (16,), "flash_attn_varlen_func": (16,), "rotary_embedding": (0, 1)}


class Operator:
    """Building one validates the function's arguments and computes nothing. Calling it runs the function."""

    _entry: ClassVar[Entry]
    _function: ClassVar[Callable[..., None]]

    def __init__(self, *args: Any) -> None:
        explain(type(self)._function, *args)

    def __call__(self, *args: Any) -> None:
        type(self)._function(*args)

    @classmethod
    def active_implementation_indices(cls, device: str) -> list[int]:
        """Values for `implementation_index` on a torch device type or a platform; none for any other name."""
        if not isinstance(device, str) or device not in _DEVICES:
            return []
        listed = _LISTED.get(cls._entry.name, (0,))
        # Iluvatar links no FlashAttention: there the shared native kernels are implementation 0.
        return [0] if device == "iluvatar" and 16 in listed else list(listed)

    @classmethod
    def clear_cache(cls) -> None:
        """Forget this operator's plans."""
        route_named(cls._entry.qualified).dispatcher.clear_cache()


def operator_class(entry: Entry, function: Callable[..., None]) -> type[Operator]:
    members = {"_entry": entry, "_function": function, "__doc__": function.__doc__, "__module__": __package__}
    return type(entry.class_name, (Operator,), members)
