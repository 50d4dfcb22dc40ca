// As in InfiniCore, no umbrella header has this.
#pragma once

#include "../../core.h"

namespace infinicore::op {
void mha_kvcache_(Tensor out, T q, T k, T v, T lengths, T table, Maybe slopes, float scale);
}
