// Storage for the simulator's tensors, and their elements as doubles. InfiniOps has nothing like this.
#pragma once

#include <vector>

#include "tensor.h"

namespace simulator {

using infini::ops::DataType;
using infini::ops::Tensor;
using Shape = std::vector<std::size_t>;

// By an element's place in row-major order, whatever the strides.
double get(const Tensor &tensor, std::size_t element);
void set(const Tensor &tensor, std::size_t element, double value);

class Buffer {
public:
    // Contiguous. With a seed it holds numbers in [-1, 1), and otherwise zeros.
    Buffer(const Shape &shape, DataType dtype, unsigned seed = 0);
    Buffer(const Shape &shape, DataType dtype, const std::vector<double> &values);
    Buffer(const Buffer &) = delete;
    ~Buffer();

    // It names an NVIDIA device, where alone InfiniOps has FlashAttention.
    Tensor tensor() const;

private:
    Shape shape_;
    DataType dtype_;
    char *bytes_;
};

} // namespace simulator
