// Calls every legacy operator, in many styles, and prints the results. Its output must not change when it migrates.
#include <cstdio>
#include <map>
#include <string>

#include "base/causal_softmax_infinilm.h"
#include "base/conv_infinilm.h"
#include "base/gelu_infinilm.h"
#include "base/gelutanh_infinilm.h"
#include "base/kv_caching_infinilm.h"
#include "base/paged_attention_infinilm.h"
#include "base/paged_attention_prefill_infinilm.h"
#include "base/paged_caching_infinilm.h"
#include "base/random_sample_infinilm.h"
#include "base/rearrange_infinilm.h"
#include "base/relu_infinilm.h"
#include "base/rotary_embedding_infinilm.h"
#include "base/scaled_softmax_infinilm.h"
#include "base/sigmoid_infinilm.h"
#include "base/silu_and_mul_infinilm.h"
#include "base/softmax_infinilm.h"
#include "base/top_k_top_p_sample_infinilm.h"
#include "base/topksoftmax_infinilm.h"
#include "base/zeros_infinilm.h"
#include "buffer.h"
#include "core.h"

namespace ops = infini::ops;
using ops::Tensor;
using simulator::Buffer;
using Ints = std::vector<int64_t>;
using Maybe = std::optional<Tensor>;

constexpr auto kHalf = ops::DataType::kBFloat16, kFloat = ops::DataType::kFloat32;
constexpr auto kInt = ops::DataType::kInt32, kLong = ops::DataType::kInt64;
static ops::Handle handle;
static ops::Config config;
static int evaluations;

template <typename T, typename Unused = void>
T counted(T value) {
    ++evaluations;
    return value;
}

void show(const char *name, const Buffer &buffer) {
    double sum = 0;
    for (size_t i = 0; i < buffer.tensor().numel(); ++i) sum += simulator::get(buffer.tensor(), i) * (i % 1009 + 1);
    std::printf("%s: %.9g after %d evaluations\n", name, sum, evaluations);
}

void elementwise() {
    const Buffer x{{2, 3, 4}, kFloat, 1}, y{{2, 3, 4}, kFloat}, half{{2, 3, 2}, kFloat};
    ops::ReluInfinilm::Call(handle, config, x.tensor(), y.tensor());
    show("relu", y);
    infini::ops::Operator<infini::ops::SigmoidInfinilm>::Call(x.tensor(), counted<Tensor, int>(y.tensor()));
    show("sigmoid", y);
    using Gate = ops::SiluAndMulInfinilm;
    Gate::Call(handle, config, x.tensor(), half.tensor());
    show("silu_and_mul", half);
    ops::GeluInfinilm::Call(handle, config, x.tensor(), std::string{}, y.tensor());
    show("gelu", y);
    for (const char *mode : {"", "none"})
        ops::GeluInfinilm::Call(handle, config, y.tensor(), counted(std::string{mode}), y.tensor());
    show("gelu of any spelling", y);
    ops::GelutanhInfinilm::Call(handle, config, x.tensor(),  // in
                                y.tensor()                   // out
    );
    show("gelutanh", y);
    ops::SoftmaxInfinilm::Call(handle, config, x.tensor(), int64_t{1}, std::optional<ops::DataType>{}, y.tensor());
    show("softmax", y);
    const Buffer rows{{2, 5}, kFloat, 2};
    ops::ScaledSoftmaxInfinilm::Call(handle, config, rows.tensor(), evaluations < 9 ? 0.5 : 2.0, rows.tensor());
    show("scaled_softmax", rows);
    ops::CausalSoftmaxInfinilm::Call(handle, config, x.tensor(), y.tensor());
    show("causal_softmax", y);
    ops::RearrangeInfinilm::Call(x.tensor(), y.tensor());
    show("rearrange", y);
    ops::ZerosInfinilm::Call(handle, config, y.tensor(), y.tensor());
    show("zeros", y);
}

void convolution(int style) {
    const Buffer x{{1, 2, 5, 6}, kFloat, 1}, w{{3, 2, 2, 2}, kFloat, 2}, bias{{3}, kFloat, 3}, y{{1, 3, 3, 5}, kFloat};
    const Ints padding{1, 0}, stride{2, 1}, ones{1, 1};
    switch (style) {
    case 0:
        ops::ConvInfinilm::Call(handle, config, x.tensor(), w.tensor(), Maybe{}, padding, stride, ones, int64_t{1},
                                y.tensor());
        break;
    case 1:
        ++evaluations;
        ops::ConvInfinilm::Call(handle, config, x.tensor(), w.tensor(), Maybe{bias.tensor()}, counted(padding),
                                counted(stride), counted(ones), int64_t{1}, y.tensor());
        break;
    default:
        ops::ConvInfinilm::Call(x.tensor(), w.tensor(), Maybe{}, Ints{1, 0}, Ints{2, 1}, Ints{1, 1}, int64_t{1},
                                y.tensor());
    }
    show("conv", y);
}

void attention(size_t page, ops::DataType index) {
    const Buffer k{{3, 2, page, 8}, kHalf, 1}, v{{3, 2, page, 8}, kHalf, 2}, slopes{{4}, kFloat, 3};
    const Buffer table{{2, 1}, index, {2, 0}}, lengths{{2}, index, {5, 3}};
    const Buffer q{{2, 4, 8}, kHalf, 4}, out{{2, 4, 8}, kHalf};
    const Buffer new_k{{2, 2, 8}, kHalf, 5}, new_v{{2, 2, 8}, kHalf, 6}, slots{{2}, kLong, {2.0 * page + 4, 2}};
    ops::PagedCachingInfinilm::Call(handle, config, new_k.tensor(), new_v.tensor(), slots.tensor(), k.tensor(),
                                    counted(v.tensor()));
    show("paged_caching k", k);
    show("paged_caching v", v);
    if (page)
        ops::PagedAttentionInfinilm::Call(handle, config, q.tensor(), k.tensor(), v.tensor(), table.tensor(),
                                          lengths.tensor(), Maybe{slopes.tensor()}, counted(0.5f), out.tensor());
    else
        std::puts("unreached");
    show("paged_attention", out);
    ops::PagedAttentionInfinilm::Call(q.tensor(), k.tensor(), v.tensor(), table.tensor(), lengths.tensor(), Maybe{},
                                      0.25f, out.tensor());
    show("paged_attention with no handle", out);
}

// The queries' storage lasts only to the end of the statement.
void attention_to_a_temporary(size_t page) {
    const Buffer k{{1, 1, page, 8}, kHalf, 1}, table{{1, 1}, kInt}, lengths{{1}, kInt, std::vector{7.0}};
    const Buffer out{{1, 2, 8}, kHalf};
    ops::PagedAttentionInfinilm::Call(handle, counted(config), Buffer({1, 2, 8}, kHalf, 2).tensor(), k.tensor(),
                                      k.tensor(), table.tensor(), lengths.tensor(), Maybe{}, 1.0f, out.tensor());
    ops::PagedAttentionInfinilm::Call(handle, config, Buffer({1, 2, 8}, kHalf, 3).tensor(), k.tensor(), k.tensor(),
                                      table.tensor(), lengths.tensor(), Maybe{}, 1.0f, out.tensor());
    show("paged_attention to a temporary", out);
}

void prefill() {
    const Buffer k{{3, 2, 256, 8}, kHalf, 1}, v{{3, 2, 256, 8}, kHalf, 2}, slopes{{4}, kFloat, 3};
    const Buffer table{{2, 1}, kInt, {2, 0}}, lengths{{2}, kInt, {5, 3}}, offsets{{3}, kInt, {0, 2, 5}};
    const Buffer q{{5, 4, 8}, kHalf, 4}, out{{5, 4, 8}, kHalf};
    ops::PagedAttentionPrefillInfinilm::Call(handle, config, counted(q.tensor()), k.tensor(), v.tensor(),
                                             table.tensor(), lengths.tensor(), offsets.tensor(),
                                             Maybe{slopes.tensor()}, 0.5f, out.tensor());
    show("paged_attention_prefill", out);
}

void dense_cache() {
    const Buffer keys{{2, 2, 4, 2}, kFloat, 1}, values{{2, 2, 4, 2}, kFloat, 2}, past{{2}, kInt, {3, 1}};
    const Buffer k{{2, 2, 1, 2}, kFloat, 3}, v{{2, 2, 1, 2}, kFloat, 4};
    ops::KvCachingInfinilm::Call(handle, config, k.tensor(), v.tensor(), past.tensor(), keys.tensor(), values.tensor());
    show("kv_caching k", keys);
    show("kv_caching v", values);
}

void rotary(int style) {
    const Buffer x{{2, 2, 4}, kFloat, 1}, y{{2, 2, 4}, kFloat}, positions{{2}, kLong, {1, 0}};
    const Buffer sin{{2, 2}, kFloat, {0.1, 0.2, 0.3, 0.4}}, cos{{2, 2}, kFloat, {0.5, 0.6, 0.7, 0.8}};
    ops::RotaryEmbeddingInfinilm::Call(handle, config, x.tensor(), positions.tensor(), sin.tensor(), cos.tensor(),
                                       style == 2, counted(y.tensor()));
    show("rotary_embedding", y);
}

void choices() {
    const Buffer logits{{4, 50}, kFloat, 1}, row{{50}, kFloat, 2}, k{{1}, kInt, std::vector{9.0}};
    const Buffer tokens{{4}, kInt}, best{{1}, kInt}, weights{{4, 2}, kFloat}, experts{{4, 2}, kInt};
    ops::TopKTopPSampleInfinilm::Call(handle, config, logits.tensor(), Maybe{k.tensor()}, Maybe{}, ~uint64_t{5},
                                      uint64_t{3}, tokens.tensor());
    show("top_k_top_p_sample", tokens);
    ops::RandomSampleInfinilm::Call(handle, config, row.tensor(), 0.5f, 1.0f, int64_t{1}, 1.0f, best.tensor());
    show("random_sample", best);
    ops::TopksoftmaxInfinilm::Call(handle, config, logits.tensor(), int64_t{2}, true, weights.tensor(),
                                   experts.tensor());
    show("topksoftmax weights", weights);
    show("topksoftmax experts", experts);
}

// An adapter that plans and then runs, as InfiniCore's do.
namespace infinicore::gating {

using op::infiniops::TensorMeta;

struct Planned {
    TensorMeta scores, weights, experts;
    graph::GraphTensor scores_tensor, weights_tensor, experts_tensor;
    size_t count;
};

void run(const Planned *it) {
    ops::TopksoftmaxInfinilm::Call(handle, config, it->scores.tensor(it->scores_tensor),
                                   static_cast<int64_t>(it->count), it->count > 1,
                                   it->weights.tensor(it->weights_tensor), it->experts.tensor(it->experts_tensor));
}

void plan_and_run() {
    const Buffer scores{{4, 50}, kFloat, 1}, weights{{4, 3}, kFloat}, experts{{4, 3}, kInt};
    const Tensor s{scores}, w{weights}, e{experts};
    INFINICORE_ASSERT(s->is_contiguous());
    const Planned planned{TensorMeta(s), TensorMeta(w), TensorMeta(e), s, w, e, 3};
    run(&planned);
    show("planned weights", weights);
    show("planned experts", experts);
}

} // namespace infinicore::gating

// Calls of InfiniCore, as InfiniLM makes them.
void model(bool is_first) {
    const Buffer keys{{3, 2, 256, 8}, kHalf, 1}, values{{3, 2, 256, 8}, kHalf, 2};
    const Buffer pages{{2, 1}, kInt, {2, 0}}, totals{{2}, kInt, {5, 3}}, starts{{3}, kInt, {0, 1, 2}};
    const Buffer queries{{2, 4, 8}, kHalf, 4}, result{{2, 4, 8}, kHalf};
    const infinicore::Tensor q{queries}, k{keys}, v{values}, out{result}, lengths{totals}, offsets{starts};
    const std::optional<infinicore::Tensor> table{pages};
    infinicore::op::paged_attention_(out, is_first ? q : out, k, v, table.value(), lengths, std::nullopt, 0.5f);
    show("infinicore paged_attention", result);
    infinicore::op::paged_attention_prefill_(out, q, k, v, *table, lengths, offsets, std::nullopt, 0.25f);
    show("infinicore paged_attention_prefill", result);
}

int main() {
    elementwise();
    for (int style : {0, 1, 2}) convolution(style), rotary(style);
    attention(256, kInt);
    attention_to_a_temporary(256);
    prefill();
    dense_cache();
    choices();
    infinicore::gating::plan_and_run();
    model(true);
#ifdef WITH_MISFITS
    attention(16, kInt);
    attention(256, kLong);
    attention_to_a_temporary(16);
#endif
}
