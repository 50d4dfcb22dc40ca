// A one-layer decoder with random weights and a paged cache, written against InfiniOps' legacy operators.
// Usage: engine [BLOCK_SIZE]
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "base/gelutanh_infinilm.h"
#include "base/paged_attention_infinilm.h"
#include "base/paged_caching_infinilm.h"
#include "base/silu_and_mul_infinilm.h"
#include "buffer.h"

namespace ops = infini::ops;
using ops::DataType;
using simulator::Buffer;
using simulator::get;
using simulator::set;

constexpr size_t kBatch = 2, kHeads = 2, kKvHeads = 1, kHeadSize = 64, kWidth = kHeads * kHeadSize;
constexpr size_t kVocabulary = 100, kSteps = 20;
constexpr auto kDtype = DataType::kBFloat16;

// Each sequence's row of `out` is its row of `x` times `weight`.
void project(const ops::Tensor &x, const ops::Tensor &weight, const ops::Tensor &out) {
    const size_t rows = weight.size(0), columns = weight.size(1);
    for (size_t i = 0; i < out.numel(); ++i) {
        double sum = 0;
        for (size_t r = 0; r < rows; ++r) sum += get(x, i / columns * rows + r) * get(weight, r * columns + i % columns);
        set(out, i, 3 * sum / std::sqrt(rows));
    }
}

class Engine {
public:
    explicit Engine(size_t block_size)
        : block_size_{block_size},
          width_{(kSteps + block_size - 1) / block_size},
          k_cache_{{kBatch * width_, kKvHeads, block_size, kHeadSize}, kDtype},
          v_cache_{{kBatch * width_, kKvHeads, block_size, kHeadSize}, kDtype},
          table_{{kBatch, width_}, DataType::kInt32} {
        for (size_t i = 0; i < kBatch * width_; ++i) set(table_.tensor(), i, kBatch * width_ - 1 - i);
    }

    // Replaces each sequence's token with its next.
    void step(size_t position, size_t (&tokens)[kBatch]) {
        const Buffer x{{kBatch, kWidth}, kDtype}, attended{{kBatch, kHeads, kHeadSize}, kDtype};
        const Buffer gates{{kBatch, 2 * kWidth}, kDtype}, logits{{kBatch, kVocabulary}, DataType::kFloat32};
        for (size_t i = 0; i < kBatch * kWidth; ++i) {
            set(x.tensor(), i, get(embedding_.tensor(), tokens[i / kWidth] * kWidth + i % kWidth));
        }
        attend(position, x.tensor(), attended.tensor());
        project(attended.tensor(), up_.tensor(), gates.tensor());
        ops::SiluAndMulInfinilm::Call(handle_, config_, gates.tensor(), x.tensor());
        ops::GelutanhInfinilm::Call(handle_, config_, x.tensor(), x.tensor());
        project(x.tensor(), head_.tensor(), logits.tensor());
        for (size_t b = 0; b < kBatch; ++b) {
            const auto logit = [&](size_t token) { return get(logits.tensor(), b * kVocabulary + token); };
            for (size_t token = 0; token < kVocabulary; ++token) tokens[b] = logit(token) > logit(tokens[b]) ? token : tokens[b];
        }
    }

private:
    void attend(size_t position, const ops::Tensor &x, const ops::Tensor &out) {
        const Buffer queries{{kBatch, kHeads, kHeadSize}, kDtype};
        const Buffer keys{{kBatch, kKvHeads, kHeadSize}, kDtype}, values{{kBatch, kKvHeads, kHeadSize}, kDtype};
        const Buffer slot_buffer{{kBatch}, DataType::kInt64}, length_buffer{{kBatch}, DataType::kInt32};
        const ops::Tensor q = queries.tensor(), k = keys.tensor(), v = values.tensor();
        const ops::Tensor slots = slot_buffer.tensor(), lengths = length_buffer.tensor();
        const ops::Tensor k_cache = k_cache_.tensor(), v_cache = v_cache_.tensor(), table = table_.tensor();
        const std::optional<ops::Tensor> slopes;
        project(x, query_.tensor(), q);
        project(x, key_.tensor(), k);
        project(x, value_.tensor(), v);
        for (size_t b = 0; b < kBatch; ++b) {
            set(slots, b, get(table, b * width_ + position / block_size_) * block_size_ + position % block_size_);
            set(lengths, b, position + 1);
        }
        ops::PagedCachingInfinilm::Call(handle_, config_, k, v, slots, k_cache, v_cache);
        ops::PagedAttentionInfinilm::Call(handle_, config_, q, k_cache, v_cache, table, lengths, slopes, 0.5f, out);
    }

    const size_t block_size_, width_;
    const Buffer k_cache_, v_cache_, table_;
    const Buffer embedding_{{kVocabulary, kWidth}, kDtype, 1}, head_{{kWidth, kVocabulary}, kDtype, 2};
    const Buffer query_{{kWidth, kWidth}, kDtype, 3}, up_{{kWidth, 2 * kWidth}, kDtype, 4};
    const Buffer key_{{kWidth, kKvHeads * kHeadSize}, kDtype, 5}, value_{{kWidth, kKvHeads * kHeadSize}, kDtype, 6};
    ops::Handle handle_;
    ops::Config config_;
};

int main(int argc, char **argv) {
    const long block_size = argc > 1 ? std::atol(argv[1]) : 16;
    if (block_size < 1 || block_size > 4096) {
        std::fprintf(stderr, "BLOCK_SIZE is %s; needs a number from 1 to 4096\n", argv[1]);
        return 2;
    }
    Engine engine(block_size);
    size_t tokens[kBatch] = {1, 2};
    std::printf("tokens:");
    for (size_t position = 0; position < kSteps; ++position) {
        engine.step(position, tokens);
        std::printf(" %zu/%zu", tokens[0], tokens[1]);
    }
    std::printf("\n");
}
