import pytest
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder


@pytest.fixture(autouse=True)
def _boolean_constants(monkeypatch):
    """Triton 3.3's interpreter lacks the type of a boolean constant, which its compiler has."""
    if not hasattr(InterpreterBuilder, "get_int1_ty"):
        monkeypatch.setattr(InterpreterBuilder, "get_int1_ty", lambda self: tl.int1, raising=False)
