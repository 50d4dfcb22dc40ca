// A simulator of as much of InfiniCore as operators.cc and the advice for it use.
#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "buffer.h"

#define INFINICORE_ASSERT(condition) ((condition) ? void() : std::abort())

namespace infinicore {

using View = infini::ops::Tensor;
using Shape = std::vector<std::size_t>;
enum class DataType { I32 };

struct Tensor {
    Tensor(const View &held) : held{held} {}
    Tensor(const simulator::Buffer &buffer) : held{buffer.tensor()} {}
    static Tensor empty(const Shape &shape, DataType, int device);

    const Tensor *operator->() const { return this; }
    Shape shape() const;
    int device() const { return 0; }
    std::size_t size(std::size_t axis) const { return held.size(axis); }
    bool is_contiguous() const;
    Tensor view(const Shape &shape) const;
    Tensor permute(const Shape &order) const;
    Tensor unsqueeze(std::size_t axis) const;

    View held;
    std::shared_ptr<simulator::Buffer> storage;
};

namespace graph {
using GraphTensor = Tensor;
}

namespace op {

namespace infiniops {
struct TensorMeta {
    explicit TensorMeta(const Tensor &tensor) : held{tensor.held} {}
    View tensor(const Tensor &tensor) const {
        View moved = held;
        moved.data() = const_cast<void *>(tensor.held.data());
        return moved;
    }
    View held;
};
} // namespace infiniops

using T = const Tensor &;
using Maybe = std::optional<Tensor>;

void paged_attention_(Tensor out, T q, T k, T v, T table, T lengths, Maybe slopes, float scale);
void paged_attention_prefill_(Tensor out, T q, T k, T v, T table, T lengths, T offsets, Maybe slopes, float scale);

} // namespace op
} // namespace infinicore
