// Reads calls, a line each, and prints whether the guard lets each through.
// A tensor is its rank, dtype, address, sizes and strides. Slopes of rank 0 are none.
#include <cstdio>
#include <vector>

#include "canonical_ops.h"

using infini::ops::Tensor;

static long next() {
    long number = 0;
    return std::scanf("%ld", &number) == 1 ? number : -1;
}

static Tensor read(infini::ops::Device device) {
    const long rank = next(), dtype = next(), address = next();
    std::vector<long> shape(rank), strides(rank);
    for (auto &size : shape) size = next();
    for (auto &stride : strides) stride = next();
    return {reinterpret_cast<void *>(address), shape, static_cast<infini::ops::DataType>(dtype), device, strides};
}

int main() {
    for (long type = next(); type >= 0; type = next()) {
        const infini::ops::Device device{static_cast<infini::ops::Device::Type>(type)};
        const Tensor q = read(device), k = read(device), v = read(device), table = read(device);
        const Tensor lengths = read(device), slopes = read(device), out = read(device);
        const auto given = slopes.ndim() ? std::optional<Tensor>{slopes} : std::nullopt;
        std::printf("%d\n", canonical_ops::fits_flash_attention(q, k, v, table, lengths, given, out));
    }
}
