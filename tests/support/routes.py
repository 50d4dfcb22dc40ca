"""Make the legacy attention calls on a `Batch`, and pin down the route that they take."""

import pytest
import torch

from infinishim.canonical.providers import registry
from infinishim.compat.infini import ops
from infinishim.dispatch import dispatcher as dispatch
from infinishim.routing import policy, sites

from . import DEVICE


def decode_call(batch):
    args = batch.q, batch.k_cache, batch.v_cache, batch.table, batch.lens, batch.slopes, batch.scale, batch.out
    return ops.paged_attention_infinilm, *args


def prefill_call(batch):
    _, *args = decode_call(batch)
    return ops.paged_attention_prefill_infinilm, *args[:5], batch.cu_q, *args[5:]


def run(function, *args):
    function(*args)
    return args[-1]


def only(route):
    """A policy under which a call takes this provider, or "legacy", or raises."""
    if route == "legacy":
        return policy(providers=[])
    if problem := registry.status(route).problem:
        pytest.skip(problem)
    return policy(providers=[route], fallback=False)


OURS = ["sdpa", "native", "legacy"]
FLASH = [pytest.param(name, marks=pytest.mark.gpu) for name in ("fa2", "fa4")]
EVERYWHERE = {"device": DEVICE, "page_size": 256}
"""`Batch` options that every provider accepts."""


def indices(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def forget_everything():
    from infinishim import canonical
    from infinishim.routing.ledger.counting import LEDGER
    from infinishim.routing.route import ROUTES

    for dispatcher in (
        *(route.dispatcher for route in ROUTES.values()),
        canonical.attention._KVCACHE,
        canonical.attention._VARLEN,
        canonical.attention._WRITE,
    ):
        dispatcher.clear_cache()
    LEDGER._sites.clear()  # a site has room for only so many layouts
    registry.forget()
    dispatch._reported.clear()
    sites._warned.clear()
