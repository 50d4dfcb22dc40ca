"""Functions that a rewrite adds to the user's module, for what does not fit into an argument.

Each stands alone: it imports what it needs when it is called, and leans on no name of the module.
"""

CACHE_SEQLENS = '''\
def _cache_seqlens(lengths, capacity=None):
    """Lengths for flash_attn_with_kvcache, which does not clamp them to what the block table holds."""
    if not hasattr(lengths, "clamp"):
        return lengths
    import types

    import torch

    if capacity is not None:
        lengths = lengths.clamp(0, capacity)
    if lengths.shape[0] != 1 or torch.compiler.is_compiling():
        return lengths
    # InfiniOps would take a tensor of one element for an integer, and wait for the device to read it.
    return types.SimpleNamespace(
        data_ptr=lengths.data_ptr,
        shape=lengths.shape,
        stride=lengths.stride,
        dtype=lengths.dtype,
        device=lengths.device,
    )
'''

DENSE_SLOTS = '''\
def _dense_slots(past_lengths, tokens, capacity):
    """Where new tokens go when each sequence's cache is one page.

    A token that does not fit gets a slot that is refused on a CPU, and skipped on a device.
    """
    import torch

    device = past_lengths.device
    places = past_lengths.long()[:, None] + torch.arange(tokens, device=device)
    fits = (places >= 0) & (places < capacity)
    pages = torch.arange(past_lengths.shape[0], device=device)[:, None]
    nowhere = past_lengths.shape[0] * capacity if device.type == "cpu" else -1
    return torch.where(fits, pages * capacity + places, nowhere).flatten()
'''

RANDOM_SAMPLE = '''\
def _random_sample(sample, logits, random_val, topp, topk, temperature, out=None, **options):
    """Draw a token with top_k_top_p_sampling_from_logits, which `random_val` seeds."""
    import torch

    if min(random_val, topp, temperature) < 0:
        raise ValueError("random_val, topp and temperature must not be negative")
    if 0 in (random_val, topp, temperature):
        topk = temperature = 1
    if topk == 0:
        raise ValueError("topk must be positive, or -1 for no limit")
    row = logits.detach().float()[None]
    row = torch.where(row == row.max(), 0.0, (row - row.max()) / float(temperature))
    topk = int(topk) if 0 < topk < row.shape[1] else row.shape[1]
    top_k = row.new_full((1,), topk, dtype=torch.int32)
    # topp is a share of the whole vocabulary, and top_p one of the top k.
    top_p = (float(topp) / row.softmax(1).topk(topk).values.sum(1)).clamp(max=1)
    seed = int(float(random_val) * 2**53) % 2**63
    token = row.new_empty(1, dtype=torch.int32)
    sample(row, top_k, top_p, None, "top_k_first", True, False, seed, 0, token, **options)
    if out is None:
        return token[0]
    out.detach().copy_(token[0])
    return out
'''
