#include "core.h"

#include "infini/ops.h"

namespace infinicore {

using Strides = std::vector<std::ptrdiff_t>;

static Tensor viewed(const View &view, const Shape &shape, const Strides &strides) {
    return View{const_cast<void *>(view.data()), shape, view.dtype(), view.device(), strides};
}

Tensor Tensor::empty(const Shape &shape, DataType, int) {
    const auto storage = std::make_shared<simulator::Buffer>(shape, infini::ops::DataType::kInt32);
    Tensor made{*storage};
    made.storage = storage;
    return made;
}

Shape Tensor::shape() const {
    Shape sizes;
    for (std::size_t axis = 0; axis < view.ndim(); ++axis) sizes.push_back(view.size(axis));
    return sizes;
}

Tensor Tensor::permute(const Shape &order) const {
    Shape sizes;
    Strides strides;
    for (auto axis : order) sizes.push_back(view.size(axis)), strides.push_back(view.stride(axis));
    return viewed(view, sizes, strides);
}

Tensor Tensor::unsqueeze(std::size_t at) const {
    Shape sizes;
    Strides strides;
    for (std::size_t axis = 0; axis < view.ndim(); ++axis) {
        if (axis == at) sizes.push_back(1), strides.push_back(0);
        sizes.push_back(view.size(axis)), strides.push_back(view.stride(axis));
    }
    return viewed(view, sizes, strides);
}

namespace op {

namespace ops = infini::ops;
using Optional = std::optional<View>;
static const Optional none;
static const std::vector<int64_t> no_window{-1, -1};

void paged_attention_(Tensor out, T q, T k, T v, T table, T lengths, Maybe, float scale) {
    ops::PagedAttentionInfinilm::Call(q.view, k.view, v.view, table.view, lengths.view, none, scale, out.view);
}

void paged_attention_prefill_(Tensor out, T q, T k, T v, T table, T lengths, T offsets, Maybe, float scale) {
    ops::PagedAttentionPrefillInfinilm::Call(q.view, k.view, v.view, table.view, lengths.view, offsets.view, none, scale,
                                             out.view);
}

void mha_kvcache_(Tensor out, T q, T k, T v, T lengths, T table, Maybe, float scale) {
    ops::FlashAttnWithKvcache::Call(q.view, k.view, v.view, none, none, none, none, Optional{lengths.view}, none, none,
                                    Optional{table.view}, none, std::optional<double>{scale}, true, no_window, 0.0,
                                    true, int64_t{0}, false, out.view, none);
}

void mha_varlen_(Tensor out, T q, T k, T v, T cu_q, T cu_k, Maybe table, int max_q, int max_k, Maybe, float scale) {
    ops::FlashAttnVarlenFunc::Call(q.view, k.view, v.view, cu_q.view, cu_k.view, none, Optional{table->view},
                                   int64_t{max_q}, int64_t{max_k}, 0.0, std::optional<double>{scale}, true, no_window,
                                   0.0, false, false, out.view, none, none);
}

} // namespace op
} // namespace infinicore
