// A staged chunk of bf16 KV, multiplied in fixed point (fixed_point.h). Each key has a step, and
// so has each column of the values, each query and each row of weights.
#pragma once

#include "context_chunks.h"
#include "fixed_point.h"

#if BATONKV_INTEGER_DOTS
namespace batonkv {

class FixedChunk : StagedChunk<BFloat, BFloat> {
 public:
  using X = float;
  using StagedChunk::kTokens;

  // The panels take half of what floats would, which leaves room for the steps.
  FixedChunk(const KvLayer& kv, const Context& context, float* scratch)
      : StagedChunk(kv, context, scratch),
        dim_(kv.dim),
        key_steps_(scratch + scratch_floats(dim_) / 4),
        value_steps_(key_steps_ + kTokens) {}

  // The row's last float becomes its step.
  static void prepare(float* row, Index count) {
    row[count - 1] = round_run(reinterpret_cast<Fixed*>(row), row, count);
  }

  NEVER_INLINE void open(Index first, Index tokens) {
    StagedChunk::open(first, tokens);
    for (Index i = 0; i < tokens; i += kLanes) round_columns(keys_from(i), dim_, key_steps_ + i);
    for (Index i = 0; i < dim_; i += kLanes) {
      round_columns(values_from(i), round_up(tokens, 2), value_steps_ + i);
    }
  }

  // `queries` have been through `prepare`.
  template <int R>
  NEVER_INLINE void score(Rows<const float> queries, Index tokens, Rows<float> scores) const {
    for (Index token = 0; token < tokens; token += kPanelWidth) {
      multiply_fixed_tile<R>(rounded(queries, dim_), rounded(keys_from(token)), dim_,
                             key_steps_ + token, {}, scores.from(0, token));
    }
  }

  template <int R>
  NEVER_INLINE void mix(Rows<float> weights, Index tokens, Rows<float> sums) const {
    const Index padded = round_up(tokens, kStrip);
    for (int r = 0; r < R; r++) prepare(weights[r], padded);
    for (Index column = 0; column < dim_; column += kPanelWidth) {
      Rows<float> part = sums.from(0, column);
      multiply_fixed_tile<R>(rounded(weights, padded), rounded(values_from(column)),
                             round_up(tokens, 2), value_steps_ + column, part, part);
    }
  }

 private:
  ALWAYS_INLINE static void round_columns(Panel<BFloat> panel, Index depth, float* steps) {
    const Vec step = step_for(column_squares<1>(panel, depth)), inverse = 1.f / step;
    store(steps, step);
    for (Index k = 0; k < depth; k += 2) {
      store(panel.at(k, 0), pairs_in_steps(load<Bits>(panel.at(k, 0)), inverse));
    }
  }

  static FixedRows rounded(Rows<const float> rows, Index count) {
    return {{reinterpret_cast<const Fixed*>(rows.data), 2 * rows.stride}, rows.from(0, count - 1)};
  }

  static Panel<const Fixed> rounded(Panel<BFloat> panel) {
    return {reinterpret_cast<const Fixed*>(panel.data), kPanelWidth};
  }

  Index dim_;
  float *key_steps_, *value_steps_;
};

}  // namespace batonkv
#endif
