import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    # Read when a kernel is defined, so it must be set before any test imports one.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def _boolean_constants():
    """Triton 3.3's interpreter lacks the type of a boolean constant, which its compiler has."""
    if importlib.util.find_spec("triton"):
        import triton.language as tl
        from triton.runtime.interpreter import InterpreterBuilder

        if not hasattr(InterpreterBuilder, "get_int1_ty"):
            InterpreterBuilder.get_int1_ty = lambda self: tl.int1


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Some tests take gigabytes, which torch would keep from the other workers."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def fresh_router():
    """No kept plans, known sites, loaded providers or past warnings, before the test and after it."""
    from support.routes import forget_everything

    forget_everything()
    yield
    forget_everything()


@pytest.fixture
def ledger(tmp_path, fresh_router):
    """Counts from zero into a folder. Calling it returns the records so far."""
    from infinishim.routing.ledger.counting import LEDGER

    with LEDGER.recording(tmp_path / "ledger"):
        yield LEDGER.records
