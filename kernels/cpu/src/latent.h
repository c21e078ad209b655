// The kernels of latent attention, in the manner of kernels.h. kernels/latent.py has their maths.
#pragma once

#include "kernels.h"

namespace batonkv {

struct Rotary {
  const float *cos_sin, *gains;  // a row for each position. `gains` may be null
  const int32_t* positions;
  Index length, turned, interleaved, dim, start;
};

// One layer's latents, or its indexer's keys: [block][token][dim].
struct TokenCache {
  void* data;
  Dtype dtype;
  Index blocks, block_size, dim, block_stride;
};

struct Tables {
  const int32_t *query_starts, *context_lens, *table_starts, *block_table;
  Index table_size;
};

struct TurnArgs {
  float* out;
  const float* x;
  Index width;
  Rotary rotary;
};

struct StoreArgs {
  float* unused;
  const float* x;
  Index normed;
  double eps;
  const float* affine;  // or null
  Rotary rotary;
  const int32_t* slots;
  TokenCache cache;
};

struct ChooseArgs {
  int32_t* chosen;
  const float *queries, *weights;
  Index heads, top_k;
  Tables tables;
  TokenCache cache;
};

struct LatentArgs {
  float* out;
  const float* queries;
  const Matrix *keys, *absorbers, *values;  // for each head. The second is the first, transposed
  Index heads;
  double scale;
  Index expands_from;
  const int32_t* chosen;  // or null
  Index top_k;
  Tables tables;
  TokenCache cache;
};

void turn(Team&, const TurnArgs&, Extent);
void store_latents(Team&, const StoreArgs&, Extent);
void choose_tokens(Team&, const ChooseArgs&, Extent);
void attend_latents(Team&, const LatentArgs&, Extent);

}  // namespace batonkv
