// The kernels and their arguments. Every field is eight bytes wide, and backend.py gives them in
// this order. Activations are contiguous float32.
#pragma once

#include <stdexcept>

#include "simd.h"
#include "team.h"

namespace batonkv {

// The sizes that change from one replay of a call to the next.
struct Extent {
  Index rows, sequences;
};

enum class Dtype : Index { kFloat32, kBFloat16, kFloat16, kFp8 };
enum class Activation : Index { kNone, kSilu, kGeluTanh };

// A weight that a compressed matrix's panel does not hold.
struct Outlier {
  int32_t depth;
  int16_t column;
  BFloat value;
};

// Panels (tile.h) of kPanelWidth outputs, padded with zeros. Each of the kMatrixStreams streams
// holds its share of every panel, one after another, and then a gap.
struct Matrix {
  const void* panels;
  const float* bias;  // padded likewise, or null
  Dtype dtype;
  Index outputs, inputs;
  // Only if it is compressed (matrix.h), or else null.
  const Outlier* outliers;
  const int64_t* outlier_starts;  // for each panel, and one more
  Index lowest_exponent;
  // Only if it is quantised (quantized.h). Its `dtype` is then the model's.
  const struct Quantization* quantization;
  const float* steps;  // for each padded output, if it may be multiplied in fixed point
};

// One layer of the pool. Strides count elements; kv_cache.h has the order within a block.
struct KvLayer {
  void* data;
  Dtype dtype;
  Index blocks, heads, block_size, dim;
  Index block_stride, head_stride, value_stride;
  double key_scale, value_scale;  // what is stored, times these, is what was given
};

// Its rows are panels. If the last of `outlier_starts` exceeds `most_outliers`, it gave up.
struct CompressArgs {
  BFloat* panels;
  Outlier* outliers;
  int64_t* outlier_starts;
  Index most_outliers, lowest_exponent;
  Matrix plain;
};

// Its rows are panels.
struct StepsArgs {
  float* steps;
  Matrix plain;
};

struct EmbedArgs {
  float* out;
  const int32_t* token_ids;
  Matrix table;
};

struct LinearArgs {
  float* out;
  const float* x;
  Matrix matrix;
  Activation gate;  // also apply `gated_activation`; each half of the outputs is whole panels
};

struct NormArgs {
  float* out;
  float* x;
  const float* add;  // or null
  const float* weight;
  Index width;
  double eps;
};

struct HeadNormArgs {
  float* out;
  const float* x;
  const float* weight;
  Index width, heads, dim;  // what follows those heads in a row is copied
  double eps;
};

struct ScaleArgs {
  float* out;
  const float* x;
  Index width;
  double factor;
};

struct GateArgs {
  float* out;
  const float* x;
  Index width;  // of `out`
  Activation activation;
};

struct RotateArgs {
  float* queries;
  const float* qkv;
  Index query_heads;
  const float* cos_sin;
  Index max_positions, rotary_dim;
  const int32_t *positions, *slots;
  KvLayer kv;
};

struct AttentionArgs {
  float* out;
  const float* queries;
  Index query_heads;
  const int32_t *query_starts, *context_lens, *table_starts, *block_table;
  Index table_size;
  double scale;
  Index window;        // 0 for none
  double softcap;      // likewise
  const float* sinks;  // one for each query head, or null
  Index fixed_point;   // whether many queries may meet bf16 KV that way
  KvLayer kv;
};

struct SampleArgs {
  int32_t* tokens;
  const float* logits;
  Index vocab;
  const float* temperature;  // null takes the best token of every row
  const int32_t* top_k;      // null skips all three filters
  const float *top_p, *min_p;
  const int64_t* keys;
};

struct ReadArgs {
  float* sums;
  const float* memory;
};

struct MultiplyArgs {
  float* sums;
  Index products;
};

void compress(Team&, const CompressArgs&, Extent);
void measure_steps(Team&, const StepsArgs&, Extent);
void embed(Team&, const EmbedArgs&, Extent);
void linear(Team&, const LinearArgs&, Extent);
void rms_norm(Team&, const NormArgs&, Extent);
void norm_heads(Team&, const HeadNormArgs&, Extent);
void scale(Team&, const ScaleArgs&, Extent);
void gated_activation(Team&, const GateArgs&, Extent);
void rotate_and_store(Team&, const RotateArgs&, Extent);
void attention(Team&, const AttentionArgs&, Extent);
void sample(Team&, const SampleArgs&, Extent);
void read_memory(Team&, const ReadArgs&, Extent);
void multiply_registers(Team&, const MultiplyArgs&, Extent);

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBFloat16: return body(BFloat{});
    case Dtype::kFloat16: return body(Half{});
    default: throw std::invalid_argument("only KV can have this type");
  }
}

template <class Body>
void with_kv_type(Dtype dtype, Body body) {
  return dtype == Dtype::kFp8 ? body(Fp8{}) : with_type(dtype, body);
}

// Kernels check the indices that they are given before any thread follows one.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::out_of_range(otherwise);
}

// Rows to hand out at a time, so that an item is worth waking another core for.
constexpr Index row_grain(Index width) { return ceil_div(4096, width); }

// Both activations are x * sigmoid(something).
ALWAYS_INLINE Vec activate(Vec x, Activation activation) {
  Vec logit = activation == Activation::kSilu ? x : x * (1.59576912f + 0.0713548163f * x * x);
  return x / (1.f + power_of_two(smaller(logit * -kLog2E, splat(127.f))));
}

}  // namespace batonkv
