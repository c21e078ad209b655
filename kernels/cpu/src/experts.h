// The arguments of a mixture of experts, given as those of kernels.h are.
#pragma once

#include "kernels.h"

namespace batonkv {

// `Routing` in mixture.py. Either array may be null.
struct Routing {
  Index sigmoid;
  const float* correction;
  Index groups, kept_groups;
  const float* gains;
};

struct ExpertsArgs {
  float* out;
  const float *x, *scores;
  const Matrix *gate_up, *down;           // one for each expert that is held
  const float *gate_up_bias, *down_bias;  // a row for each of those, or null
  Index count, first_held, held, per_token, renormalize;
  Activation activation;    // none for experts without a gate, which square what is positive
  double limit, steepness;  // `Clamp` in mixture.py, or zeros
  Routing routing;
};

void mix_experts(Team&, const ExpertsArgs&, Extent);

}  // namespace batonkv
