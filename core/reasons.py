"""Why a call cannot go somewhere."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """One objection to a call.

    Attributes:
        code: Stable and countable, such as "block-size".
        message: What was seen and what is needed.
        remedy: What to change.
    """

    code: str
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"
