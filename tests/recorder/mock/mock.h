// A mock of the three interfaces that the recorder watches. The compiler mangles the names, not the recorder's table.
// Each function only adds its arguments to `mock::digest`, so that a call which arrives changed shows.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

using Sizes = std::vector<size_t>;
using Steps = std::vector<ptrdiff_t>;

namespace mock {
extern thread_local uint64_t digest;
Steps packed(const Sizes &shape);
}

struct InfiniopTensorDescriptor {
    int type;
    Sizes sizes;
    Steps steps;
    size_t ndim() const;
    size_t dim(size_t) const;
    ptrdiff_t stride(size_t) const;
    int dtype() const;
};

extern "C" {
struct Handle { int device, index; };
using Described = const InfiniopTensorDescriptor *;
using Data = const void *;
int infiniopCreatePagedAttentionDescriptor(Handle *, void **, Described, Described, Described, Described, Described,
                                           Described, Described, float);
int infiniopPagedAttention(void *, void *, size_t, Data, Data, Data, Data, Data, Data, Data, void *);
int infiniopCreateRandomSampleDescriptor(Handle *, void **, Described, Described);
int infiniopRandomSample(void *, void *, size_t, Data, Data, float, float, int, float, void *);
}

namespace infini::rt {
enum class DataType : int8_t { kInt32 = 2, kInt64 = 3, kBFloat16 = 9, kFloat32 = 10 };
struct Device {
    enum class Type { kNvidia = 1, kCount = 10 };
    Type type = Type::kNvidia;
    int index = 3;
};
struct TensorView {
    TensorView(const Sizes &shape, DataType = DataType::kBFloat16);
    const DataType &dtype() const;
    void *data = nullptr;
#if LAYOUT == 1
    Sizes shape;
    DataType type;
    Device device;
    Steps strides;
#else
    size_t shape[LAYOUT];
    ptrdiff_t strides[LAYOUT];
    uint32_t rank, stride_rank;
    DataType type;
    Device device;
#endif
};
}

namespace infini::ops {
using Tensor = rt::TensorView;
struct Handle {};
struct Config {};

template <typename Key, rt::Device::Type = rt::Device::Type::kCount, size_t = 0>
struct Operator {
    template <typename... Args>
    static void Call(const Handle &, const Config &, const Args &...);
    template <typename... Args>
    static void Call(const Tensor first, const Args &...args) { Call({}, Config{}, first, args...); }
};

#define TENSOR const Tensor &
#define MAYBE const std::optional<Tensor> &
#define INTS const std::vector<int64_t> &
#define OPERATORS(X)                                                                                      \
    X(PagedAttention, TENSOR, TENSOR, TENSOR, TENSOR, TENSOR, MAYBE, const float &, TENSOR)               \
    X(PagedAttentionPrefill, TENSOR, TENSOR, TENSOR, TENSOR, TENSOR, TENSOR, MAYBE, const float &, TENSOR) \
    X(PagedCaching, TENSOR, TENSOR, TENSOR, TENSOR, TENSOR)                                               \
    X(KvCaching, TENSOR, TENSOR, TENSOR, TENSOR, TENSOR)                                                  \
    X(RotaryEmbedding, TENSOR, TENSOR, TENSOR, TENSOR, const bool &, TENSOR)                              \
    X(RandomSample, TENSOR, const float &, const float &, const int64_t &, const float &, TENSOR)         \
    X(TopKTopPSample, TENSOR, MAYBE, MAYBE, const uint64_t &, const uint64_t &, TENSOR)                   \
    X(Topksoftmax, TENSOR, const int64_t &, const bool &, TENSOR, TENSOR)                                 \
    X(Gelu, TENSOR, const std::string &, TENSOR)                                                          \
    X(Softmax, TENSOR, const int64_t &, const std::optional<rt::DataType> &, TENSOR)                      \
    X(ScaledSoftmax, TENSOR, const double &, TENSOR)                                                      \
    X(Conv, TENSOR, TENSOR, MAYBE, INTS, INTS, INTS, const int64_t &, TENSOR)                             \
    X(Gelutanh, TENSOR, TENSOR) X(Relu, TENSOR, TENSOR) X(Sigmoid, TENSOR, TENSOR) X(SiluAndMul, TENSOR, TENSOR) \
    X(CausalSoftmax, TENSOR, TENSOR) X(Rearrange, TENSOR, TENSOR) X(Zeros, TENSOR, TENSOR)
#define DECLARE(Name, ...) struct Name##Infinilm : Operator<Name##Infinilm> {};
OPERATORS(DECLARE)
}

namespace infinicore {
enum Type { I32 = 5, I64 = 6, F32 = 13, BF16 = 19 };
struct Device { int type; size_t index; };
struct TensorImpl {
    InfiniopTensorDescriptor described;
    uintptr_t address;
    const Sizes &shape() const;
    const Steps &strides() const;
    int dtype() const;
    Device device() const;
    const void *data() const;
};
struct Tensor {
    Tensor(const Sizes &shape, Type = BF16, const Steps &strides = {}, uintptr_t address = 0);
    std::shared_ptr<TensorImpl> impl;
};
namespace nn { struct RoPE { enum class Algo { GPT_J, GPT_NEOX }; }; }

namespace op {
using In = const Tensor &;
using Maybe = std::optional<Tensor>;
#define ENTRY_POINTS(X)                                                                                    \
    X(paged_attention, PagedAttention, In a, In b, In c, In d, In e, Maybe f, float g)                     \
    X(paged_attention_prefill, PagedAttentionPrefill, Tensor a, Tensor b, Tensor c, Tensor d, Tensor e, Tensor f, \
      Maybe g, float h)                                                                                    \
    X(mha_varlen, MultiheadAttentionVarlen, In a, In b, In c, In d, In e, Maybe f, int g, int h, Maybe i, float j) \
    X(mha_kvcache, MhaKVCache, In a, In b, In c, In d, In e, Maybe f, float g)                             \
    X(rope, RoPE, In a, In b, In c, In d, nn::RoPE::Algo e)                                                \
    X(random_sample, RandomSample, Tensor a, float b, float c, int d, float e)
#define DECLARE_IN_PLACE(name, Class, ...) \
    void name##_(Tensor out, __VA_ARGS__); \
    struct Class { static void execute(Tensor out, __VA_ARGS__); };
#define DECLARE_ALL(name, Class, ...) DECLARE_IN_PLACE(name, Class, __VA_ARGS__) Tensor name(__VA_ARGS__);
ENTRY_POINTS(DECLARE_ALL)
DECLARE_IN_PLACE(paged_caching, PagedCaching, Tensor a, In b, In c, In d)
DECLARE_IN_PLACE(kv_caching, KVCaching, Tensor a, In b, In c, In d)

// Runs again what the last `paged_attention` handed to the C API, as a recorded graph does.
void replay();
}
}
