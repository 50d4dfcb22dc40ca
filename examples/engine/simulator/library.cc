// A simulator of libinfiniops.so: the legacy operators and their replacements, as plain loops on the host.
// It aborts where a replacement needs more of a layout than its legacy operator does. float16 is not implemented.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "buffer.h"
#include "infini/ops.h"

#define REQUIRE(condition) ((condition) ? void() : fail(#condition))

[[noreturn]] static void fail(const char *what) {
    std::fprintf(stderr, "simulated InfiniOps: needs %s\n", what);
    std::abort();
}

namespace infini::rt {

TensorView::TensorView(void *data, std::initializer_list<Size> shape, const DataType &dtype, const Device &device,
                       std::initializer_list<Stride> strides)
    : TensorView(data, std::vector(shape), dtype, device, std::vector(strides)) {}

void *&TensorView::data() { return data_; }
const void *TensorView::data() const { return data_; }
const DataType &TensorView::dtype() const { return dtype_; }
const Device &TensorView::device() const { return device_; }

TensorView::Size TensorView::element_size() const {
    constexpr Size sizes[] = {1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
    return sizes[static_cast<int>(dtype_)];
}

// Axes of size 1 count too, as they do upstream.
bool TensorView::IsContiguous() const {
    Stride expected = 1;
    for (auto axis = rank_; axis--; expected *= shape_[axis]) {
        if (strides_[axis] != expected || (shape_[axis] == 1 && expected == 0)) return false;
    }
    return true;
}

} // namespace infini::rt

namespace simulator {

static char *address(const Tensor &tensor, std::size_t element) {
    REQUIRE(element < tensor.numel());
    std::ptrdiff_t offset = 0;
    for (auto axis = tensor.ndim(); axis--; element /= tensor.size(axis)) {
        offset += element % tensor.size(axis) * tensor.stride(axis);
    }
    return static_cast<char *>(const_cast<void *>(tensor.data())) + offset * tensor.element_size();
}

double get(const Tensor &tensor, std::size_t element) {
    const char *at = address(tensor, element);
    float widened = 0;
    switch (tensor.dtype()) {
    case DataType::kInt32: return *reinterpret_cast<const int32_t *>(at);
    case DataType::kInt64: return *reinterpret_cast<const int64_t *>(at);
    case DataType::kFloat32: return *reinterpret_cast<const float *>(at);
    case DataType::kFloat64: return *reinterpret_cast<const double *>(at);
    case DataType::kBFloat16: std::memcpy(reinterpret_cast<char *>(&widened) + 2, at, 2); return widened;
    default: fail("int32, int64, bfloat16, float32 or float64");
    }
}

void set(const Tensor &tensor, std::size_t element, double value) {
    char *at = address(tensor, element);
    const float narrowed = value;
    switch (tensor.dtype()) {
    case DataType::kInt32: *reinterpret_cast<int32_t *>(at) = value; return;
    case DataType::kInt64: *reinterpret_cast<int64_t *>(at) = value; return;
    case DataType::kFloat32: *reinterpret_cast<float *>(at) = value; return;
    case DataType::kFloat64: *reinterpret_cast<double *>(at) = value; return;
    case DataType::kBFloat16: std::memcpy(at, reinterpret_cast<const char *>(&narrowed) + 2, 2); return;
    default: fail("int32, int64, bfloat16, float32 or float64");
    }
}

Buffer::Buffer(const Shape &shape, DataType dtype, unsigned seed) : shape_{shape}, dtype_{dtype}, bytes_{nullptr} {
    bytes_ = new char[tensor().numel() * tensor().element_size()]();
    const Tensor all = tensor();
    uint32_t state = seed * 2654435761u;
    for (std::size_t element = 0; seed && element < all.numel(); ++element) {
        state = state * 1664525 + 1013904223;
        set(all, element, (state >> 8) / double(1 << 23) - 1);
    }
}

Buffer::Buffer(const Shape &shape, DataType dtype, const std::vector<double> &values) : Buffer(shape, dtype) {
    for (std::size_t element = 0; element < values.size(); ++element) set(tensor(), element, values[element]);
}

// Wiped, so that a view which outlives its storage shows.
Buffer::~Buffer() {
    std::memset(bytes_, 0xff, tensor().numel() * tensor().element_size());
    delete[] bytes_;
}

Tensor Buffer::tensor() const {
    std::vector<std::ptrdiff_t> strides(shape_.size(), 1);
    for (auto axis = shape_.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape_[axis];
    return {bytes_, shape_, dtype_, infini::ops::Device::Type::kNvidia, strides};
}

} // namespace simulator

#include "kernels.inc"

namespace infini::ops {

template <typename Key, Device::Type device, std::size_t index>
template <typename... Args>
void Operator<Key, device, index>::Call(const Handle &, const Config &config, const Args &...args) {
    if (std::getenv("INFINI_OPS_TRACE_CALLS")) {
        std::fprintf(stderr, "[INFINI_OPS_TRACE_CALLS] {\"operator_name\": \"%s\", \"device_type\": \"nvidia\", "
                             "\"implementation\": %zu}\n", Key::kName, config.implementation_index());
    }
    REQUIRE(config.implementation_index() == Key::kImplementation);
    run(Key{}, args...);
}

#define INSTANTIATE(Key, ...) template void Operator<Key>::Call(const Handle &, const Config &, __VA_ARGS__)
using Float = const float &;
using Double = const double &;
using Bool = const bool &;
using Int = const int64_t &;
using Unsigned = const uint64_t &;
using MaybeDouble = const std::optional<double> &;

INSTANTIATE(ReluInfinilm, T, T);
INSTANTIATE(Relu, T, T);
INSTANTIATE(SigmoidInfinilm, T, T);
INSTANTIATE(Sigmoid, T, T);
INSTANTIATE(SiluAndMulInfinilm, T, T);
INSTANTIATE(SiluAndMul, T, T);
INSTANTIATE(GeluInfinilm, T, String, T);
INSTANTIATE(GelutanhInfinilm, T, T);
INSTANTIATE(Gelu, T, String, T);
INSTANTIATE(SoftmaxInfinilm, T, Int, MaybeDtype, T);
INSTANTIATE(Softmax, T, Int, MaybeDtype, T);
INSTANTIATE(ScaledSoftmaxInfinilm, T, Double, T);
INSTANTIATE(ScaledSoftmax, T, Double, T);
INSTANTIATE(CausalSoftmaxInfinilm, T, T);
INSTANTIATE(CausalSoftmax, T, T);
INSTANTIATE(RearrangeInfinilm, T, T);
INSTANTIATE(Copy, T, Bool, T);
INSTANTIATE(ZerosInfinilm, T, T);
INSTANTIATE(Fill, T, Double, T);
INSTANTIATE(ConvInfinilm, T, T, Maybe, Ints, Ints, Ints, Int, T);
INSTANTIATE(Convolution, T, T, Maybe, Ints, Ints, Ints, Bool, Ints, Int, T);
INSTANTIATE(TopksoftmaxInfinilm, T, Int, Bool, T, T);
INSTANTIATE(TopkSoftmax, T, Maybe, Maybe, Bool, T, T, T);
INSTANTIATE(RandomSampleInfinilm, T, Float, Float, Int, Float, T);
INSTANTIATE(TopKTopPSampleInfinilm, T, Maybe, Maybe, Unsigned, Unsigned, T);
INSTANTIATE(TopKTopPSamplingFromLogits, T, T, T, Maybe, String, Bool, Bool, MaybeInt, MaybeInt, T);
INSTANTIATE(RotaryEmbeddingInfinilm, T, T, T, T, Bool, T);
INSTANTIATE(RotaryEmbedding, T, T, Maybe, T, Int, Bool, Int, Bool);
INSTANTIATE(KvCachingInfinilm, T, T, T, T, T);
INSTANTIATE(PagedCachingInfinilm, T, T, T, T, T);
INSTANTIATE(ReshapeAndCacheFlash, T, T, T, T, T, String, T, T);
INSTANTIATE(PagedAttentionInfinilm, T, T, T, T, T, Maybe, Float, T);
INSTANTIATE(FlashAttnWithKvcache, T, T, T, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, MaybeDouble,
            Bool, Ints, Double, Bool, Int, Bool, T, Maybe);
INSTANTIATE(PagedAttentionPrefillInfinilm, T, T, T, T, T, T, Maybe, Float, T);
INSTANTIATE(FlashAttnVarlenFunc, T, T, T, T, T, Maybe, Maybe, Int, Int, Double, MaybeDouble, Bool, Ints, Double, Bool,
            Bool, T, Maybe, Maybe);

} // namespace infini::ops
