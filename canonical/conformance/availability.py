"""Whether a provider can run on a device at all."""

from infinishim.canonical.conformance.inputs import AttentionCase, CacheWriteCase
from infinishim.canonical.providers import infiniops, registry
from infinishim.canonical.providers.provider import apply_rules
from infinishim.dispatch import detect


def obstacles(name: str, device: str) -> list[str]:
    """What keeps a known provider from running on `device`, whatever the call."""
    provider, problem = registry.provider(name), registry.status(name).problem
    problems = [problem] if problem else []
    if provider is None:
        return problems
    platform = detect.platform_of(device)
    if name == registry.UPSTREAM:  # its build decides, operator by operator
        if problems or infiniops.operators(platform.device_type):
            return problems
        return [f"its build has no kernel for {platform.vendor}; needs one that has"]
    # Rules state the device too, and want an operation to look at.
    for case in (AttentionCase(""), CacheWriteCase("")):
        inputs = case.build(page_size=256, seed=0)
        op = inputs.operation(inputs.tensors)
        if implementation := provider.implementation_of(op):
            try:
                reasons = apply_rules(implementation.rules, op, platform)
            except Exception as error:
                return [*problems, f"a rule raised {type(error).__name__}: {error}"]
            return problems + [reason.message for reason in reasons if reason.code == "device"]
    if provider.platform.vendor != platform.vendor:
        problems.append(f"the device is {platform.vendor}; needs {provider.platform.vendor}")
    return problems
