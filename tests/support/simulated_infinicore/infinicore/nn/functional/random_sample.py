from support.upstream import Aborted

from ...runtime import calls, enqueue


def random_sample(logits, random_val, topp, topk, temperature, *, out=None):
    """Uniform over the top k. It reads `topk` as unsigned, and only if it is not greedy."""
    if out.shape:
        raise RuntimeError("Bad Tensor Shape")
    is_greedy = 0 in (random_val, topp, temperature)
    if not (topk or is_greedy):
        raise Aborted
    count = 1 if is_greedy else min(topk % 2**64, logits.shape[0])
    calls.append(("random_sample", logits))
    enqueue(lambda: out.values.copy_(logits.values.topk(count).indices[int(random_val * count)]))
    return out
