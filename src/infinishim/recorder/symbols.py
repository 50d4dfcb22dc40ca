"""The functions that the recorder stands in front of, by their symbols on 64-bit Linux.

An argument's kind is one letter, which `arguments.h` reads:

    T, O     `infinicore::Tensor`, and an optional one      V, W     `infini::ops::Tensor`, and an optional one
    D        a tensor descriptor of the C API               f, i     a float and an int, by value
    r, d     a float and a double, by reference             l, b     an int64 and a bool, by reference
    s, v, y  a string, a vector of int64, an optional dtype
    F, I, P  a float, an int and a pointer that are no part of a layout
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from infinishim.routing.catalogue import CATALOGUE, ENTRIES, OPS, Entry


class Symbol(NamedTuple):
    name: str
    operator: str
    """Its qualified name in the catalogue."""
    layer: Literal["Core", "Ops", "Describe", "Launch"]
    """`infinicore::op`, `infini::ops`, or one of the two steps of the C API."""
    arguments: tuple[tuple[str, str], ...]
    """The name, as in the ledger, and the kind of each. Those that the ledger has no use for are nameless."""
    returns_out: bool = False

    @property
    def kinds(self) -> str:
        return "".join(kind for _, kind in self.arguments)


def _arguments(text: str, tensor: str) -> tuple[tuple[str, str], ...]:
    """From words such as "q scale:f". A bare name is a tensor."""
    return tuple((name, kind or tensor) for name, _, kind in (word.partition(":") for word in text.split()))


_ATTENDS = "alibi_slopes:O scale:f"

# The arguments, and how they are mangled: where `out` is the first, and where it is returned.
_CORE = {
    "paged_attention": (
        f"out q k_cache v_cache block_tables cache_lens {_ATTENDS}",
        "NS_6TensorERK{0}{2}{2}{2}{2}St8optionalI{0}Ef", "RKNS_6TensorES3_S3_S3_S3_St8optionalIS1_Ef",
    ),
    "paged_attention_prefill": (
        f"out q k_cache v_cache block_tables history_lens cu_seqlens_q {_ATTENDS}",
        "NS_6TensorE{0}{0}{0}{0}{0}{0}St8optionalI{0}Ef", "NS_6TensorES1_S1_S1_S1_S1_St8optionalIS1_Ef",
    ),
    "paged_caching": ("k_cache v_cache k v slot_mapping", "NS_6TensorE{0}RK{0}{2}{2}", ""),
    "kv_caching": ("k_cache v_cache k v past_kv_lengths", "NS_6TensorE{0}RK{0}{2}{2}", ""),
    "mha_varlen": (
        f"out q k v cum_seqlens_q cum_seqlens_k block_table:O max_seqlen_q:i max_seqlen_k:i {_ATTENDS}",
        "NS_6TensorERK{0}{2}{2}{2}{2}St8optionalI{0}Eii{4}f", "RKNS_6TensorES3_S3_S3_S3_St8optionalIS1_EiiS5_f",
    ),
    "mha_kvcache": (
        f"out q k_cache v_cache seqlens_k block_table {_ATTENDS}",
        "NS_6TensorERK{0}{2}{2}{2}{2}St8optionalI{0}Ef", "RKNS_6TensorES3_S3_S3_S3_St8optionalIS1_Ef",
    ),
    "rope": (
        "out x pos_ids sin_table cos_table algo:i",
        "NS_6TensorERK{0}{2}{2}{2}NS_2nn4RoPE4AlgoE", "RKNS_6TensorES3_S3_S3_NS_2nn4RoPE4AlgoE",
    ),
    "random_sample": ("out logits random_val:F topp:F topk:I temperature:F", "NS_6TensorE{0}ffif", "NS_6TensorEffif"),
}  # fmt: skip

# The arguments, and how the types of those after the first are mangled. "S8_" is a tensor.
_MAYBE = "St8optionalIS8_E"
_UNARY = ("input out", "S8_")
_OPS = {
    "paged_attention": (
        "q k_cache v_cache block_tables seq_lens alibi_slopes:W scale:r out", f"S8_S8_S8_S8_{_MAYBE}fS8_"
    ),
    "paged_attention_prefill": (
        "q k_cache v_cache block_tables seq_lens cum_seq_lens_q alibi_slopes:W scale:r out",
        f"S8_S8_S8_S8_S8_{_MAYBE}fS8_",
    ),
    "paged_caching": ("k v slot_mapping k_cache v_cache", "S8_S8_S8_S8_"),
    "kv_caching": ("k v past_kv_lengths k_cache v_cache", "S8_S8_S8_S8_"),
    "rotary_embedding": ("input pos_ids sin_table cos_table is_neox:b out", "S8_S8_S8_bS8_"),
    "random_sample": ("logits random_val:P topp:P topk:P temperature:P out", "fflfS8_"),
    "top_k_top_p_sample": ("logits k:W p:W seed:P offset:P out", f"{_MAYBE}SA_mmS8_"),
    "topksoftmax": ("input topk:l norm:b values indices", "lbS8_S8_"),
    "gelu": ("input approximate:s out", "{string}S8_"),
    "softmax": ("input dim:l dtype:y out", "lSt8optionalINS3_8DataTypeEES8_"),
    "scaled_softmax": ("input scale:d out", "dS8_"),
    "conv": (
        "input weight bias:W padding:v stride:v dilation:v groups:l out", f"S8_{_MAYBE}St6vectorIlSaIlEESD_SD_lS8_"
    ),
    **dict.fromkeys(("gelutanh", "relu", "sigmoid", "silu_and_mul", "causal_softmax", "rearrange", "zeros"), _UNARY),
}  # fmt: skip
_STRINGS = ("NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", "Ss")
_DEVICE_COUNTS = (8, 9, 10)
"""How many kinds of device InfiniRT has had. The number is part of every `Call`'s name."""

_C_API = ("paged_attention", "paged_attention_prefill", "paged_caching", "kv_caching", "rope", "random_sample")


def _counted(name: str) -> str:
    return f"{len(name)}{name}"


def _core(entry: Entry) -> Iterator[Symbol]:
    text, in_place, returning = _CORE[entry.name]
    arguments = _arguments(text, "T")
    scope = "_ZN10infinicore2op"
    # A member's class takes up one of the numbers by which a symbol refers to the types that it has already named.
    for name, first in ((_counted(f"{entry.name}_"), 1), (f"{_counted(entry.cpp_class)}7execute", 2)):
        types = in_place.format(*[f"S{first + later}_" for later in range(5)])
        yield Symbol(f"{scope}{name}E{types}", entry.qualified, "Core", arguments)
    if returning:
        yield Symbol(f"{scope}{_counted(entry.name)}E{returning}", entry.qualified, "Core", arguments[1:], True)


def _c_api(entry: Entry) -> Iterator[Symbol]:
    arguments = [(name, "D" if kind in "TO" else kind) for name, kind in _arguments(_CORE[entry.name][0], "T")]
    described = [(name, kind) for name, kind in arguments if kind.islower() or kind == "D"]
    launched = [(name, "P" if kind == "D" else kind) for name, kind in arguments if kind.isupper()]
    other = ("", "P")
    yield Symbol(f"infiniopCreate{entry.cpp_class}Descriptor", entry.qualified, "Describe", (other, other, *described))
    yield Symbol(f"infiniop{entry.cpp_class}", entry.qualified, "Launch", (other, other, other, *launched, other))


def _ops(entry: Entry) -> Iterator[Symbol]:
    text, types = _OPS[entry.name.removesuffix("_infinilm")]
    arguments = _arguments(f":P :P {text}", "V")
    for count in _DEVICE_COUNTS:
        for string in _STRINGS:
            name = (
                f"_ZN6infini3ops8OperatorINS0_{_counted(entry.class_name)}ELNS_2rt6Device4TypeE{count}ELm0EE4CallIJ"
                f"NS3_10TensorViewE{types.format(string=string)}EEEvRKNS0_6HandleERKNS0_6ConfigEDpRKT_"
            )
            yield Symbol(name, entry.qualified, "Ops", arguments)


def _all() -> Iterator[Symbol]:
    for entry in ENTRIES:
        if entry.kind != "current":
            yield from _ops(entry) if entry.module == OPS else _core(entry)
        if entry.kind == "entry-point" and entry.name in _C_API:
            yield from _c_api(entry)


SYMBOLS = {symbol.name: symbol for symbol in _all()}


def described_by(launch: Symbol) -> Symbol:
    """The function that makes the descriptor for a call of the C API."""
    return SYMBOLS[f"infiniopCreate{CATALOGUE[launch.operator].cpp_class}Descriptor"]


_CORE_NAMES = "|".join(
    f"{_counted(entry.name)}E|{_counted(entry.name + '_')}E|{_counted(entry.cpp_class)}7executeE"
    for entry in ENTRIES
    if entry.kind == "entry-point"
)
OF_INTEREST = re.compile(
    rf"_ZN10infinicore2op({_CORE_NAMES})|_ZN6infini3ops8OperatorI\w*?Infinilm\w*4CallI\w*6HandleE|infiniopRandomSampleBatch$"
)
"""Matches a legacy function's symbol whatever its signature. One that is not in `SYMBOLS` goes unrecorded."""
