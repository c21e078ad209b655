// The kernels that treat each row by itself.
#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "kv_cache.h"

namespace batonkv {
namespace {

void rotate(float* out, const float* head, const float* cos_sin, Index turned, Index dim) {
  Index half = turned / 2;
  std::copy(head + turned, head + dim, out + turned);
  for (Index i = 0; i < half; i += kLanes) {
    Index left = half - i;
    Vec cos = load_up_to(cos_sin + i, left), sin = load_up_to(cos_sin + half + i, left);
    Vec first = load_up_to(head + i, left), second = load_up_to(head + half + i, left);
    store_up_to(out + i, first * cos - second * sin, left);
    store_up_to(out + half + i, second * cos + first * sin, left);
  }
}

template <class T>
void rotate_and_store_row(const RotateArgs& args, Index row, float* scratch) {
  const KvLayer& kv = args.kv;
  const Index dim = kv.dim, padded = round_up(dim, kLanes), slot = args.slots[row];
  const float* cos_sin = args.cos_sin + args.positions[row] * args.rotary_dim;
  const float* queries = args.qkv + row * (args.query_heads + 2 * kv.heads) * dim;
  for (Index head = 0; head < args.query_heads; head++) {
    float* rotated = args.queries + (row * args.query_heads + head) * dim;
    rotate(rotated, queries + head * dim, cos_sin, args.rotary_dim, dim);
  }
  if (slot < 0) return;
  const float *keys = queries + args.query_heads * dim, *values = keys + kv.heads * dim;
  T *key = reinterpret_cast<T*>(scratch + padded), *value = key + padded;
  const Index token = slot % kv.block_size;
  for (Index head = 0; head < kv.heads; head++) {
    rotate(scratch, keys + head * dim, cos_sin, args.rotary_dim, dim);
    narrow_row(key, scratch, dim, 1 / kv.key_scale);
    narrow_row(value, values + head * dim, dim, 1 / kv.value_scale);
    KvBlock<T> block(kv, slot / kv.block_size, head);
    for (Index i = 0; i < dim; i += 2) {
      block.key(token, i) = key[i];
      block.key(token, i + 1) = key[i + 1];
    }
    for (Index i = 0; i < dim; i++) block.value(token, i) = value[i];
  }
}

}  // namespace

void rotate_and_store(Team& team, const RotateArgs& args, Extent extent) {
  const KvLayer& kv = args.kv;
  for (Index row = 0; row < extent.rows; row++) {
    Index position = args.positions[row];
    require(0 <= position && position < args.max_positions, "a position is past the rotary table");
    require(args.slots[row] < kv.blocks * kv.block_size, "a slot is outside the pool");
  }
  Index floats = round_up(3 * round_up(kv.dim, kLanes), 32);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  Index grain = row_grain(args.query_heads * kv.dim);
  with_kv_type(kv.dtype, [&](auto type) {
    team.for_each_row(extent.rows, grain, [&](Index row, int thread) {
      rotate_and_store_row<decltype(type)>(args, row, scratch + thread * floats);
    });
  });
}

void rms_norm(Team& team, const NormArgs& args, Extent extent) {
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    const Index width = args.width;
    float *x = args.x + row * width, *out = args.out + row * width;
    const float *add = args.add ? args.add + row * width : nullptr, *weight = args.weight;
    Vec squares{};
    for (Index i = 0; i < width; i += kLanes) {
      Vec value = load_up_to(x + i, width - i);
      if (add) {
        value += load_up_to(add + i, width - i);
        store_up_to(x + i, value, width - i);
      }
      squares += value * value;
    }
    float scale = 1 / std::sqrt(lane_sum(squares) / width + static_cast<float>(args.eps));
    for (Index i = 0; i < width; i += kLanes) {
      Index left = width - i;
      store_up_to(out + i, load_up_to(x + i, left) * scale * load_up_to(weight + i, left), left);
    }
  });
}

void norm_heads(Team& team, const HeadNormArgs& args, Extent extent) {
  const Index width = args.width, dim = args.dim, normed = args.heads * dim;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    const float* x = args.x + row * width;
    float* out = args.out + row * width;
    for (Index end = dim; end <= normed; end += dim) {
      Vec squares{};
      for (Index i = end - dim; i < end; i += kLanes) {
        Vec value = load_up_to(x + i, end - i);
        squares += value * value;
      }
      float scale = 1 / std::sqrt(lane_sum(squares) / dim + static_cast<float>(args.eps));
      for (Index i = end - dim; i < end; i += kLanes) {
        Vec gain = load_up_to(args.weight + i, end - i);
        store_up_to(out + i, load_up_to(x + i, end - i) * scale * gain, end - i);
      }
    }
    std::copy(x + normed, x + width, out + normed);
  });
}

void scale(Team& team, const ScaleArgs& args, Extent extent) {
  const float factor = args.factor;
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    for (Index i = row * args.width, end = i + args.width; i < end; i += kLanes) {
      store_up_to(args.out + i, load_up_to(args.x + i, end - i) * factor, end - i);
    }
  });
}

void gated_activation(Team& team, const GateArgs& args, Extent extent) {
  const Index width = args.width;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    const float *gate = args.x + row * 2 * width, *up = gate + width;
    for (Index i = 0; i < width; i += kLanes) {
      Index left = width - i;
      Vec gated = activate(load_up_to(gate + i, left), args.activation) * load_up_to(up + i, left);
      store_up_to(args.out + row * width + i, gated, left);
    }
  });
}

}  // namespace batonkv
