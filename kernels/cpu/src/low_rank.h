// Adapters' low-rank terms. `Bank` in kernels/low_rank.py has the layout.
#pragma once

#include "kernels.h"

namespace batonkv {

struct LowRankArgs {
  float* out;
  const float *base, *x;
  const int32_t* slot_of_row;  // negative for a row without an adapter
  const void *shrink, *expand;
  const int32_t *ranks, *starts;
  Dtype dtype;
  Index parts, slots, max_rank, inputs, outputs;
  Activation gate;  // as in `LinearArgs`
};

void add_low_rank(Team&, const LowRankArgs&, Extent);

}  // namespace batonkv
