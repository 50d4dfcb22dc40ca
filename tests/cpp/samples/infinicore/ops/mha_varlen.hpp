// As in InfiniCore, no umbrella header has this.
#pragma once

#include "../../core.h"

namespace infinicore::op {
void mha_varlen_(Tensor out, T q, T k, T v, T cu_q, T cu_k, Maybe table, int max_q, int max_k, Maybe slopes, float scale);
}
