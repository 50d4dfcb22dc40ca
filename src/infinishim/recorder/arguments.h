// Reads the metadata of upstream's arguments, and never their elements. symbols.py explains the kinds.
#pragma once

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#include "modules.h"

using Word = int64_t;

struct Argument {
    Word present, value;  // a scalar's bits, or a tensor's dtype
    Word device, index, misalignment, itemsize, rank;
    const Word *shape, *strides;
};

template <typename T>
static T at(Word address, Word offset = 0) {
    T value;
    memcpy(&value, reinterpret_cast<const char *>(address) + offset, sizeof value);
    return value;
}

static Word bits(double number) { return at<Word>(Word(&number)); }

// One of upstream's functions, found on first need.
struct Function {
    const char *name;
    void *address;

    void *find() {
        void *found = __atomic_load_n(&address, __ATOMIC_ACQUIRE);
        if (!found) __atomic_store_n(&address, found = find_symbol(name), __ATOMIC_RELEASE);
        return found;
    }

    template <typename Result, typename... Args>
    Result call(Args... args) { return reinterpret_cast<Result (*)(Args...)>(find())(args...); }
};

// InfiniCore's own accessors are called, so that its members may move.
static Function core_shape{"_ZNK10infinicore10TensorImpl5shapeEv"};
static Function core_strides{"_ZNK10infinicore10TensorImpl7stridesEv"};
static Function core_dtype{"_ZNK10infinicore10TensorImpl5dtypeEv"};
static Function core_device{"_ZNK10infinicore10TensorImpl6deviceEv"};
static Function core_data{"_ZNK10infinicore10TensorImpl4dataEv"};
static Function descriptor_rank{"_ZNK24InfiniopTensorDescriptor4ndimEv"};
static Function descriptor_size{"_ZNK24InfiniopTensorDescriptor3dimEm"};
static Function descriptor_stride{"_ZNK24InfiniopTensorDescriptor6strideEm"};
static Function descriptor_dtype{"_ZNK24InfiniopTensorDescriptor5dtypeEv"};
static Function view_dtype{"_ZNK6infini2rt10TensorView5dtypeEv"};

constexpr Word kMaxRank = 8;
constexpr char kCoreItemsizes[] = {1, 1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 16, 2};
constexpr char kViewItemsizes[] = {1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};

template <size_t count>
static bool set_dtype(Argument &to, Word dtype, const char (&itemsizes)[count]) {
    to.value = dtype;
    to.itemsize = size_t(dtype) < count ? itemsizes[dtype] : 1;
    return to.rank >= 0 && to.rank <= kMaxRank;
}

static void read_vector(Word vector, Argument &to) {
    to.shape = at<const Word *>(vector);
    to.rank = at<const Word *>(vector, 8) - to.shape;
}

static bool read_core(Word tensor, bool optional, Argument &to) {
    struct Device { int type; Word index; };
    const Word impl = optional && !at<bool>(tensor, 16) ? 0 : at<Word>(tensor);
    if (!(to.present = impl != 0)) return true;
    if (!core_shape.find() || !core_strides.find() || !core_dtype.find() || !core_device.find() || !core_data.find()) {
        return false;
    }
    read_vector(core_shape.call<Word>(impl), to);
    to.strides = at<const Word *>(core_strides.call<Word>(impl));
    const Device device = core_device.call<Device>(impl);
    to.device = device.type, to.index = device.index, to.misalignment = core_data.call<Word>(impl) & 15;
    return set_dtype(to, core_dtype.call<int>(impl), kCoreItemsizes);
}

// A view's sizes have no exported accessor. The place of its dtype says which of InfiniRT's two layouts it has.
static bool read_view(Word view, bool optional, Argument &to) {
    const Word dtype = view_dtype.find() ? view_dtype.call<Word>(view) - view : 0;
    const bool has_vectors = dtype == 32;
    if (!has_vectors && dtype != 144) return false;
    if (!(to.present = !optional || at<bool>(view, has_vectors ? 72 : 160))) return true;
    if (has_vectors) {
        read_vector(view + 8, to);
        to.strides = at<const Word *>(view, 48);
    } else {
        to.rank = at<uint32_t>(view, 136);
        to.shape = reinterpret_cast<const Word *>(view + 8), to.strides = to.shape + kMaxRank;
    }
    const Word strides = has_vectors ? at<const Word *>(view, 56) - to.strides : at<uint32_t>(view, 140);
    to.device = at<int>(view, dtype + 4), to.index = at<int>(view, dtype + 8), to.misalignment = at<Word>(view) & 15;
    return set_dtype(to, at<int8_t>(view, dtype), kViewItemsizes) && strides == to.rank;
}

// The caller may destroy a descriptor before the call that it describes, so its sizes are copied to `sizes`.
static bool read_descriptor(Word descriptor, Word handle, Word (&sizes)[2 * kMaxRank], Argument &to) {
    if (!(to.present = descriptor != 0)) return true;
    if (!handle || !descriptor_rank.find() || !descriptor_size.find() || !descriptor_stride.find() ||
        !descriptor_dtype.find()) {
        return false;
    }
    to.rank = descriptor_rank.call<Word>(descriptor), to.shape = sizes, to.strides = sizes + kMaxRank;
    to.device = at<int>(handle), to.index = at<int>(handle, 4);
    for (Word axis = 0; axis < to.rank && axis < kMaxRank; ++axis) {
        sizes[axis] = descriptor_size.call<Word>(descriptor, axis);
        sizes[kMaxRank + axis] = descriptor_stride.call<Word>(descriptor, axis);
    }
    return set_dtype(to, descriptor_dtype.call<int>(descriptor), kCoreItemsizes);
}

// False if the library's types are not those that this file knows.
static bool read_argument(char kind, Word word, Argument &to) {
    to.present = true, to.value = to.rank = 0;
    switch (kind) {
    case 'T': case 'O': return read_core(word, kind == 'O', to);
    case 'V': case 'W': return read_view(word, kind == 'W', to);
    case 'f': case 'i': to.value = word; break;
    case 'r': to.value = bits(at<float>(word)); break;
    case 'd': case 'l': to.value = at<Word>(word); break;
    case 'b': to.value = at<bool>(word); break;
    case 's': memcpy(&to.value, at<const char *>(word), strnlen(at<const char *>(word), sizeof to.value)); break;
    case 'y': to.present = at<bool>(word, 1), to.value = at<int8_t>(word); break;
    case 'v': read_vector(word, to); return to.rank <= kMaxRank;
    default: to.present = false;
    }
    return true;
}

static bool is_tensor(char kind) { return kind == 'T' || kind == 'O' || kind == 'V' || kind == 'W' || kind == 'D'; }

// What follows sorts calls as routing/ledger/layouts.py does.

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

static Word rough(Word size, bool sized) {
    return sized && size > 1 ? 65 - __builtin_clzll(size - 1) : size < 2 ? size : 2;
}

static uint64_t tensor_layout(const Argument &tensor, Word exact_axes, bool sized) {
    uint64_t hash = mix(tensor.value << 8 | tensor.rank, tensor.device << 32 | tensor.index);
    uint64_t spans[kMaxRank], elements = 1, misalignment = tensor.misalignment;
    for (Word axis = 0; axis < tensor.rank; ++axis) spans[axis] = uint64_t(tensor.shape[axis]) * tensor.strides[axis];
    for (Word axis = 0; axis < tensor.rank; ++axis) {
        const Word size = tensor.shape[axis], stride = tensor.strides[axis];
        uint64_t word = axis && axis >= tensor.rank - exact_axes ? size : rough(size, sized);
        word = word << 2 | (stride < 0 ? 3 : rough(stride, false));
        for (Word other = 0; other < tensor.rank; ++other) word = word << 1 | (uint64_t(stride) == spans[other]);
        hash = mix(hash, word), elements *= size;
        if (size > 1 && axis + 1 < tensor.rank) misalignment |= uint64_t(stride) * tensor.itemsize % 16;
    }
    return exact_axes ? hash + 2 * (misalignment != 0) + (elements >> 31 != 0) : hash;
}

static uint64_t layout(char kind, const Argument &argument, Word exact_axes, bool sized) {
    if (!argument.present) return -1;
    if (is_tensor(kind)) return tensor_layout(argument, exact_axes, sized);
    if (kind == 'i' || kind == 'l') return rough(argument.value, sized);
    if ((kind == 'f' || kind == 'r' || kind == 'd') && !sized) {
        const double number = at<double>(Word(&argument.value));
        return 4 * (number > 0) + 2 * (number < 0) + __builtin_isfinite(number);
    }
    uint64_t hash = argument.value + argument.rank;
    for (Word item = 0; item < argument.rank; ++item) hash = mix(hash, rough(argument.shape[item], sized));
    return hash;
}
