"""Which provider gets a call that several would take, and what follows when they refuse it at run time."""

import json
from types import SimpleNamespace

import pytest
import torch

from infinishim.canonical.providers import Attention, Implementation, Platform, Provider, registry
from infinishim.compat.infini import ops
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.reasons import Reason
from infinishim.dispatch import arguments
from infinishim.routing import explain, policy
from infinishim.routing.operators import route_named
from support import plugins
from support.flash_simulator import install_fa4
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, run

pytestmark = pytest.mark.usefixtures("fresh_router")

ACCELERATOR = Platform("other", "xpu")


@pytest.fixture
def accelerator(monkeypatch):
    """Tensors seem to be on a device that no built-in provider serves but plain torch."""
    monkeypatch.setattr(arguments, "platform_of", lambda device: ACCELERATOR)


def offer(monkeypatch, **costs):
    """Plugins for that device, in this order, each with the code of what it costs, or None."""

    def point(name, code):
        rules = [lambda op, platform: [Reason(code, "costs time")]] if code else []
        provider = Provider(name, "", {Attention: Implementation(print, costs=rules)}, ACCELERATOR, verified="a test")
        return SimpleNamespace(name=name, value=name, load=lambda: provider)

    monkeypatch.setattr(registry, "entry_points", lambda group: [point(*each) for each in costs.items()])
    registry.forget()


@pytest.mark.parametrize("cost", ["copy", "host-sync"])
def test_provider_with_a_cost_waits_behind_one_without_unless_it_is_named(cost, accelerator, monkeypatch):
    offer(monkeypatch, first=cost, second=None)
    call = decode_call(Batch([1], [9]))
    assert explain(*call).provider == "second"
    with policy(providers=["first", "second"]):
        decision = explain(*call)
    assert (decision.provider, [each.code for each in decision.costs]) == ("first", [cost])


def test_first_provider_is_chosen_if_all_have_a_cost(accelerator, monkeypatch):
    offer(monkeypatch, first="copy", second="copy")
    assert explain(*decode_call(Batch([1], [9]))).provider == "first"


def test_plain_torch_waits_behind_upstreams_kernel_on_an_accelerator_unless_it_is_named(accelerator):
    route, call = route_named("infini.ops.paged_attention_infinilm"), decode_call(Batch([1], [9]))
    route.fall_back_on(SimpleNamespace(accepts=lambda call: True))
    try:
        unnamed = explain(*call)
        with policy(providers=["sdpa"]):
            named = explain(*call)
    finally:
        route.fall_back_on(None)
    assert unnamed.upstream and [reason.code for reason in unnamed.refusals["sdpa"]] == ["last-resort"]
    assert (named.provider, named.upstream) == ("sdpa", False)


def long_prefill(pages):
    """Four sequences of 512 queries, whose tables have room for 8,192 keys, over a pool of so many pages."""
    q, cache = torch.empty(2048, 1, 16).half(), torch.empty(pages, 1, 256, 16).half()
    table, lens, offsets = (torch.zeros(shape, dtype=torch.int32) for shape in ((4, 32), 4, 5))
    return ops.paged_attention_prefill_infinilm, q, cache, cache, table, lens, offsets, None, 1.0, q


def test_order_tuned_for_long_prefills_outranks_the_built_in_one_unless_the_pool_is_small(monkeypatch, tmp_path):
    install_fa4(monkeypatch)
    orders, path = {"nvidia-9.0": {"prefill-long": ["fa4"]}}, tmp_path / "tuning.json"
    path.write_text(json.dumps({"format": "infinishim-tuning", "version": 1, "orders": orders}))
    assert explain(*long_prefill(128)).provider == "native"
    with policy(tuning=path):
        assert [explain(*long_prefill(pages)).provider for pages in (128, 127)] == ["fa4", "native"]


def test_providers_that_refuse_at_run_time_are_tried_once_each_and_count_no_call(ledger, monkeypatch):
    tried = []

    def refusing(name):
        def refuse(args):
            assert name not in tried
            tried.append(name)
            raise ProviderRefusedError("this build lacks the kernel")

        return lambda op, platform: refuse

    for name in ("first", "second"):
        plugins.register(monkeypatch, name, refusing(name))
    batch = Batch([1], [9])
    with policy(providers=["first", "second", "sdpa"]), pytest.warns(RuntimeWarning, match="lacks the kernel"):
        for _ in range(3):
            assert_matches(run(*decode_call(batch)), batch.expected())
    assert tried == ["first", "second"]
    assert [(record.decision.provider, record.figures.calls) for record in ledger()] == [("sdpa", 3)]
