"""The value check for an index tensor whose entries all have one range."""

from infinishim.core.errors import InvalidCallError
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner


def prepare_range_check(spec: TensorSpec, largest: int, meaning: str) -> Runner:
    """Raises for the first entry outside 0 to `largest`, under the index that the caller knows it by."""

    def check(args: Arguments) -> None:
        given = args[spec.position]
        values = given.long()
        outside = (values < 0) | (values > largest)
        if outside.any():
            where = outside.nonzero()[0].tolist()
            raise InvalidCallError(
                f"{spec.name}{where} is {given[tuple(where)].item()}; needs 0 to {largest}, {meaning}"
            )

    return check
