"""No provider can ignore an option."""

import dataclasses

import pytest

from infinishim.canonical.providers import Attention
from infinishim.canonical.selection import select
from infinishim.canonical.targets import target_named, target_names
from infinishim.core.options import unsupported
from infinishim.core.policy import Policy
from infinishim.routing import policy
from infinishim.routing.operators.attention import PAGED_ATTENTION, PAGED_CACHING
from support import plugins
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, indices, run


def decode():
    return PAGED_ATTENTION.operator.describe(decode_call(Batch([1], [9], page_size=256, token_major=True))[1:])[1]


def cache_write():
    batch = Batch([1], [9])
    args = batch.keys[0][:1], batch.values[0][:1], indices(0).long().cpu(), batch.k_cache, batch.v_cache
    return PAGED_CACHING.operator.describe(args)[1]


def with_new_field(operation, value):
    kind = dataclasses.make_dataclass("Later", [("temperature", float, 1.0)], bases=(type(operation),))
    return kind(**vars(operation), temperature=value)


def refusals(operation, target):
    settings = Policy().but(as_if=target, finite_cache=True)
    return select(operation, target_named(target).platform, settings, {}).refusals.get(target, ())


@pytest.mark.parametrize("make", [decode, cache_write])
def test_every_provider_objects_to_a_new_field_once_it_is_used(make):
    operation = make()
    serving = [name for name in target_names() if target_named(name).implementation_of(operation)]
    assert {"native", "sdpa", "infiniops", "iluvatar"} <= set(serving)
    for name in serving:
        assert refusals(with_new_field(operation, 1.0), name) == refusals(operation, name)
        assert refusals(with_new_field(operation, 0.5), name) == (
            *refusals(operation, name),
            unsupported("temperature"),
        )


def test_plugin_that_names_no_options_keeps_those_of_the_first_release_and_gets_no_other(fresh_router, monkeypatch):
    plugins.register(monkeypatch, "released", Attention.prepare_torch)
    batch = Batch([1], [9], alibi=True)
    with policy(providers=["released"], fallback=False):
        assert_matches(run(*decode_call(batch)), batch.expected())
    assert refusals(with_new_field(decode(), 0.5), "released") == (unsupported("temperature"),)
