// The encoders' kernels, in the manner of kernels.h. kernels/encoder.py gives their arguments.
#pragma once

#include "kernels.h"

namespace batonkv {

struct LayerNormArgs {
  float* x;  // becomes the norm of x + add
  const float *add, *weight, *bias;
  Index width;
  double eps;
};

struct GeluArgs {
  float* x;
  Index width;
};

struct WithinArgs {
  float* out;
  const float* qkv;
  const int32_t* starts;  // each text's first row, and one more
  Index heads, dim;
};

void layer_norm(Team&, const LayerNormArgs&, Extent);
void gelu(Team&, const GeluArgs&, Extent);
void attend_within(Team&, const WithinArgs&, Extent);

}  // namespace batonkv
