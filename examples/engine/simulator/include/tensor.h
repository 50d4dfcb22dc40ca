// A simulator's tensor: a view of host memory, whatever device it names.
// Names and memory layout are those of InfiniOps' own, so that `infinishim run --native` can read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace infini::rt {

enum class DataType : std::int8_t {
    kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64, kFloat16, kBFloat16, kFloat32, kFloat64
};

class Device {
public:
    enum class Type { kCpu, kNvidia, kCambricon, kAscend, kMetax, kMoore, kIluvatar, kHygon, kThead, kMars, kCount };

    Device(const Type &type = Type::kCpu, const int &index = 0) : type_{type}, index_{index} {}
    const Type &type() const { return type_; }
    const int &index() const { return index_; }

private:
    Type type_;
    int index_;
};

class TensorView {
public:
    using Size = std::size_t;
    using Stride = std::ptrdiff_t;

    template <typename Sizes, typename Strides>
    TensorView(void *data, const Sizes &shape, const DataType &dtype, const Device &device, const Strides &strides)
        : data_{data}, dtype_{dtype}, device_{device} {
        for (auto size : shape) shape_[rank_++] = size;
        for (auto stride : strides) strides_[stride_count_++] = stride;
    }
    TensorView(void *data, std::initializer_list<Size> shape, const DataType &dtype, const Device &device,
               std::initializer_list<Stride> strides);

    void *&data();
    const void *data() const;
    const DataType &dtype() const;
    const Device &device() const;
    Size element_size() const;
    bool IsContiguous() const;

    Size ndim() const { return rank_; }
    Size size(const Stride &axis) const { return shape_[axis < 0 ? axis + rank_ : axis]; }
    Stride stride(const Stride &axis) const { return strides_[axis < 0 ? axis + rank_ : axis]; }
    Size numel() const {
        Size product = 1;
        for (Size axis = 0; axis < rank_; ++axis) product *= shape_[axis];
        return product;
    }

private:
    void *data_;
    Size shape_[8]{};
    Stride strides_[8]{};
    std::uint32_t rank_{0}, stride_count_{0};
    const DataType dtype_;
    Device device_;
};

} // namespace infini::rt

namespace infini::ops {
using DataType = rt::DataType;
using Device = rt::Device;
using Tensor = rt::TensorView;
} // namespace infini::ops
