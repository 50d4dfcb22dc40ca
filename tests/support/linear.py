"""Calls of the linear-attention operators, with their float64 references."""

from dataclasses import dataclass

import torch

from . import DEVICE

KEY_HEADS, HEADS, K, V = 1, 3, 16, 24
"""K differs from V and there are not twice as many value heads as key heads: either would hide a swap."""
CHANNELS, SLOTS = 40, 9
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""As a share of the largest expected value."""


def indices(values, dtype=torch.int32):
    return None if values is None else torch.tensor(values, dtype=dtype, device=DEVICE)


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def assert_near(actual, expected, dtype):
    allowed = TOLERANCE[dtype] * float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=allowed)


def _conv(case, row, span, state):
    line = torch.cat([state, case["qkv"][row, span].T], dim=1)
    out = torch.nn.functional.conv1d(
        torch.nn.functional.pad(line, (0, 1)), case["weight"], case["bias"], groups=len(state)
    )
    return out[:, :-1].T, line[:, -state.shape[1] :]


def _delta(case, row, span, state):
    q, k, v, g, beta = (case[name][row, span] for name in ("q", "k", "v", "g", "beta"))
    if case["use_qk_l2norm"]:
        q, k = (x * (x.pow(2).sum(-1, keepdim=True) + 1e-6) ** -0.5 for x in (q, k))
    key_head = torch.arange(v.shape[1]) * k.shape[1] // v.shape[1]
    q, k, out = q[:, key_head], k[:, key_head], torch.empty_like(v)
    for t in range(len(v)):
        state = torch.einsum("hvk,h->hvk", state, g[t].exp())
        recalled = torch.einsum("hvk,hk->hv", state, k[t])
        state = state + torch.einsum("h,hv,hk->hvk", beta[t], v[t] - recalled, k[t])
        out[t] = torch.einsum("hvk,hk->hv", state, q[t]) * q.shape[-1] ** -0.5
    return out, state


@dataclass
class Case:
    """The keyword arguments of one call."""

    arguments: dict

    def __getitem__(self, name):
        return self.arguments[name]

    @property
    def state_name(self):
        return "conv_state" if "qkv" in self.arguments else "initial_state"

    @property
    def state(self):
        return self[self.state_name]

    def but(self, **changes):
        return Case(self.arguments | changes)

    def tensors(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    def expected(self):
        """The output, and the final state of each slot that is written."""
        exact = self.but(**{name: x.cpu().double() for name, x in self.tensors().items() if x.is_floating_point()})
        data, rule = (exact["qkv"], _conv) if "qkv" in self.arguments else (exact["v"], _delta)
        offsets, reads, writes = (
            None if self.arguments.get(name) is None else self[name].tolist()
            for name in ("cu_seqlens", "initial_state_indices", "final_state_indices")
        )
        out, finals = torch.zeros_like(data), {}
        for i in range(len(offsets) - 1 if offsets else len(data)):
            slots = [reads[i] if reads else i, *([writes[i]] if writes else [])]
            if all(slot in range(len(self.state)) for slot in slots):
                row, span = (0, slice(*offsets[i : i + 2])) if offsets else (i, slice(None))
                out[row, span], final = rule(exact, row, span, exact.state[slots[0]])
                finals |= dict.fromkeys(slots[1:], final)
        return out, finals

    def check(self, operator):
        """Call `operator`. The output and the named slots must be right, and every other bit unchanged."""
        out, finals = self.expected()
        before = {name: x.clone() for name, x in self.tensors().items()}
        dtype = next(iter(before.values())).dtype
        assert_near(operator(**self.arguments), out, dtype)
        for slot, final in finals.items():
            assert_near(self.state[slot], final, dtype)
            before[self.state_name][slot] = self.state[slot]
        for name, x in self.tensors().items():
            assert torch.equal(_bytes(x), _bytes(before[name])), f"{name} changed"


def _bytes(x):
    return torch.empty(x.numel(), dtype=x.dtype, device=x.device).copy_(x.flatten()).view(torch.uint8)


def _requests(offsets, reads, writes):
    named = {"initial_state_indices": indices(reads), "final_state_indices": indices(writes)}
    return named if offsets is None else named | {"cu_seqlens": indices(offsets)}


def conv_case(
    rows, tokens, offsets=None, reads=None, writes=None, *, dtype=torch.float32, state_dtype=None, slots=SLOTS,
    channels=CHANNELS, width=4,
):  # fmt: skip
    return Case(
        {
            "qkv": noise(rows, tokens, channels, dtype=dtype),
            "conv_state": noise(slots, channels, width - 1, dtype=state_dtype or dtype),
            "weight": noise(channels, 1, width, dtype=dtype),
            "bias": noise(channels, dtype=dtype),
        }
        | _requests(offsets, reads, writes)
    )


def delta_case(
    rows, tokens, offsets=None, reads=None, writes=None, *, dtype=torch.float32, state_dtype=None, slots=SLOTS,
    geometry=(KEY_HEADS, HEADS, K, V),
):  # fmt: skip
    """q, k and v are slices of one projection, and the gates are mild, so that old state matters."""
    key_heads, heads, key_dim, value_dim = geometry
    widths = [key_heads * key_dim, key_heads * key_dim, heads * value_dim]
    q, k, v = noise(rows, tokens, sum(widths), dtype=dtype).split(widths, dim=-1)
    return Case(
        {
            "q": q.unflatten(-1, (key_heads, key_dim)),
            "k": k.unflatten(-1, (key_heads, key_dim)),
            "v": v.unflatten(-1, (heads, value_dim)),
            "g": -0.03 * noise(rows, tokens, heads).abs(),
            "beta": noise(rows, tokens, heads).sigmoid(),
            "initial_state": noise(slots, heads, value_dim, key_dim, dtype=state_dtype or dtype),
            "use_qk_l2norm": True,
        }
        | _requests(offsets, reads, writes)
    )


def decode_cases(reads, writes, **options):
    """One token per request for each stateful operator, by the operator's name."""
    return {
        "causal_conv1d": conv_case(len(reads), 1, None, reads, writes, **options),
        "recurrent_gated_delta_rule": delta_case(len(reads), 1, None, reads, writes, **options),
        "chunk_gated_delta_rule": delta_case(len(reads), 1, None, reads, writes, **options),
    }


STATEFUL = ("causal_conv1d", "recurrent_gated_delta_rule", "chunk_gated_delta_rule")
