#include "core.h"

#include "infini/ops.h"

namespace infinicore {

using Strides = std::vector<std::ptrdiff_t>;

static Tensor viewed(const View &held, const Shape &shape, const Strides &strides) {
    return View{const_cast<void *>(held.data()), shape, held.dtype(), held.device(), strides};
}

Tensor Tensor::empty(const Shape &shape, DataType, int) {
    const auto storage = std::make_shared<simulator::Buffer>(shape, infini::ops::DataType::kInt32);
    Tensor made{*storage};
    made.storage = storage;
    return made;
}

Shape Tensor::shape() const {
    Shape sizes;
    for (std::size_t axis = 0; axis < held.ndim(); ++axis) sizes.push_back(held.size(axis));
    return sizes;
}

// As in InfiniCore, the stride of an axis of size 1 counts.
bool Tensor::is_contiguous() const {
    std::ptrdiff_t step = 1;
    for (auto axis = held.ndim(); axis--; step *= held.size(axis)) {
        if (held.stride(axis) != step) return false;
    }
    return true;
}

Tensor Tensor::view(const Shape &shape) const {
    INFINICORE_ASSERT(is_contiguous());
    Strides strides(shape.size(), 1);
    for (auto axis = shape.size(); --axis;) strides[axis - 1] = strides[axis] * shape[axis];
    return viewed(held, shape, strides);
}

Tensor Tensor::permute(const Shape &order) const {
    Shape sizes;
    Strides strides;
    for (auto axis : order) sizes.push_back(held.size(axis)), strides.push_back(held.stride(axis));
    return viewed(held, sizes, strides);
}

Tensor Tensor::unsqueeze(std::size_t at) const {
    Shape sizes;
    Strides strides;
    for (std::size_t axis = 0; axis < held.ndim(); ++axis) {
        if (axis == at) sizes.push_back(1), strides.push_back(0);
        sizes.push_back(held.size(axis)), strides.push_back(held.stride(axis));
    }
    return viewed(held, sizes, strides);
}

namespace op {

namespace ops = infini::ops;
using Optional = std::optional<View>;
static const Optional none;
static const std::vector<int64_t> no_window{-1, -1};

void paged_attention_(Tensor out, T q, T k, T v, T table, T lengths, Maybe, float scale) {
    ops::PagedAttentionInfinilm::Call(q.held, k.held, v.held, table.held, lengths.held, none, scale, out.held);
}

void paged_attention_prefill_(Tensor out, T q, T k, T v, T table, T lengths, T offsets, Maybe, float scale) {
    ops::PagedAttentionPrefillInfinilm::Call(q.held, k.held, v.held, table.held, lengths.held, offsets.held, none, scale,
                                             out.held);
}

void mha_kvcache_(Tensor out, T q, T k, T v, T lengths, T table, Maybe, float scale) {
    INFINICORE_ASSERT(out.is_contiguous());  // InfiniCore would copy it twice
    ops::FlashAttnWithKvcache::Call(q.held, k.held, v.held, none, none, none, none, Optional{lengths.held}, none, none,
                                    Optional{table.held}, none, std::optional<double>{scale}, true, no_window, 0.0,
                                    true, int64_t{0}, false, out.held, none);
}

void mha_varlen_(Tensor out, T q, T k, T v, T cu_q, T cu_k, Maybe table, int max_q, int max_k, Maybe, float scale) {
    ops::FlashAttnVarlenFunc::Call(q.held, k.held, v.held, cu_q.held, cu_k.held, none, Optional{table->held},
                                   int64_t{max_q}, int64_t{max_k}, 0.0, std::optional<double>{scale}, true, no_window,
                                   0.0, false, false, out.held, none, none);
}

} // namespace op
} // namespace infinicore
