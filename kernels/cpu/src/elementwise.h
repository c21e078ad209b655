// Small kernels that only some lineages use. Arguments are given as those of kernels.h are.
#pragma once

#include "kernels.h"

namespace batonkv {

struct AddArgs {
  float* out;
  const float *x, *y;
  const float* gates;  // one for each row, or null
  Index width;
};

struct GateByArgs {
  float* out;
  const float *x, *gates;
  Index width, stride, start;  // the last two are of `x`
  Activation activation;
};

struct SquareArgs {
  float* out;
  const float* x;
  Index width;
};

struct SpanNormArgs {
  float* out;
  const float *x, *weight;
  Index width, start, span;
  double eps;
};

void add(Team&, const AddArgs&, Extent);
void gate_by(Team&, const GateByArgs&, Extent);
void squared_relu(Team&, const SquareArgs&, Extent);
void norm_span(Team&, const SpanNormArgs&, Extent);

}  // namespace batonkv
