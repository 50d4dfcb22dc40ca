"""Hand a call to upstream's function."""

import operator
from collections.abc import Callable
from typing import Any

from infinishim.canonical.providers.infiniops.call import Derived, OpsCall
from infinishim.canonical.providers.infiniops.library import Kernel
from infinishim.core.call import LiveValue
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.expect import expect
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.stream_handles import handle_reader


def seed_bits(seed: int) -> int:
    """A seed of 64 bits, signed or not, as unsigned."""
    expect(-(2**63) <= seed < 2**64, "seed", seed, "an integer of 64 bits")
    return seed % 2**64


def _signed_seed(seed: int | None) -> int | None:
    return None if seed is None else (seed_bits(seed) + 2**63) % 2**64 - 2**63


def checked_offset(offset: int | None) -> int:
    offset = offset or 0
    expect(0 <= offset < 2**63, "offset", offset, "0 to 2**63 - 1")
    return offset


_LIVE: dict[str, Callable[[Any], Any]] = {"seed": _signed_seed, "offset": checked_offset, "value": float}
"""Rules cannot see these values, and upstream aborts on some."""


def _reader(argument: TensorSpec | LiveValue | Derived) -> Callable[[Arguments], Any]:
    if isinstance(argument, Derived):
        return argument.make
    position = argument.position
    if isinstance(argument, LiveValue):
        convert = _LIVE[argument.name]
        return lambda args: convert(args[position])
    if argument.is_view:
        shape, strides = argument.shape, argument.strides
        return lambda args: args[position].as_strided(shape, strides)
    return operator.itemgetter(position)


def prepare(call: OpsCall, kernel: Kernel) -> Runner:
    function, options = kernel
    constants = list(call.arguments)
    readers = [
        (at, _reader(each)) for at, each in enumerate(constants) if isinstance(each, TensorSpec | LiveValue | Derived)
    ]
    stream = handle_reader(constants[0].device)

    def run(args: Arguments) -> None:
        values = constants.copy()
        for at, read in readers:
            values[at] = read(args)
        try:
            if stream is None:  # the bindings are slower with any keyword
                function(*values, **options)
            else:
                function(*values, stream=stream(), **options)
        except TypeError as error:  # no overload matched, so nothing has run
            raise ProviderRefusedError(f"the installed {call.name} has another signature") from error

    return run
