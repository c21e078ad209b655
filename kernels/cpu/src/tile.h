// The one matrix product that linear layers and attention are made of: a few rows of activations
// times a panel, with every sum held in a register.
#pragma once

#include <type_traits>

#include "simd.h"

namespace batonkv {

constexpr int kTileRows = 6;
constexpr int kTileVecs = kRegisters / 8;  // three quarters of the registers hold sums
constexpr int kPanelWidth = kTileVecs * kLanes;

// A core reads several long runs of memory at once faster than it reads one, so a packed matrix
// is dealt out to this many.
constexpr int kMatrixStreams = 8;
// The gap between streams, or their starts would often compete for one set of a cache.
constexpr Index kStreamGapBytes = 21 * 64;

template <class T>
constexpr bool kPaired =
    std::is_same_v<const T, const BFloat> || std::is_same_v<const T, const Fixed>;

// The form in which the processor multiplies values of type T fastest.
template <class T>
using Operand = std::conditional_t<kPaired<T> && kMultipliesPairs, BFloat, float>;

template <class T>
struct Rows {
  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }

  T* data;
  Index stride;
};

// A matrix of [depth][column], stored two depths at a time. In bf16 the two are interleaved: a
// shift or a mask then widens a whole vector, and AVX-512 can multiply the pairs as they are.
// With several streams, each pair of depths goes to the next stream in turn.
template <class T, int Streams = 1>
struct Panel {
  T* at(size_t depth, Index column) const {
    size_t pair = depth / 2, second = depth % 2;
    T* both = data + pair % Streams * stream_stride + pair / Streams * 2 * width;
    return both + (kPaired<T> ? 2 * column + second : second * width + column);
  }
  Panel from(Index depth, Index column) const { return {at(depth, column), width, stream_stride}; }
  operator Panel<const T, Streams>() const { return {data, width, stream_stride}; }

  T* data;
  Index width, stream_stride = 0;
};

// Memory that will be needed soon. Each time round its loop, a product asks for `Bytes` of each
// stream and moves on by `step`, so that reading overlaps with arithmetic.
template <int Streams, Index Bytes>
struct Prefetch {
  ALWAYS_INLINE void ask(int stream) {
    if (stream >= Streams) return;
    UNROLL for (Index byte = 0; byte < Bytes; byte += 64) {
      prefetch_weights(next + stream * stream_stride + byte);
    }
    if (stream == Streams - 1) next += step;
  }

  const char* next;
  Index step = Bytes, stream_stride = 0;
};

// Adds the products at one depth of a pair.
template <int Which, int R, int V, class W>
ALWAYS_INLINE void add_depth(Vec (&sums)[R][V], Rows<const float> x, const W* w, Index width) {
  // Hiding the pointer makes the compiler load the pairs again rather than spill them.
  if constexpr (kPaired<W> && Which && R >= 3) asm("" : "+r"(w));
  Vec columns[V];
  UNROLL for (int v = 0; v < V; v++) {
    if constexpr (kPaired<W>) {
      columns[v] = widen_from_pairs(w + 2 * v * kLanes, Which);
    } else {
      columns[v] = widen(w + Which * width + v * kLanes);
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    Vec value = splat(x[r][Which]);
    UNROLL for (int v = 0; v < V; v++) add_products(sums[r][v], columns[v], value);
  }
}

// Adds the products at both depths of a pair, to either set of sums.
template <int R, int V, class X, class W>
ALWAYS_INLINE void add_pair(Vec (&sums)[R][V], Vec (&others)[R][V], Rows<const X> x, const W* w,
                            Index width) {
  if constexpr (kPaired<X>) {
    Bits columns[V];
    UNROLL for (int v = 0; v < V; v++) columns[v] = load<Bits>(w + 2 * v * kLanes);
    UNROLL for (int r = 0; r < R; r++) {
      Bits pair = Bits{} + load<uint32_t>(x[r]);
      UNROLL for (int v = 0; v < V; v++) add_products(sums[r][v], columns[v], pair);
    }
  } else {
    add_depth<0>(sums, x, w, width);
    add_depth<1>(others, x, w, width);
  }
}

// out = base + x * panel, for R rows and V vectors of columns. `base` may be null, or `out`.
// With bf16 activations an odd depth is rounded up, so both sides need a finite value there.
template <int R, int V, class X, class W, int Streams, class Ahead = Prefetch<0, 0>>
ALWAYS_INLINE void multiply_tile(Rows<const X> x, Panel<const W, Streams> panel, Index depth,
                                 Rows<const float> base, Rows<float> out, Ahead ahead = {}) {
  // A small tile has too few sums to hide an addition's latency, so it keeps two sets.
  constexpr bool kTwoSets = R * V <= (kRegisters == 16 ? 6 : 8);
  Vec sums[R][V], spare[R][V];
  auto& others = kTwoSets ? spare : sums;
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = spare[r][v] = Vec{};
  }

  // What does not fill a round of the loop goes first.
  if (depth % 2) {
    if constexpr (kPaired<X>) {
      depth++;
    } else {
      depth--;
      add_depth<0>(sums, x.from(0, depth), panel.at(depth, 0), panel.width);
    }
  }
  while (Streams > 1 && depth % (2 * Streams)) {
    depth -= 2;
    add_pair(sums, others, x.from(0, depth), panel.at(depth, 0), panel.width);
  }

  for (const X* end = x.data + depth; x.data != end; panel.data += 2 * panel.width) {
    UNROLL for (int s = 0; s < Streams; s++, x.data += 2) {
      ahead.ask(s);
      const W* w = panel.data + s * panel.stream_stride;
      add_pair(s % 2 ? others : sums, s % 2 ? sums : others, x, w, panel.width);
    }
  }

  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) {
      Vec sum = kTwoSets ? sums[r][v] + spare[r][v] : sums[r][v];
      store(out[r] + v * kLanes, base.data ? sum + load(base[r] + v * kLanes) : sum);
    }
  }
}

// Calls `body(first_row, height)` for tiles of nearly equal height, a compile-time constant.
template <class Body>
ALWAYS_INLINE void for_each_tile(Index rows, Body body) {
  static_assert(kTileRows == 6);
  Index tiles = ceil_div(rows, kTileRows), lowest = rows / tiles, taller = rows % tiles;
  for (Index row = 0, tile = 0; tile < tiles; tile++) {
    Index height = lowest + (tile < taller);
    switch (height) {
      case 1: body(row, std::integral_constant<int, 1>{}); break;
      case 2: body(row, std::integral_constant<int, 2>{}); break;
      case 3: body(row, std::integral_constant<int, 3>{}); break;
      case 4: body(row, std::integral_constant<int, 4>{}); break;
      case 5: body(row, std::integral_constant<int, 5>{}); break;
      default: body(row, std::integral_constant<int, 6>{});
    }
    row += height;
  }
}

// Stores a vector of bf16 pairs in a panel of that `width`.
ALWAYS_INLINE void store_pairs(BFloat* to, Index, Bits pairs) { store(to, pairs); }
ALWAYS_INLINE void store_pairs(Fixed* to, Index, Bits pairs) { store(to, pairs); }

ALWAYS_INLINE void store_pairs(float* to, Index width, Bits pairs) {
  store(to, pairs << 16);
  store(to + width, pairs & 0xffff0000);
}

// Copies `Columns` columns of a panel into the form that is multiplied fastest. `depth` is even.
template <int Columns, class T, class X, int Streams>
ALWAYS_INLINE void stage_panel(Panel<const T, Streams> from, Index depth, Panel<X, Streams> to) {
  for (Index k = 0; k < depth; k += 2) {
    UNROLL for (Index column = 0; column < Columns; column += kLanes) {
      const T* source = from.at(k, column);
      X* target = to.at(k, column);
      if constexpr (kPaired<T>) {
        store_pairs(target, to.width, load<Bits>(source));
      } else {
        store(target, widen(source));
        store(target + to.width, widen(source + from.width));
      }
    }
  }
}

}  // namespace batonkv
