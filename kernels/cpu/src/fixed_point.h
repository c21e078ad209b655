// Numbers as whole multiples of a step, in 16 bits. A processor multiplies twice as many of these
// at once as of floats, and they are about ten times as fine as bf16.
//
// A step is the smallest power of two that brings the length of a run of numbers below 2^15. So the
// dot product of two runs cannot overflow, and is exact.
#pragma once

#include "simd_bytes.h"
#include "tile.h"

#if BATONKV_INTEGER_DOTS
namespace batonkv {

// For the sum of a run's squares. It is NaN unless that is finite.
ALWAYS_INLINE Vec step_for(Vec squares) {
  const Bits exponent = (Bits)(squares * 1.001f) >> 23;  // rounding may lengthen the run
  return (Vec)((((exponent + 1) >> 1) + 63 - 14) << 23) + squares * 0.f;
}

// The low half of each lane is the nearest whole number.
ALWAYS_INLINE Bits in_steps(Vec values, Vec inverse_step) {
  return (Bits)(values * inverse_step + 0x1.8p23f);
}

// Both of each lane's pair of bf16.
ALWAYS_INLINE Bits pairs_in_steps(Bits pairs, Vec inverse_step) {
  return join_low_halves(in_steps((Vec)(pairs << 16), inverse_step),
                         in_steps((Vec)(pairs & 0xffff0000), inverse_step));
}

// Of a panel's first kLanes columns. `depth` is even.
template <int Streams>
ALWAYS_INLINE Vec column_squares(Panel<const BFloat, Streams> panel, Index depth) {
  Vec sums[2] = {};
  for (Index k = 0; k < depth; k += 2) {
    UNROLL for (int which = 0; which < 2; which++) {
      const Vec values = widen_from_pairs(panel.at(k, 0), which);
      sums[which] += values * values;
    }
  }
  return sums[0] + sums[1];
}

// Rounds `count` values, in place if need be, then zeros up to a whole vector. Returns their step.
ALWAYS_INLINE float round_run(Fixed* to, const float* from, Index count) {
  Vec squares{};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec values = load_up_to(from + i, count - i);
    squares += values * values;
  }
  const float step = step_for(splat(lane_sum(squares)))[0];
  const Vec inverse = splat(1 / step);
  for (Index i = 0; i < count; i += kLanes) {
    const Bits rounded = in_steps(load_up_to(from + i, count - i), inverse);
    store(to + i, __builtin_convertvector(rounded, Shorts));
  }
  return step;
}

// Rows of whole numbers, and what one is worth in each.
struct FixedRows {
  Rows<const Fixed> values;
  Rows<const float> steps;
};

// As `multiply_tile`, for a whole panel whose columns have `steps`. `depth` is in whole rounds.
template <int R, int Streams, class Ahead = Prefetch<0, 0>>
ALWAYS_INLINE void multiply_fixed_tile(FixedRows x, Panel<const Fixed, Streams> panel, Index depth,
                                       const float* steps, Rows<const float> base, Rows<float> out,
                                       Ahead ahead = {}) {
  constexpr int V = kTileVecs;
  Ints sums[R][V];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = Ints{};
  }
  const Fixed* end = x.values.data + depth;
  for (; x.values.data != end; panel.data += 2 * panel.width) {
    UNROLL for (int s = 0; s < Streams; s++, x.values.data += 2) {
      ahead.ask(s);
      Bits columns[V];
      UNROLL for (int v = 0; v < V; v++) columns[v] = load<Bits>(panel.at(2 * s, v * kLanes));
      UNROLL for (int r = 0; r < R; r++) {
        const Bits pair = Bits{} + load<uint32_t>(x.values[r]);
        UNROLL for (int v = 0; v < V; v++) add_pair_dots(sums[r][v], columns[v], pair);
      }
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    const Vec step = splat(load<float>(x.steps[r]));
    UNROLL for (int v = 0; v < V; v++) {
      const Vec sum = __builtin_convertvector(sums[r][v], Vec) * load(steps + v * kLanes);
      store(out[r] + v * kLanes, base.data ? sum * step + load(base[r] + v * kLanes) : sum * step);
    }
  }
}

}  // namespace batonkv
#endif
