"""Devices."""

import torch


class device:
    """A device, named as torch names it: `device("cuda", 1)` or `device("cuda:1")`. The index defaults to 0."""

    type: str
    index: int

    def __init__(self, type: "str | device | torch.device | None" = "cpu", index: int | None = None) -> None:
        number: int | None
        if isinstance(type, device | torch.device):
            kind, number = type.type, type.index
        elif isinstance(type, str) or type is None:
            kind, colon, digits = (type or "cpu").partition(":")
            if colon and (index is not None or not digits.isdecimal()):
                raise ValueError(f"device is {type!r} with index {index!r}; needs one index, as in 'cuda:0'")
            number = int(digits) if colon else None
        else:
            raise TypeError(f"device is {type!r}; needs an infinicore.device or a name such as 'cuda'")
        self.type = kind
        self.index = (number or 0) if index is None else index

    @property
    def _underlying(self) -> torch.device:
        return torch.device("cpu") if self.type == "cpu" else torch.device(self.type, self.index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, device):
            return NotImplemented
        return (self.type, self.index) == (other.type, other.index)

    def __repr__(self) -> str:
        return f"device(type={self.type!r}, index={self.index})"

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"
