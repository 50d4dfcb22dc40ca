"""FlashAttention 2 and 3 can be built with features left out, which shows only when a call needs one."""

from collections.abc import Callable
from typing import Any

from ...core.errors import ProviderRefusedError


def refusing_if_compiled_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its complaint about a missing feature, made before any launch, turned into a refusal."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if "build does not support" in str(error):
                raise ProviderRefusedError(str(error).splitlines()[0]) from error
            raise

    return call
