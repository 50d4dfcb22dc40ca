// What each operator of library.cc computes.
namespace infini::ops {
namespace {

using simulator::get;
using simulator::set;
using std::size_t;
using T = const Tensor &;
using Maybe = const std::optional<Tensor> &;
using MaybeInt = const std::optional<int64_t> &;
using MaybeDtype = const std::optional<DataType> &;
using Ints = const std::vector<int64_t> &;
using String = const std::string &;
using Row = std::vector<double>;

// Elementwise

void map(T in, T out, double (*function)(double)) {
    REQUIRE(in.numel() == out.numel());
    for (size_t i = 0; i < out.numel(); ++i) set(out, i, function(get(in, i)));
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double gelu(double x) { return x * (1 + std::erf(x / std::sqrt(2))) / 2; }
double gelu_tanh(double x) { return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2; }

void run(Relu, T in, T out) { map(in, out, [](double x) { return x < 0 ? 0 : x; }); }
void run(ReluInfinilm, T in, T out) { run(Relu{}, in, out); }
void run(Sigmoid, T in, T out) { map(in, out, logistic); }
void run(SigmoidInfinilm, T in, T out) { map(in, out, logistic); }
void run(GelutanhInfinilm, T in, T out) { map(in, out, gelu_tanh); }
void run(RearrangeInfinilm, T in, T out) { map(in, out, [](double x) { return x; }); }
void run(Copy, T in, bool, T out) { run(RearrangeInfinilm{}, in, out); }
void run(ZerosInfinilm, T in, T out) { map(in, out, [](double) { return 0.0; }); }

void run(GeluInfinilm, T in, String approximate, T out) {
    REQUIRE(approximate.empty() || approximate == "none");
    map(in, out, gelu);
}

void run(Gelu, T in, String approximate, T out) {
    REQUIRE(approximate == "tanh" || approximate == "none");
    map(in, out, approximate == "tanh" ? gelu_tanh : gelu);
}

void run(Fill, T, double value, T out) {
    for (size_t i = 0; i < out.numel(); ++i) set(out, i, value);
}

void run(SiluAndMul, T in, T out) {
    const size_t width = out.size(-1);
    for (size_t i = 0; i < out.numel(); ++i) {
        const size_t gate = i / width * 2 * width + i % width;
        set(out, i, get(in, gate) * logistic(get(in, gate)) * get(in, gate + width));
    }
}
void run(SiluAndMulInfinilm, T in, T out) { run(SiluAndMul{}, in, out); }

// Softmaxes

Row softmax(Row row) {
    double most = -INFINITY, sum = 0;
    for (double x : row) most = std::fmax(most, x);
    for (double &x : row) sum += x = std::exp(x - most);
    for (double &x : row) x /= sum;
    return row;
}

Row read(T in, size_t first, size_t count, size_t step = 1, double scale = 1) {
    Row row(count);
    for (size_t j = 0; j < count; ++j) row[j] = scale * get(in, first + j * step);
    return row;
}

void softmax_along(T in, int64_t dim, double scale, bool causal, T out) {
    const size_t width = in.size(dim);
    size_t step = 1;
    for (size_t axis = (dim + in.ndim()) % in.ndim() + 1; axis < in.ndim(); ++axis) step *= in.size(axis);
    for (size_t row = 0; row < in.numel() / width; ++row) {
        const size_t first = row / step * step * width + row % step;
        const size_t seen = causal ? width - in.size(-2) + row % in.size(-2) + 1 : width;
        const Row weights = softmax(read(in, first, seen, step, scale));
        for (size_t j = 0; j < width; ++j) set(out, first + j * step, j < seen ? weights[j] : 0);
    }
}

void run(Softmax, T in, int64_t dim, MaybeDtype, T out) { softmax_along(in, dim, 1, false, out); }
void run(SoftmaxInfinilm, T in, int64_t dim, MaybeDtype, T out) { softmax_along(in, dim, 1, false, out); }
void run(ScaledSoftmax, T in, double scale, T out) { softmax_along(in, -1, scale, false, out); }
void run(ScaledSoftmaxInfinilm, T in, double scale, T out) { softmax_along(in, -1, scale, false, out); }
void run(CausalSoftmax, T in, T out) { softmax_along(in, -1, 1, true, out); }
void run(CausalSoftmaxInfinilm, T in, T out) { softmax_along(in, -1, 1, true, out); }

// Convolution

void run(ConvInfinilm, T in, T weight, Maybe bias, Ints padding, Ints stride, Ints dilation, int64_t groups, T out) {
    const size_t filters = out.size(1), channels = weight.size(1), taps = weight.numel() / filters / channels;
    const size_t in_area = in.numel() / in.size(0) / in.size(1), out_area = out.numel() / out.size(0) / filters;
    for (size_t i = 0; i < out.numel(); ++i) {
        const size_t filter = i / out_area % filters;
        const size_t first = i / out_area / filters * in.size(1) + filter / (filters / groups) * channels;
        double sum = bias ? get(*bias, filter) : 0;
        for (size_t tap = 0; tap < taps; ++tap) {
            size_t place = 0, step = 1, o = i, t = tap;
            bool inside = true;
            for (size_t d = padding.size(); d--; o /= out.size(d + 2), t /= weight.size(d + 2), step *= in.size(d + 2)) {
                const size_t at = o % out.size(d + 2) * stride[d] + t % weight.size(d + 2) * dilation[d] - padding[d];
                inside &= at < in.size(d + 2);
                place += at * step;
            }
            for (size_t c = 0; inside && c < channels; ++c) {
                sum += get(in, (first + c) * in_area + place) * get(weight, (filter * channels + c) * taps + tap);
            }
        }
        set(out, i, sum);
    }
}

void run(Convolution, T in, T weight, Maybe bias, Ints stride, Ints padding, Ints dilation, bool transposed,
         Ints output_padding, int64_t groups, T out) {
    REQUIRE(!transposed && output_padding == std::vector<int64_t>(in.ndim() - 2));
    run(ConvInfinilm{}, in, weight, bias, padding, stride, dilation, groups, out);
}

// Experts and tokens

struct Choice {
    size_t index;
    double share;
};

// The `count` likeliest of a row's softmax, best first.
std::vector<Choice> likeliest(const Row &logits, size_t count) {
    Row shares = softmax(logits);
    std::vector<Choice> best;
    while (best.size() < count && best.size() < shares.size()) {
        size_t top = 0;
        for (size_t j = 0; j < shares.size(); ++j) top = shares[j] > shares[top] ? j : top;
        best.push_back({top, shares[top]});
        shares[top] = -1;
    }
    return best;
}

double total(const std::vector<Choice> &choices) {
    double sum = 0;
    for (auto choice : choices) sum += choice.share;
    return sum;
}

// How many choices it takes to reach a share.
size_t reaching(const std::vector<Choice> &choices, double share) {
    size_t count = 1;
    while (count < choices.size() && (share -= choices[count - 1].share) > 0) ++count;
    return count;
}

void run(TopksoftmaxInfinilm, T in, int64_t topk, bool norm, T values, T indices) {
    for (size_t row = 0; row < in.size(0); ++row) {
        const auto best = likeliest(read(in, row * in.size(1), in.size(1)), topk);
        for (int64_t r = 0; r < topk; ++r) {
            set(values, row * topk + r, best[r].share / (norm ? total(best) : 1));
            set(indices, row * topk + r, best[r].index);
        }
    }
}

void run(TopkSoftmax, T in, Maybe bias, Maybe is_padding, bool norm, T values, T indices, T token_expert_indices) {
    REQUIRE(!bias && !is_padding && in.dtype() != DataType::kFloat64);
    REQUIRE(in.IsContiguous() && values.IsContiguous() && indices.IsContiguous());
    REQUIRE(token_expert_indices.IsContiguous() && token_expert_indices.dtype() == DataType::kInt32);
    REQUIRE(token_expert_indices.numel() == values.numel());
    const size_t topk = values.size(1);
    run(TopksoftmaxInfinilm{}, in, topk, norm, values, indices);
    for (size_t i = 0; i < values.numel(); ++i) set(token_expert_indices, i, i % topk * in.size(0) + i / topk);
}

void run(RandomSampleInfinilm, T logits, float random, float topp, int64_t topk, float temperature, T out) {
    const bool greedy = !random || !topp || !temperature;
    const auto best = likeliest(read(logits, 0, logits.numel(), 1, greedy ? 1 : 1 / temperature), greedy ? 1 : topk);
    set(out, 0, best[reaching(best, random * std::fmin(topp, total(best))) - 1].index);
}

void run(TopKTopPSampleInfinilm, T logits, Maybe k, Maybe p, uint64_t seed, uint64_t offset, T out) {
    const size_t width = logits.size(1);
    for (size_t row = 0; row < logits.size(0); ++row) {
        const double count = k ? get(*k, row % k->numel()) : 0, share = p ? get(*p, row % p->numel()) : 0;
        auto best = likeliest(read(logits, row * width, width), count > 0 ? count : width);
        if (share > 0) best.resize(reaching(best, share * total(best)));
        const uint64_t bits = ((seed ^ seed >> 32) * 0x9e3779b97f4a7c15 + offset + row) * 0xbf58476d1ce4e5b9;
        set(out, row, best[reaching(best, std::ldexp(bits, -64) * total(best)) - 1].index);
    }
}

void run(TopKTopPSamplingFromLogits, T logits, T k, T p, Maybe indices, String order, bool deterministic,
         bool check_nan, MaybeInt seed, MaybeInt offset, T out) {
    REQUIRE(k.size(0) == logits.size(0) && p.size(0) == logits.size(0) && logits.ndim() == 2 && out.ndim() == 1);
    REQUIRE(!indices && order == "top_k_first" && deterministic && !check_nan && offset.value_or(0) >= 0);
    run(TopKTopPSampleInfinilm{}, logits, k, p, seed.value_or(std::rand()), offset.value_or(0), out);
}

// Rotary embedding

// The sines are the last columns of their table, so that one table can serve as both.
void rotate(T in, T positions, T cos, T sin, bool interleaved, T out) {
    const size_t size = in.size(-1), pairs = size / 2;
    for (size_t i = 0; i < in.numel() / 2; ++i) {
        const size_t head = i / pairs, pair = i % pairs;
        const size_t position = get(positions, head / in.size(-2) % positions.numel());
        const size_t a = head * size + (interleaved ? 2 * pair : pair), b = a + (interleaved ? 1 : pairs);
        const double c = get(cos, position * cos.size(1) + pair), s = get(sin, (position + 1) * sin.size(1) - pairs + pair);
        const double x = get(in, a), y = get(in, b);
        set(out, a, x * c - y * s);
        set(out, b, x * s + y * c);
    }
}

void run(RotaryEmbeddingInfinilm, T in, T positions, T sin, T cos, bool is_neox, T out) {
    rotate(in, positions, cos, sin, is_neox, out);
}

void run(RotaryEmbedding, T positions, T query, Maybe key, T cos_sin, int64_t head_size, bool is_neox, int64_t offset,
         bool inverse) {
    REQUIRE(positions.dtype() == DataType::kInt64 && size_t(head_size) == query.size(-1) && !key && !offset && !inverse);
    rotate(query, positions, cos_sin, cos_sin, !is_neox, query);
}

// Caches and attention

struct Cache {
    T tensor;
    bool token_major;

    size_t page_size() const { return tensor.size(token_major ? 1 : 2); }
    size_t heads() const { return tensor.size(token_major ? 2 : 1); }
    size_t row(size_t page, size_t token, size_t head) const {
        const size_t within = token_major ? token * heads() + head : head * page_size() + token;
        return (page * page_size() * heads() + within) * tensor.size(3);
    }
};

void write(T source, T slots, Cache cache) {
    REQUIRE(slots.dtype() == DataType::kInt64 && cache.heads() == source.size(1));
    const size_t size = source.size(2), heads = cache.heads(), page = cache.page_size();
    for (size_t i = 0; i < slots.numel() * heads * size; ++i) {
        const int64_t slot = get(slots, i / size / heads);
        if (slot >= 0) set(cache.tensor, cache.row(slot / page, slot % page, i / size % heads) + i % size, get(source, i));
    }
}

void run(PagedCachingInfinilm, T k, T v, T slots, T k_cache, T v_cache) {
    write(k, slots, {k_cache, false});
    write(v, slots, {v_cache, false});
}

void run(ReshapeAndCacheFlash, T k, T v, T slots, T k_scale, T v_scale, String dtype, T k_cache, T v_cache) {
    REQUIRE(dtype == "auto" && k_scale.dtype() == DataType::kFloat32 && k_scale.numel() == 1 && v_scale.numel() == 1);
    REQUIRE(k_scale.device().type() == k.device().type());
    write(k, slots, {k_cache, true});
    write(v, slots, {v_cache, true});
}

void run(KvCachingInfinilm, T k, T v, T past, T k_cache, T v_cache) {
    const size_t size = k.size(3), run = k.size(2) * size;
    for (size_t i = 0; i < k.numel(); ++i) {
        const size_t at = (i / run * k_cache.size(2) + get(past, i / run / k.size(1))) * size + i % run;
        set(k_cache, at, get(k, i));
        set(v_cache, at, get(v, i));
    }
}

// Queries `first` to `last` are the newest of a sequence's `length` tokens.
void attend(T q, Cache k, Cache v, T table, size_t sequence, size_t first, size_t last, size_t length, Maybe slopes,
            double scale, T out) {
    const size_t heads = q.size(-2), size = q.size(-1), page = k.page_size();
    for (size_t i = first * heads; i < last * heads; ++i) {
        const size_t seen = length - last + i / heads + 1, kv_head = i % heads / (heads / k.heads());
        std::vector<size_t> rows;
        Row scores(seen);
        for (size_t j = 0; j < seen; ++j) {
            rows.push_back(k.row(get(table, sequence * table.size(1) + j / page), j % page, kv_head));
            for (size_t d = 0; d < size; ++d) scores[j] += scale * get(q, i * size + d) * get(k.tensor, rows[j] + d);
            if (slopes) scores[j] -= get(*slopes, i % heads) * (seen - 1 - j);
        }
        const Row weights = softmax(scores);
        for (size_t d = 0; d < size; ++d) {
            double sum = 0;
            for (size_t j = 0; j < seen; ++j) sum += weights[j] * get(v.tensor, rows[j] + d);
            set(out, i * size + d, sum);
        }
    }
}

void require_flash(T q, T k, T table, T index, bool causal, Ints window, double softcap) {
    REQUIRE(q.dtype() == DataType::kBFloat16 && q.device().type() == Device::Type::kNvidia && k.size(1) % 256 == 0);
    REQUIRE(table.dtype() == DataType::kInt32 && table.IsContiguous());
    REQUIRE(index.dtype() == DataType::kInt32 && index.IsContiguous());
    REQUIRE(causal && window == std::vector<int64_t>(2, -1) && softcap == 0);
}

void run(PagedAttentionInfinilm, T q, T k, T v, T table, T lengths, Maybe slopes, float scale, T out) {
    for (size_t b = 0; b < q.size(0); ++b) {
        attend(q, {k, false}, {v, false}, table, b, b, b + 1, get(lengths, b), slopes, scale, out);
    }
}

void run(FlashAttnWithKvcache, T q, T k, T v, Maybe k_new, Maybe v_new, Maybe cos, Maybe sin, Maybe lengths,
         Maybe batch_idx, Maybe leftpad, Maybe table, Maybe slopes, std::optional<double> scale, bool causal,
         Ints window, double softcap, bool, int64_t, bool return_lse, T out, Maybe lse) {
    REQUIRE(!k_new && !v_new && !cos && !sin && !batch_idx && !leftpad && !return_lse && !lse);
    REQUIRE(q.ndim() == 4 && out.ndim() == 4 && table && lengths && scale && lengths->numel() == q.size(0));
    require_flash(q, k, *table, *lengths, causal, window, softcap);
    for (size_t b = 0, n = q.size(1); b < q.size(0); ++b) {
        attend(q, {k, true}, {v, true}, *table, b, b * n, b * n + n, get(*lengths, b), slopes, *scale, out);
    }
}

void run(PagedAttentionPrefillInfinilm, T q, T k, T v, T table, T lengths, T cu_q, Maybe slopes, float scale, T out) {
    for (size_t b = 0; b < table.size(0); ++b) {
        attend(q, {k, false}, {v, false}, table, b, get(cu_q, b), get(cu_q, b + 1), get(lengths, b), slopes, scale, out);
    }
}

void run(FlashAttnVarlenFunc, T q, T k, T v, T cu_q, T cu_k, Maybe slopes, Maybe table, int64_t max_q, int64_t max_k,
         double dropout, std::optional<double> scale, bool causal, Ints window, double softcap, bool deterministic,
         bool return_probs, T out, Maybe lse, Maybe mask) {
    REQUIRE(table && scale && dropout == 0 && !deterministic && !return_probs && !lse && !mask);
    require_flash(q, k, *table, cu_k, causal, window, softcap);
    for (size_t b = 0; b < table->size(0); ++b) {
        const size_t length = get(cu_k, b + 1) - get(cu_k, b);
        REQUIRE(get(cu_q, b + 1) - get(cu_q, b) <= max_q && int64_t(length) <= max_k);
        attend(q, {k, true}, {v, true}, *table, b, get(cu_q, b), get(cu_q, b + 1), length, slopes, *scale, out);
    }
}

} // namespace
} // namespace infini::ops
