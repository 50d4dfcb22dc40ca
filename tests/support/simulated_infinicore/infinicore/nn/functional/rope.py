import enum

from support.reference import rotate

from ...runtime import calls, enqueue

_Algo = enum.Enum("_Algo", {"GPT_J": 0, "GPT_NEOX": 1})


class RopeAlgo:
    GPT_J = _Algo.GPT_J
    GPT_NEOX = _Algo.GPT_NEOX


def rope(x, pos_ids, sin_table, cos_table, algo=RopeAlgo.GPT_NEOX, *, out=None):
    def work():
        cos, sin = cos_table.values[pos_ids.values], sin_table.values[pos_ids.values]
        out.values.copy_(rotate(x.values, cos, sin, interleaved={_Algo.GPT_J: True, _Algo.GPT_NEOX: False}[algo]))

    calls.append(("rope", x))
    enqueue(work)
    return out
