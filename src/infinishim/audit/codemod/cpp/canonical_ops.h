// Helpers for calls of InfiniOps' canonical operators. None of them copies, allocates or waits for the device.
// `infinishim migrate` wrote this file. It is now part of this project, and depends only on InfiniOps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/flash_attn_with_kvcache.h"

namespace canonical_ops {

using infini::ops::DataType;
using infini::ops::Tensor;

// InfiniOps has FlashAttention only if it was built for NVIDIA with WITH_LINKED=ON. With any other build, define
// CANONICAL_OPS_NO_FLASH_ATTENTION: guarded calls then always take the legacy operator, and link without the new one.
#ifdef CANONICAL_OPS_NO_FLASH_ATTENTION
constexpr bool kHasFlashAttention = false;
#else
constexpr bool kHasFlashAttention = true;
#endif

// Selects the linked FlashAttention. The default, implementation 0, does not exist and aborts.
inline infini::ops::Config flash_config(infini::ops::Config config) {
    config.set_implementation_index(16);
    return config;
}

// Views a cache (blocks, heads, block_size, size) as (blocks, block_size, heads, size).
inline Tensor token_major(const Tensor &t) {
    return Tensor(const_cast<void *>(t.data()), {t.size(0), t.size(2), t.size(1), t.size(3)}, t.dtype(), t.device(),
                  {t.stride(0), t.stride(2), t.stride(1), t.stride(3)});
}

// Views (batch, heads, size) as (batch, 1, heads, size).
inline Tensor one_token(const Tensor &t) {
    return Tensor(const_cast<void *>(t.data()), {t.size(0), 1, t.size(1), t.size(2)}, t.dtype(), t.device(),
                  {t.stride(0), t.stride(0), t.stride(1), t.stride(2)});
}

// ReshapeAndCacheFlash requires float32 scales on the cache's device, and reads none for a cache of dtype "auto".
inline Tensor unread_scale(const Tensor &t) {
    return Tensor(const_cast<void *>(t.data()), {std::size_t{1}}, DataType::kFloat32, t.device(), {std::ptrdiff_t{1}});
}

// Whether the last axis is dense, and every row of these 2-byte elements starts on a 16-byte boundary.
inline bool has_aligned_rows(const Tensor &t) {
    for (std::size_t axis = 0; axis + 1 < t.ndim(); ++axis) {
        if (t.size(axis) > 1 && t.stride(axis) % 8 != 0) {
            return false;
        }
    }
    return t.stride(t.ndim() - 1) == 1 && reinterpret_cast<std::uintptr_t>(t.data()) % 16 == 0;
}

// Whether FlashAttnWithKvcache takes views of the arguments of a valid PagedAttentionInfinilm call.
// Each line ends in the reason that `infinishim audit --target infiniops` gives for a call that fails it.
inline bool fits_flash_attention(const Tensor &q, const Tensor &k_cache, const Tensor &v_cache,
                                 const Tensor &block_tables, const Tensor &seq_lens,
                                 const std::optional<Tensor> &alibi_slopes, const Tensor &out) {
    return q.device().type() == infini::ops::Device::Type::kNvidia                              // device
        && (q.dtype() == DataType::kFloat16 || q.dtype() == DataType::kBFloat16)                // dtype
        && q.size(0) > 0 && k_cache.numel() > 0                                                 // empty-batch
        && k_cache.size(2) % 256 == 0                                                           // block-size
        && q.size(2) <= 256                                                                     // head-dim
        && v_cache.size(3) == k_cache.size(3)                                                   // value-dim
        && block_tables.dtype() == DataType::kInt32 && seq_lens.dtype() == DataType::kInt32     // index-dtype
        && block_tables.IsContiguous() && seq_lens.IsContiguous()                               // index-stride
        && (!alibi_slopes || alibi_slopes->IsContiguous())                                      // index-stride
        && has_aligned_rows(q) && has_aligned_rows(out)                                         // last-stride, alignment
        && has_aligned_rows(k_cache) && has_aligned_rows(v_cache);                              // last-stride, alignment
}

} // namespace canonical_ops
