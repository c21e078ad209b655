// The kernels of recurrent hybrids, in the manner of kernels.h. kernels/hybrid.py has their maths.
#pragma once

#include "kernels.h"

namespace batonkv {

struct Projected {
  const float* data;
  Index width;
};

struct Columns {
  int32_t query, key, value, gate, rate, strength;
};

struct RecurrentLayer {
  Index delta_rule, heads, values_a_key, key_dim, value_dim, taps;
  const Columns* columns;  // for each head
  const float *filters, *filter_biases, *rate_biases, *speeds, *skips, *gains;
  double eps;

  Index values() const { return values_a_key * value_dim; }
  Index channels() const { return 2 * key_dim + values(); }
};

// What sequences keep between steps, and where this step's find and leave it.
struct Slots {
  float* data;
  Index count, slot_stride, head_stride;
  const int32_t *query_starts, *reads, *writes;

  float* at(Index slot, Index head) const { return data + slot * slot_stride + head * head_stride; }
};

struct ConvolveArgs {
  float* out;
  Projected x;
  RecurrentLayer layer;
  Slots tails;
};

struct ScanArgs {
  float* out;
  const float* mixed;
  Projected rates;
  RecurrentLayer layer;
  Slots states;
};

struct GatedNormArgs {
  float* out;
  const float* scanned;
  Projected x;
  RecurrentLayer layer;
};

struct HeadGatesArgs {
  float* out;
  const float* attended;  // only for `gate_heads`
  Projected x;
  Index heads, dim;
};

void convolve(Team&, const ConvolveArgs&, Extent);
void scan(Team&, const ScanArgs&, Extent);
void gated_norm(Team&, const GatedNormArgs&, Extent);
void without_gates(Team&, const HeadGatesArgs&, Extent);
void gate_heads(Team&, const HeadGatesArgs&, Extent);

}  // namespace batonkv
