"""Each rule on both sides of its limit."""

import pytest

from infinishim.canonical.providers import Platform
from infinishim.dispatch import arguments
from infinishim.routing import explain, policy
from support.flash_simulator import install_fa4
from support.paged import Batch
from support.routes import decode_call


def objections(batch, target):
    return explain(*decode_call(batch), target=target).reasons


@pytest.mark.parametrize("target", ["native", "sdpa", "fa2", "infiniops"])
@pytest.mark.parametrize(("head_dim", "codes"), [(256, []), (264, ["head-dim"])])
def test_head_size_256_is_the_largest_canonical_one(head_dim, codes, target):
    assert [reason.code for reason in objections(Batch([1], [9], page_size=256, head_dim=head_dim), target)] == codes


@pytest.mark.parametrize("target", ["fa2", "infiniops"])
@pytest.mark.parametrize(("page_size", "advised"), [(128, [256]), (256, []), (384, [512]), (512, [])])
def test_pages_that_are_no_multiple_of_256_are_told_the_next_one(page_size, advised, target):
    reasons = objections(Batch([1], [9], page_size=page_size), target)
    expected = [("block-size", f"allocate the cache with block_size={size}") for size in advised]
    assert [(reason.code, reason.remedy) for reason in reasons] == expected


@pytest.mark.parametrize(("scale", "refused"), [(1e-6, False), (0.0, True), (-1.0, True)])
def test_fa4_takes_only_a_positive_scale(scale, refused):
    batch = Batch([1], [9])
    batch.scale = scale
    assert ["scale" in reason.message for reason in objections(batch, "fa4")] == [True] * refused


@pytest.mark.parametrize(
    ("capability", "codes"),
    [((7, 5), ["device", "nan-leak"]), ((8, 0), ["nan-leak"]), ((9, 0), []), ((10, 0), ["nan-leak"])],
)
def test_fa4_runs_from_ampere_on_and_is_safe_from_nan_only_on_hopper(capability, codes, fresh_router, monkeypatch):
    install_fa4(monkeypatch)
    monkeypatch.setattr(arguments, "platform_of", lambda device: Platform("nvidia", "cpu", capability))
    with policy(providers=["fa4"]):
        assert [reason.code for reason in objections(Batch([1], [9], page_size=256), None)] == codes
