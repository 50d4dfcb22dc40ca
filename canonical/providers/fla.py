"""fla-core's chunked gated delta rule. It knows no pool, so states are gathered before it and scattered after."""

import importlib
from collections.abc import Iterator

from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.canonical.providers.rules import half_precision, runs_on
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.dispatch.modes import without_autocast
from infinishim.kernels.linear import ChunkedDeltaRule
from infinishim.kernels.linear.gathered import Gathered

_OPERATORS = "fla.ops.gated_delta_rule"


def _load() -> str:
    version = importlib.import_module("fla").__version__
    # An earlier release would swallow `state_v_first` among its keywords and transpose the state.
    if tuple(int(part) for part in version.split(".")[:2]) < (0, 6):
        raise ImportError(f"fla-core is {version}; needs 0.6 or later")
    importlib.import_module(_OPERATORS)
    return f"fla-core {version}"


def _has_tokens(op: ChunkedDeltaRule, platform: Platform) -> Iterator[Reason]:
    if not op.requests.tokens:
        yield Reason("empty-batch", "q has no tokens; needs at least one", "skip the call for an empty batch")


def _key_size(op: ChunkedDeltaRule, platform: Platform) -> Iterator[Reason]:
    if op.key_dim > 256:
        yield Reason("head-dim", f"the head size of k is {op.key_dim}; needs at most 256", "choose another provider")


def _costs(op: ChunkedDeltaRule, platform: Platform) -> Iterator[Reason]:
    yield Reason("copy", f"gathers the slots of {op.requests.state.name} and copies its result into {op.out.name}")
    if op.requests.offsets is not None:
        yield Reason("host-sync", f"counts the chunks of {op.requests.offsets.name} on the host")


def _prepare(op: ChunkedDeltaRule, platform: Platform) -> Runner:
    chunked = importlib.import_module(_OPERATORS).chunk_gated_delta_rule
    tensors = viewer(*op.inputs, op.requests.offsets, op.out)

    def run(args: Arguments) -> None:
        q, k, v, g, beta, offsets, out = tensors(args)
        if offsets is not None:
            # 0.6.0 and 0.6.1 remember chunk tables by the tensor's identity, though callers refill it in place.
            offsets = offsets[:]
        requests = Gathered(op.requests, args)
        result, final = chunked(
            q, k, v, g=g, beta=beta, initial_state=requests.initial(), cu_seqlens=offsets, state_v_first=True,
            output_final_state=op.requests.writes is not None, use_qk_l2norm_in_kernel=op.normalise,
        )  # fmt: skip
        requests.finish(out, result, final)

    return without_autocast(run, platform)


PROVIDER = Provider(
    "fla",
    "fla-core's chunked gated delta rule",
    {
        ChunkedDeltaRule: Implementation(
            _prepare, (runs_on("nvidia", (8, 0)), half_precision, _has_tokens, _key_size), (_costs,), options=()
        )
    },
    H100,
    _load,
    verified="H100",
)
