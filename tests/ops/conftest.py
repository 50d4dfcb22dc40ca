import pytest

from infinishim.compat.infini import ops
from infinishim.core.platform import Platform
from infinishim.routing import policy


def _clear_caches():
    for name in dir(ops):
        if hasattr(getattr(ops, name), "clear_cache"):
            getattr(ops, name).clear_cache()


@pytest.fixture(params=["torch", "triton"])
def either_kernel(request, monkeypatch):
    """Runs a test on plain torch and on the Triton kernels, whichever route its calls take."""
    on_triton = request.param == "triton"
    monkeypatch.setattr(Platform, "prefers_triton", on_triton)
    _clear_caches()
    with policy(providers=["native" if on_triton else "sdpa"]):
        yield
    _clear_caches()
