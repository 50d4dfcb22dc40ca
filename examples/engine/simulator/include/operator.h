// As in InfiniOps, `Call` is only declared here. The library instantiates it for one list of types an operator, so an
// argument that is merely convertible compiles and then fails to link.
#pragma once

#include <optional>
#include <vector>

#include "tensor.h"

namespace infini::ops {

class Handle {
public:
    virtual ~Handle() = default;
    void *stream() const { return stream_; }
    void set_stream(void *stream) { stream_ = stream; }

private:
    void *stream_{nullptr};
};

class Config {
public:
    virtual ~Config() = default;
    std::size_t implementation_index() const { return index_; }
    void set_implementation_index(std::size_t index) { index_ = index; }

private:
    std::size_t index_{0};
};

template <typename Key, Device::Type = Device::Type::kCount, std::size_t = 0>
class Operator {
public:
    template <typename... Args>
    static void Call(const Handle &handle, const Config &config, const Args &...args);

    template <typename... Args>
    static void Call(const Tensor first, const Args &...args) {
        Config config;
        config.set_implementation_index(Key::kImplementation);
        Call(Handle{}, config, first, args...);
    }
};

} // namespace infini::ops
