"""Each vendor's limits on a Triton launch, as data. Needs neither torch nor Triton."""

from typing import NamedTuple

from infinishim.core.platform import Platform


class Profile(NamedTuple):
    """What the kernels may ask of a vendor's devices and of its build of Triton."""

    warp_size: int
    max_threads: int
    """The most threads in one program of any kernel."""
    cache_write_threads: int
    """The most threads in one program of the cache write."""
    max_grid: tuple[int, int, int]
    max_stages: int
    """The deepest software pipeline."""
    portable: bool
    """Whether kernels must keep to the language of Triton 3.1, without inline PTX."""

    def warps(self, threads: int) -> int:
        """The `num_warps` that gives a program about `threads` threads."""
        return max(1, min(threads, self.max_threads) // self.warp_size)


NVIDIA = Profile(
    warp_size=32,
    max_threads=1024,
    cache_write_threads=256,
    max_grid=(2**31 - 1, 65535, 65535),
    max_stages=8,
    portable=False,
)
ILUVATAR = NVIDIA._replace(warp_size=64, cache_write_threads=128, max_stages=2, portable=True)
_OTHER = NVIDIA._replace(portable=True)


def profile_of(platform: Platform) -> Profile:
    """The limits on `platform`. Triton's interpreter has NVIDIA's sizes and the portable language."""
    return {"nvidia": NVIDIA, "iluvatar": ILUVATAR}.get(platform.vendor, _OTHER)
