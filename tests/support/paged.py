"""A batch of sequences scattered over a paged cache whose unused slots are poisoned."""

import itertools

import torch

from .reference import attend


class Batch:
    """Sequences with `q_lens` queries over `kv_lens` keys.

    Attributes:
        q, out: packed (T, H, D) and (T, H, Dv); out starts as NaN.
        k_cache, v_cache: head-major views (N, Hk, P, .); `k_paged` and `v_paged` are the token-major ones.
        table: shuffled pages, padded with -1.
        keys, values: each sequence's own tokens, from which `expected` is computed.
    """

    def __init__(
        self, q_lens, kv_lens, *, heads=4, kv_heads=2, head_dim=64, value_dim=None, page_size=16,
        dtype=torch.float16, index_dtype=torch.int32, device="cpu", token_major=False, strided=False,
        alibi=False, unused=torch.nan,
    ):  # fmt: skip
        def randn(*shape):
            return torch.randn(shape).to(device, dtype)

        def indices(values):
            return torch.tensor(values, dtype=torch.int64).to(index_dtype).to(device)

        def pool(size):
            shape = (page_size, kv_heads) if token_major else (kv_heads, page_size)
            memory = torch.full((sum(counts) + 2, *shape, size), unused, dtype=dtype, device=device)
            return memory.transpose(1, 2) if token_major else memory

        value_dim = value_dim or head_dim
        self.q_lens, self.kv_lens, self.scale = list(q_lens), list(kv_lens), head_dim**-0.5
        spare = 3 if strided else 0
        self.q = randn(sum(q_lens), heads + spare, head_dim)[:, :heads]
        self.out = randn(sum(q_lens), heads + spare, value_dim).fill_(torch.nan)[:, spare:]
        self.keys = [randn(length, kv_heads, head_dim) for length in kv_lens]
        self.values = [randn(length, kv_heads, value_dim) for length in kv_lens]
        self.slopes = torch.rand(heads).to(device) if alibi else None

        counts = [-(-length // page_size) for length in kv_lens]
        self.k_cache, self.v_cache = pool(head_dim), pool(value_dim)
        self.k_paged, self.v_paged = self.k_cache.transpose(1, 2), self.v_cache.transpose(1, 2)
        free = iter(torch.randperm(len(self.k_cache)).tolist())
        self.pages = [[next(free) for _ in range(count)] for count in counts]
        for pages, keys, values in zip(self.pages, self.keys, self.values, strict=True):
            token = torch.arange(len(keys))
            where = (torch.tensor(pages, dtype=torch.int64)[token // page_size], token % page_size)
            self.k_paged[where], self.v_paged[where] = keys, values
        width = max(counts, default=0) + 1
        self.table = indices([row + [-1] * (width - len(row)) for row in self.pages]).view(-1, width)
        self.lens = indices(self.kv_lens)
        self.cu_q = indices([0, *itertools.accumulate(q_lens)])
        self.cu_k = indices([0, *itertools.accumulate(kv_lens)])

    def quantise(self, dtype, per_head=True):
        """Make the caches 8-bit, and `keys` and `values` what they then stand for. Returns the two scales by name."""
        scales = {}
        for name, tokens in (("k", self.keys), ("v", self.values)):
            cache = getattr(self, f"{name}_cache")
            scale = (0.5 + torch.rand(cache.shape[1] if per_head else 1)).to(cache.device)
            scale *= 0.03 if dtype == torch.int8 else 0.008
            largest = 127 if dtype == torch.int8 else 448

            def coded(x, largest=largest):
                return (x.nan_to_num().round() if dtype == torch.int8 else x).clamp(-largest, largest).to(dtype)

            cache = coded(cache.float() / scale[:, None, None])
            tokens[:] = [coded(each.float() / scale[:, None]).double() * scale[:, None] for each in tokens]
            setattr(self, f"{name}_cache", cache)
            setattr(self, f"{name}_paged", cache.transpose(1, 2))
            scales[f"{name}_scale"] = scale
        return scales

    def expected_with_lse(self, **options):
        """Packed float64 out (T, H, Dv) and lse (H, T). Options are those of `attend`."""
        options = {"scale": self.scale, "slopes": self.slopes, **options}
        sequences = zip(self.q.split(self.q_lens), self.keys, self.values, strict=True)
        outs, lses = zip(*(attend(q, k, v, **options) for q, k, v in sequences), strict=True)
        return torch.cat(outs), torch.cat(lses, dim=1)

    def expected(self, **options):
        return self.expected_with_lse(**options)[0]
