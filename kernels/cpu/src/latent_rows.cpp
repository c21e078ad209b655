// Turning queries, and storing a token's latent or its indexer's key.
#include <algorithm>
#include <cmath>

#include "latent.h"

namespace batonkv {
namespace {

void check(const Rotary& rotary, Index rows) {
  require(rotary.start + rotary.turned <= rotary.dim, "more values turn than a head has");
  for (Index row = 0; row < rows; row++) {
    const Index position = rotary.positions[row];
    require(0 <= position && position < rotary.length, "a position is past the rotary table");
  }
}

void turn_in_place(float* head, const Rotary& rotary, Index row) {
  const Index position = rotary.positions[row], pairs = rotary.turned / 2;
  const Index step = rotary.interleaved ? 2 : 1, apart = rotary.interleaved ? 1 : pairs;
  const float *cos = rotary.cos_sin + position * rotary.turned, *sin = cos + pairs;
  for (Index i = 0; i < pairs; i++) {
    float* pair = head + rotary.start + i * step;
    const float first = pair[0], second = pair[apart];
    pair[0] = first * cos[i] - second * sin[i];
    pair[apart] = second * cos[i] + first * sin[i];
  }
  if (!rotary.gains) return;
  const float gain = rotary.gains[position];
  for (Index i = 0; i < rotary.dim; i++) head[i] *= gain;
}

void norm_in_place(float* x, const StoreArgs& args) {
  const Index width = args.normed;
  float mean = 0, squares = 0;
  for (Index i = 0; args.affine && i < width; i++) mean += x[i] / width;
  for (Index i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
  const float scale = 1 / std::sqrt(squares / width + static_cast<float>(args.eps));
  for (Index i = 0; i < width; i++) x[i] = (x[i] - mean) * scale;
  for (Index i = 0; args.affine && i < width; i++) {
    x[i] = x[i] * args.affine[i] + args.affine[width + i];
  }
}

}  // namespace

void turn(Team& team, const TurnArgs& args, Extent extent) {
  check(args.rotary, extent.rows);
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    float* out = args.out + row * args.width;
    std::copy_n(args.x + row * args.width, args.width, out);
    for (Index i = 0; i < args.width; i += args.rotary.dim) {
      turn_in_place(out + i, args.rotary, row);
    }
  });
}

void store_latents(Team& team, const StoreArgs& args, Extent extent) {
  const TokenCache& cache = args.cache;
  const Index dim = cache.dim, padded = round_up(dim, 32);
  check(args.rotary, extent.rows);
  require(args.rotary.dim == dim && args.normed <= dim, "a row is not as wide as the cache");
  for (Index row = 0; row < extent.rows; row++) {
    require(args.slots[row] < cache.blocks * cache.block_size, "a slot is outside the pool");
  }
  float* scratch = team.per_thread.get<float>(2 * padded * team.size());
  with_kv_type(cache.dtype, [&](auto type) {
    using T = decltype(type);
    team.for_each_row(extent.rows, row_grain(dim), [&](Index row, int thread) {
      const Index slot = args.slots[row];
      if (slot < 0) return;
      float* wide = scratch + 2 * padded * thread;
      std::copy_n(args.x + row * dim, dim, wide);
      norm_in_place(wide, args);
      turn_in_place(wide, args.rotary, row);
      T* narrowed = reinterpret_cast<T*>(wide + padded);
      narrow_row(narrowed, wide, dim);
      T* block = static_cast<T*>(cache.data) + slot / cache.block_size * cache.block_stride;
      memcpy(block + slot % cache.block_size * dim, narrowed, dim * sizeof(T));
    });
  });
}

}  // namespace batonkv
