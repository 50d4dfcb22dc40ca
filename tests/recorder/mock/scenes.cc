// What a program does with the mock library. `play` runs the scene of a name, and prints what the library saw.
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "mock.h"

using infinicore::Tensor;
using infinicore::I32;
using View = infini::ops::Tensor;
using infini::rt::DataType;

const Tensor q{{2, 4, 64}}, paged{{9, 2, 256, 64}}, table{{2, 3}, I32}, lens{{2}, I32}, offsets{{3}, I32};

void decode(const Tensor &query = q, const Tensor &cache = paged, float scale = 0.5f) {
    infinicore::op::paged_attention_(query, query, cache, cache, table, lens, std::nullopt, scale);  // decode
}

void small_pages() {
    const Tensor cache{{9, 2, 16, 64}};
    infinicore::op::paged_attention_(  // small pages
        q, q, cache, cache, table, lens,
        std::nullopt, 0.5f);
}

void entry_points() {
    using namespace infinicore::op;
    const Tensor token_major{{9, 256, 2, 64}}, rows{{2, 2, 64}}, slopes{{4}, infinicore::F32}, one{{2, 1, 4, 64}};
    const Tensor slots{{2}, infinicore::I64}, angles{{50, 32}}, dense{{2, 2, 30, 64}}, fresh{{2, 2, 1, 64}};
    const Tensor logits{{100}}, token{Sizes{}, I32};
    const auto gpt_j = infinicore::nn::RoPE::Algo::GPT_J;
#define IN_PLACE(name, Class, ...) name##_(__VA_ARGS__), Class::execute(__VA_ARGS__)
#define ALL(name, Class, out, ...) IN_PLACE(name, Class, out, __VA_ARGS__), mock::digest += name(__VA_ARGS__).impl->shape()[0]
    ALL(paged_attention, PagedAttention, q, q, paged, paged, table, lens, slopes, 0.25f);
    ALL(paged_attention_prefill, PagedAttentionPrefill, q, q, paged, paged, table, lens, offsets, slopes, 0.25f);
    ALL(mha_varlen, MultiheadAttentionVarlen, q, q, token_major, token_major, offsets, offsets, table, 5, 700, slopes, 0.25f);
    ALL(mha_kvcache, MhaKVCache, one, one, token_major, token_major, lens, table, slopes, 0.25f);
    ALL(rope, RoPE, q, q, slots, angles, angles, gpt_j);
    ALL(random_sample, RandomSample, token, logits, 0.5f, 0.75f, 3, 2.0f);
    IN_PLACE(paged_caching, PagedCaching, paged, paged, rows, rows, slots);
    IN_PLACE(kv_caching, KVCaching, dense, dense, fresh, fresh, lens);
}

void operators() {
    using namespace infini::ops;
    const infini::ops::Handle h;
    const Config c;
    const View q{{2, 4, 64}}, paged{{9, 2, 256, 64}}, rows{{2, 2, 64}}, angles{{50, 32}}, x{{2, 8}}, half{{2, 4}};
    const View table{{2, 3}, DataType::kInt32}, lens{{2}, DataType::kInt32}, offsets{{3}, DataType::kInt32};
    const View slots{{2}, DataType::kInt64}, dense{{2, 2, 30, 64}}, fresh{{2, 2, 1, 64}}, wide{{2, 8}, DataType::kFloat32};
    const std::optional<View> none, slopes{View{{4}, DataType::kFloat32}};
    using Ints = std::vector<int64_t>;
    PagedAttentionInfinilm::Call(h, c, q, paged, paged, table, lens, slopes, 0.25f, q);
    PagedAttentionPrefillInfinilm::Call(h, c, q, paged, paged, table, lens, offsets, none, 0.25f, q);
    PagedCachingInfinilm::Call(h, c, rows, rows, slots, paged, paged);
    KvCachingInfinilm::Call(h, c, fresh, fresh, lens, dense, dense);
    RotaryEmbeddingInfinilm::Call(h, c, q, slots, angles, angles, true, q);
    RandomSampleInfinilm::Call(h, c, View{{100}}, 0.5f, 0.75f, int64_t{3}, 2.0f, View{{}, DataType::kInt32});
    TopKTopPSampleInfinilm::Call(h, c, x, std::optional{lens}, none, uint64_t{1}, uint64_t{2}, lens);
    TopksoftmaxInfinilm::Call(h, c, x, int64_t{3}, true, View{{2, 3}, DataType::kFloat32}, table);
    GeluInfinilm::Call(h, c, x, std::string{"none"}, x);
    SoftmaxInfinilm::Call(h, c, x, int64_t{-1}, std::optional{DataType::kFloat32}, wide);
    ScaledSoftmaxInfinilm::Call(h, c, x, 0.1, x);
    ConvInfinilm::Call(h, c, q, View{{5, 4, 3}}, none, Ints{1}, Ints{2}, Ints{1}, int64_t{1}, View{{2, 5, 32}});
    GelutanhInfinilm::Call(h, c, x, x);
    ReluInfinilm::Call(h, c, x, x);
    SigmoidInfinilm::Call(h, c, x, x);
    SiluAndMulInfinilm::Call(h, c, x, half);
    CausalSoftmaxInfinilm::Call(h, c, x, x);
    RearrangeInfinilm::Call(h, c, x, x);
    ZerosInfinilm::Call(h, c, x, x);
}

void short_forms() {
    const View x{{2, 8}};
    for (int round = 0; round < 5; ++round) {
        infini::ops::ReluInfinilm::Call(x, x);  // first short form
        if (round % 2) infini::ops::ReluInfinilm::Call(x, x);  // second short form
    }
}

void c_api() {
    Handle handle{1, 2};
    void *made;
    const auto of = [](const Tensor &tensor) { return &tensor.impl->described; };
    const Data misaligned = reinterpret_cast<Data>(2);
    infiniopCreatePagedAttentionDescriptor(&handle, &made, of(q), of(q), of(paged), of(paged), of(table), of(lens), 0, 0.5f);
    mock::digest += infiniopPagedAttention(made, nullptr, 8, 0, misaligned, 0, 0, 0, 0, 0, nullptr);
    infiniopCreateRandomSampleDescriptor(&handle, &made, of(Tensor{Sizes{}, I32}), of(Tensor{{100}}));
    for (int step = 0; step < 5; ++step) infiniopRandomSample(made, nullptr, 0, 0, 0, step / 8.0f, 0.75f, step, 2.0f, 0);
}

void threads_and_forks() {
    std::thread threads[4];
    for (auto &thread : threads) thread = std::thread([] { for (int i = 0; i < 5000; ++i) decode(); });
    for (int child = 0; child < 10; ++child) {
        if (fork() == 0) decode(), decode(), _exit(0);
        wait(nullptr);
    }
    for (auto &thread : threads) thread.join();
}

// Microseconds that a call takes, at best.
template <typename Call>
void time(const char *name, Call call) {
    std::chrono::duration<double, std::micro> best{1e9};
    for (int round = 0; round < 200; ++round) {
        const auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < 500; ++i) call();
        best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
    }
    std::printf("%s: %.3f\n", name, best.count() / 500);
}

void timings() {
    using infini::ops::PagedAttentionInfinilm;
    const View x{{2, 4, 64}}, cache{{9, 2, 256, 64}}, pages{{2, 3}, DataType::kInt32}, sizes{{2}, DataType::kInt32};
    const std::optional<View> none;
    time("infinicore::op::paged_attention_", [] { decode(); });
    time("PagedAttentionInfinilm::Call", [&] {
        PagedAttentionInfinilm::Call({}, infini::ops::Config{}, x, cache, cache, pages, sizes, none, 0.5f, x);
    });
    void (*volatile short_form)(View, const View &, const View &, const View &, const View &, decltype((none)),
                                const float &, const View &) = PagedAttentionInfinilm::Call;
    time("its short form, not inlined", [&] { short_form(x, cache, cache, pages, sizes, none, 0.5f, x); });
}

extern "C" void play(const char *name) {
    const std::string scene = name;
    if (scene == "decode") for (int i = 0; i < 15; ++i) decode();
    if (scene == "small_pages") small_pages();
    if (scene == "entry_points") entry_points();
    if (scene == "operators") operators();
    if (scene == "short_forms") short_forms();
    if (scene == "c_api") c_api();
    if (scene == "threads_and_forks") threads_and_forks();
    if (scene == "timings") timings();
    if (scene == "replay") infinicore::op::replay();
    if (scene == "growing") for (size_t rows = 1; rows <= 3000; ++rows) decode(Tensor{{rows, 4, 64}}, paged, 1.0f / rows);
    if (scene == "endless") for (size_t heads = 1; heads <= 300; ++heads) decode(Tensor{{2, 2 * heads, 64}});
    if (scene == "odd_layouts") {
        decode(), decode(Tensor{{2, 4, 64}, infinicore::BF16, {}, 2}), decode(Tensor{{2, 4, 64}, infinicore::BF16, {512, 128, 2}});
        decode(Tensor{{2, 4, 64}, infinicore::BF16, {260, 65, 1}}), decode(q, Tensor{{9, 2, 255, 64}});
    }
    if (scene == "throw") {
        try {
            decode(q, paged, -1);
        } catch (const std::invalid_argument &error) {
            std::puts(error.what());
        }
    }
    std::printf("%s %lx\n", name, mock::digest), std::fflush(stdout);
    if (scene == "kill") raise(SIGKILL);
    if (scene == "wait") pause();
}

int main(int count, char **names) {
    for (int at = 1; at < count; ++at) play(names[at]);
    return 3;
}
