"""Recognising vendors, and where their calls land."""

import types

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.dispatch.detect import default_device, platform_of
from infinishim.routing import explain, policy
from infinishim.routing.operators.attention import PAGED_ATTENTION
from support.paged import Batch
from support.reference import assert_matches

# Vendor: the device, torch's version, and an attribute that its build adds to torch.
BUILDS = {
    "nvidia": ("cuda:0", "2.7.1+cu126", None),
    "iluvatar": ("cuda:0", "2.7.1", "corex"),
    "metax": ("cuda:0", "2.8.0+metax3.3.0.2", None),
    "hygon": ("cuda:0", "2.7.1+das.opt1.dtk25042", "__hcu_version__"),
    "moore": ("musa:0", "2.7.1", None),
    "cambricon": ("mlu:0", "2.7.1", None),
    "ascend": ("npu:0", "2.7.1", None),
}
OTHERS = pytest.mark.parametrize("vendor", ["metax", "hygon", "moore", "cambricon"])


@pytest.fixture
def detected(monkeypatch):
    """A function that gives the platform of a vendor's build, on a device that describes itself as an A100."""

    def detect(vendor):
        device, version, attribute = BUILDS[vendor]
        properties = types.SimpleNamespace(major=8, minor=0, multi_processor_count=108)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
            patch.setattr(torch, "__version__", version)
            if attribute:
                patch.setattr(torch, attribute, True, raising=False)
            return platform_of(device)

    return detect


@pytest.fixture
def decode_on(detected, pretend, monkeypatch):
    """A function that puts the process on a vendor's device, and returns a batch that FA2 would take."""

    def make(vendor):
        pretend(detected(vendor))
        monkeypatch.setattr(torch.amp, "is_autocast_available", lambda device_type: False)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        b = Batch([1, 1], [5, 300], page_size=256)
        return b, (b.q, b.k_cache, b.v_cache, b.table, b.lens, None, b.scale, b.out)

    return make


@pytest.mark.parametrize("vendor", BUILDS)
def test_each_vendors_build_is_recognised(detected, vendor):
    assert detected(vendor).vendor == vendor


@OTHERS
def test_other_vendors_land_on_sdpa_and_nvidias_providers_refuse_them(decode_on, vendor):
    b, args = decode_on(vendor)
    assert explain(ops.paged_attention_infinilm, *args).provider == "sdpa"
    ops.paged_attention_infinilm(*args)
    assert_matches(b.out, b.expected())

    nvidias = ["native", "fa2", "fa3", "fa4", "torch"]
    with policy(providers=nvidias):
        refusals = explain(ops.paged_attention_infinilm, *args).refusals
    assert {refusals[name][0].message for name in nvidias} == {f"the device is {vendor}; needs nvidia"}


@OTHERS
def test_other_vendors_prefer_upstreams_own_kernel_to_sdpa(decode_on, monkeypatch, vendor):
    _, args = decode_on(vendor)
    ran = []
    monkeypatch.setattr(
        PAGED_ATTENTION.chooser, "upstream", types.SimpleNamespace(accepts=lambda call: True, run=ran.append)
    )
    assert explain(ops.paged_attention_infinilm, *args).upstream
    ops.paged_attention_infinilm(*args)
    assert len(ran) == 1


def test_iluvatar_is_asked_before_any_rule_of_nvidias(decode_on):
    decision = explain(ops.paged_attention_infinilm, *decode_on("iluvatar")[1])
    assert (decision.provider, decision.refusals, decision.costs) == ("iluvatar", {}, ())


def test_the_default_device_is_the_vendors_own_even_if_cuda_answers_for_it(monkeypatch):
    backend = types.SimpleNamespace(is_available=lambda: True, current_device=lambda: 3)
    monkeypatch.delattr(torch, "accelerator")
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert default_device() == "npu:3"
