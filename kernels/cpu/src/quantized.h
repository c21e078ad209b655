// Where a quantised matrix's codes and scales lie, and what they are worth.
//
// A panel is stored in rounds of 32 depths, and each round is dealt out to the streams. Within a
// round, a column's codes fill a 32-bit word and then the next column's do, because that is what a
// processor's integer dot product takes. FP8 has one code in place of the word.
#pragma once

#include "product.h"
#include "simd_bytes.h"

namespace batonkv {

enum class Element : Index { kInt8, kInt4, kFp8, kFp4 };
enum class ScaleType : Index { kFloat32, kBFloat16, kFloat16, kE4M3, kE8M0 };

// `Quantized` of kernels/quantized.py, which has the meanings.
struct Quantization {
  Element element;
  Index group, stream_bytes;
  const void* scales;  // [panel][group][column]
  ScaleType scale_type;
  const uint8_t* zeros;  // likewise. This and the next two may be null
  const float* row_scales;
  const int32_t* order;
};

constexpr Index kCodeRoundDepth = 32;

// Twice each E2M1 value, plus 12: so FP4 is one more kind of integer.
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

ALWAYS_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

template <Element E>
struct Codes {
  static constexpr int kBits = E == Element::kInt8 || E == Element::kFp8 ? 8 : 4;
  static constexpr int kWordDepth = 32 / kBits;
  static constexpr Index kShareBytes = kCodeRoundDepth * kPanelWidth * kBits / 8 / kMatrixStreams;

  static Index panel_share(const Matrix& matrix) {
    return ceil_div(matrix.inputs, kCodeRoundDepth) * kShareBytes;
  }

  Codes(const Matrix& matrix, Index panel)
      : round(as_bytes(matrix.panels) + panel * panel_share(matrix)),
        stream_bytes(matrix.quantization->stream_bytes) {}

  ALWAYS_INLINE const char* at(size_t byte) const {
    return round + byte / kShareBytes * stream_bytes + byte % kShareBytes;
  }

  // Of kLanes columns, the words that hold `depth` of this round.
  ALWAYS_INLINE Bits words(size_t depth, Index column) const {
    return load<Bits>(at(4 * (depth / kWordDepth * kPanelWidth + column)));
  }

  // Before zeros and scales.
  ALWAYS_INLINE Vec levels(size_t depth, Index column) const {
    if constexpr (E == Element::kFp8) {
      return widen(reinterpret_cast<const Fp8*>(at(depth * kPanelWidth + column)));
    }
    Bits code = words(depth, column) >> uint32_t(depth % kWordDepth * kBits) & ((1 << kBits) - 1);
    if constexpr (E == Element::kFp4) {
      // Read as a normal number, a subnormal one is too large.
      Vec normal = (Vec)(((code & 7) << 22) + (127 << 23)), size = smaller(normal, 2 * normal - 2);
      return 12.f + (Vec)((Bits)size | (code & 8) << 28);
    }
    return to_floats((Ints)code);
  }

  const char* round;
  Index stream_bytes;
};

// For one group of a panel: weight = (level - zero) * scale.
struct GroupFactors {
  float scales[kPanelWidth], zeros[kPanelWidth];
};

inline Index count_groups(const Matrix& matrix) {
  return ceil_div(matrix.inputs, matrix.quantization->group);
}

inline Index factor_floats(const Matrix& matrix) { return count_groups(matrix) * 2 * kPanelWidth; }

// Fills `scratch`, of `factor_floats`, with those of every group.
const GroupFactors* read_factors(const Matrix&, Index panel, float* scratch);

void linear_quantized(Team&, LinearArgs, Index rows);
void embed_quantized(Team&, const EmbedArgs&, Index rows);

// False, with nothing done, if the matrix or the processor does not suit.
bool multiply_as_integers(Team&, const LinearArgs&, Index rows);

}  // namespace batonkv
