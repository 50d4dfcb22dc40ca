"""Turn pairs of each head's values by the angles of their token's position."""

from infinishim.kernels.rotary.operation import Rotary

__all__ = ["Rotary"]
