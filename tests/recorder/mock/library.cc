#include <cstring>
#include <stdexcept>

#include "mock.h"

thread_local uint64_t mock::digest;

Steps mock::packed(const Sizes &shape) {
    Steps steps(shape.size(), 1);
    for (size_t axis = shape.size(); axis-- > 1;) steps[axis - 1] = steps[axis] * shape[axis];
    return steps;
}

static void see(double number) { mock::digest = mock::digest * 31 + int64_t(number * 64); }
static void see(const void *address) { see(double(uintptr_t(address) % 16)); }
static void see(const infinicore::Tensor &tensor) { see(tensor.impl->described.sizes.size()), see(tensor.impl.use_count()); }
static void see(const infini::ops::Tensor &tensor) { see(int(tensor.type)); }
static void see(infini::rt::DataType type) { see(int(type)); }
static void see(infinicore::nn::RoPE::Algo algo) { see(int(algo)); }
static void see(const std::string &text) { see(text.size()); }
static void see(const std::vector<int64_t> &numbers) { see(numbers[0]); }
template <typename T>
static void see(const std::optional<T> &maybe) { maybe ? see(*maybe) : see(-1); }
template <typename... Args>
static void see_all(const Args &...args) { (see(args), ...); }

size_t InfiniopTensorDescriptor::ndim() const { return sizes.size(); }
size_t InfiniopTensorDescriptor::dim(size_t axis) const { return sizes[axis]; }
ptrdiff_t InfiniopTensorDescriptor::stride(size_t axis) const { return steps[axis]; }
int InfiniopTensorDescriptor::dtype() const { return type; }

// Every descriptor has one address, as happens when the last was freed.
static thread_local char descriptor;

int infiniopCreatePagedAttentionDescriptor(Handle *, void **made, Described, Described, Described, Described, Described,
                                           Described, Described, float scale) {
    return *made = &descriptor, see(scale), 0;
}
int infiniopPagedAttention(void *, void *, size_t size, Data a, Data b, Data c, Data d, Data e, Data f, Data g, void *h) {
    return see_all(size, a, b, c, d, e, f, g, h), 12;
}
int infiniopCreateRandomSampleDescriptor(Handle *, void **made, Described, Described) { return *made = &descriptor, 0; }
int infiniopRandomSample(void *, void *, size_t, Data a, Data b, float c, float d, int e, float f, void *g) {
    return see_all(a, b, c, d, e, f, g), 0;
}

namespace infini {
const rt::DataType &rt::TensorView::dtype() const { return type; }

rt::TensorView::TensorView(const Sizes &sizes, DataType dtype) : type{dtype} {
    const Steps steps = mock::packed(sizes);
#if LAYOUT == 1
    shape = sizes, strides = steps;
#else
    for (rank = stride_rank = 0; rank < sizes.size(); stride_rank = ++rank) {
        shape[rank] = sizes[rank], strides[rank] = steps[rank];
    }
#endif
}

namespace ops {
template <typename Key, rt::Device::Type device, size_t index>
template <typename... Args>
void Operator<Key, device, index>::Call(const Handle &, const Config &, const Args &...args) { see_all(args...); }

#define INSTANTIATE(Name, ...) template void Operator<Name##Infinilm>::Call(const Handle &, const Config &, __VA_ARGS__);
OPERATORS(INSTANTIATE)
}
}

namespace infinicore {
const Sizes &TensorImpl::shape() const { return described.sizes; }
const Steps &TensorImpl::strides() const { return described.steps; }
int TensorImpl::dtype() const { return described.type; }
Device TensorImpl::device() const { return {1, 2}; }
const void *TensorImpl::data() const { return reinterpret_cast<void *>(address); }

Tensor::Tensor(const Sizes &shape, Type type, const Steps &strides, uintptr_t address)
    : impl{new TensorImpl{{type, shape, strides.empty() ? mock::packed(shape) : strides}, address}} {}

namespace op {
#define DEFINE_IN_PLACE(name, Class, parameters, ...)                              \
    void name##_(Tensor out, UNPACK parameters) { Class::execute(out, __VA_ARGS__); } \
    void Class::execute(Tensor out, UNPACK parameters) { see_all(out, __VA_ARGS__), Class##_backend(out, __VA_ARGS__); }
#define DEFINE(name, Class, parameters, ...)                 \
    DEFINE_IN_PLACE(name, Class, parameters, __VA_ARGS__)    \
    Tensor name(UNPACK parameters) { Tensor out{{7}}; return name##_(out, __VA_ARGS__), out; }
#define UNPACK(...) __VA_ARGS__
#define NO_BACKEND(Class) template <typename... Args> static void Class##_backend(const Args &...) {}
NO_BACKEND(PagedAttentionPrefill) NO_BACKEND(MultiheadAttentionVarlen) NO_BACKEND(MhaKVCache) NO_BACKEND(RoPE)
NO_BACKEND(RandomSample) NO_BACKEND(KVCaching)

void replay() { infiniopPagedAttention(&descriptor, nullptr, 0, 0, 0, 0, 0, 0, 0, 0, nullptr); }

static void PagedAttention_backend(In out, In q, In, In, In, In, const Maybe &, float scale) {
    if (scale < 0) throw std::invalid_argument("a negative scale");
    Handle handle{1, 2};
    void *made;
    const Described a = &out.impl->described, b = &q.impl->described;
    infiniopCreatePagedAttentionDescriptor(&handle, &made, a, b, b, b, b, b, nullptr, scale);
    replay();
}

static void PagedCaching_backend(In k_cache, In, In k, In, In slots) {
    using infini::ops::Tensor;
    const Tensor cache{k_cache.impl->shape()}, rows{k.impl->shape()}, where{slots.impl->shape(), infini::rt::DataType::kInt64};
    infini::ops::PagedCachingInfinilm::Call({}, infini::ops::Config{}, rows, rows, where, cache, cache);
}

DEFINE(paged_attention, PagedAttention, (In a, In b, In c, In d, In e, Maybe f, float g), a, b, c, d, e, f, g)
DEFINE(paged_attention_prefill, PagedAttentionPrefill,
       (Tensor a, Tensor b, Tensor c, Tensor d, Tensor e, Tensor f, Maybe g, float h), a, b, c, d, e, f, g, h)
DEFINE(mha_varlen, MultiheadAttentionVarlen, (In a, In b, In c, In d, In e, Maybe f, int g, int h, Maybe i, float j),
       a, b, c, d, e, f, g, h, i, j)
DEFINE(mha_kvcache, MhaKVCache, (In a, In b, In c, In d, In e, Maybe f, float g), a, b, c, d, e, f, g)
DEFINE(rope, RoPE, (In a, In b, In c, In d, nn::RoPE::Algo e), a, b, c, d, e)
DEFINE(random_sample, RandomSample, (Tensor a, float b, float c, int d, float e), a, b, c, d, e)
DEFINE_IN_PLACE(paged_caching, PagedCaching, (Tensor a, In b, In c, In d), a, b, c, d)
DEFINE_IN_PLACE(kv_caching, KVCaching, (Tensor a, In b, In c, In d), a, b, c, d)
}
}
