// Where a packed matrix's weights lie, and how bf16 weights are held in 12 bits without loss.
//
// Nearly all weights of a matrix have one of 16 exponents. Counted from the lowest of those, the
// exponent leaves four bits of each weight spare, so three weights carry a fourth: the matrix has
// only its first kStoredStreams streams. The weights that do not fit are listed as outliers.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace batonkv {

template <class T>
using MatrixPanel = Panel<T, kMatrixStreams>;

constexpr Index kRoundDepth = 2 * kMatrixStreams;  // a pair from each stream
constexpr int kFoldedStreams = kMatrixStreams / 4, kStoredStreams = 3 * kFoldedStreams;

template <class W>
constexpr Index kPairBytes = 2 * kPanelWidth * sizeof(W);  // of one stream, in a round

inline Index padded_depth(const Matrix& matrix) { return round_up(matrix.inputs, kRoundDepth); }

template <class W>
MatrixPanel<const W> panel_of(const Matrix& matrix, Index index) {
  Index share = padded_depth(matrix) / kMatrixStreams;
  return {static_cast<const W*>(matrix.panels) + index * share * kPanelWidth, kPanelWidth,
          share * round_up(matrix.outputs, kPanelWidth) + kStreamGapBytes / Index{sizeof(W)}};
}

// A part of a panel, with room for `depth`.
template <class T>
constexpr MatrixPanel<T> staged_at(T* scratch, Index depth) {
  return {scratch, kPanelWidth, depth / kMatrixStreams * kPanelWidth};
}

template <class W>
Index stream_bytes(MatrixPanel<const W> panel) {
  return panel.stream_stride * sizeof(W);
}

// Each lane holds a pair of weights, so every constant is there twice.
constexpr uint32_t twice(uint32_t bits) { return bits << 16 | bits; }
constexpr uint32_t kKeptBits = twice(0x87ff);  // sign, four of the exponent, and the fraction

ALWAYS_INLINE Bits blend(uint32_t mask, Bits where_set, Bits elsewhere) {
  return elsewhere ^ ((elsewhere ^ where_set) & mask);
}

ALWAYS_INLINE void fold_in(Bits (&three)[3], Bits fourth) {
  three[0] = blend(kKeptBits, three[0], fourth << 11);
  three[1] = blend(kKeptBits, three[1], fourth << 7);
  three[2] = blend(kKeptBits, three[2], blend(twice(0x4000), fourth >> 1, fourth << 3));
}

// Only the kept bits of the result mean anything.
ALWAYS_INLINE Bits unfold(const Bits (&three)[3]) {
  Bits low = blend(twice(0x000f), three[0] >> 11, three[1] >> 7);
  return blend(twice(0x00ff), low, blend(twice(0x8000), three[2] << 1, three[2] >> 3));
}

struct Unchanged {
  Bits operator()(Bits pairs, Index) const { return pairs; }
};

// Reads a panel of a compressed matrix, a stretch of depths at a time and in order.
class Expander {
 public:
  Expander(const Matrix& matrix, Index index)
      : panel_(panel_of<BFloat>(matrix, index)),
        lowest_(twice(matrix.lowest_exponent << 7)),
        outlier_(matrix.outliers + matrix.outlier_starts[index]),
        end_(matrix.outliers + matrix.outlier_starts[index + 1]) {
    __builtin_prefetch(outlier_);
  }

  // Writes `depth` depths from `first`, in whole rounds, through `change(pairs, first_column)`.
  template <class T, class Change = Unchanged, class Ahead = Prefetch<0, 0>>
  ALWAYS_INLINE void operator()(Index first, Index depth, MatrixPanel<T> to, Change change = {},
                                Ahead ahead = {}) {
    const auto from = panel_.from(first, 0);
    const uint32_t lowest = lowest_;
    for (Index round = 0; round < depth / kRoundDepth; round++) {
      UNROLL for (int stream = 0; stream < kFoldedStreams; stream++) {
        UNROLL for (int i = 0; i < 3; i++) ahead.ask(3 * stream + i);
        const BFloat* source = from.data + stream * from.stream_stride + round * 2 * kPanelWidth;
        T* target = to.data + stream * to.stream_stride + round * 2 * kPanelWidth;
        UNROLL for (Index column = 0; column < kPanelWidth; column += kLanes) {
          auto write = [&](int i, Bits kept) {
            T* at = target + i * kFoldedStreams * to.stream_stride + (kPaired<T> ? 2 : 1) * column;
            store_pairs(at, kPanelWidth, change((kept & kKeptBits) + lowest, column));
          };
          Bits three[3];
          UNROLL for (int i = 0; i < 3; i++) {
            three[i] = load<Bits>(source + i * kFoldedStreams * from.stream_stride + 2 * column);
            write(i, three[i]);
          }
          write(3, unfold(three));
        }
      }
    }
    for (; outlier_ != end_ && outlier_->depth < first + depth; outlier_++) {
      const size_t column = outlier_->column;
      T* place = to.at(outlier_->depth - first, column);
      if constexpr (kPaired<T>) {
        place->bits = change(Bits{} + outlier_->value.bits, column)[column % kLanes];
      } else {
        *place = to_float(outlier_->value);
      }
    }
  }

 private:
  MatrixPanel<const BFloat> panel_;
  uint32_t lowest_;
  const Outlier *outlier_, *end_;
};

// As `Expander`, for a bf16 matrix that is not compressed.
class Copier {
 public:
  Copier(const Matrix& matrix, Index index) : panel_(panel_of<BFloat>(matrix, index)) {}

  template <class T, class Change, class Ahead>
  ALWAYS_INLINE void operator()(Index first, Index depth, MatrixPanel<T> to, Change change,
                                Ahead ahead) const {
    for (Index round = 0; round < depth; round += kRoundDepth) {
      UNROLL for (int stream = 0; stream < kMatrixStreams; stream++) {
        ahead.ask(stream);
        UNROLL for (Index column = 0; column < kPanelWidth; column += kLanes) {
          const Bits pairs = load<Bits>(panel_.from(first + round, 0).at(2 * stream, column));
          store_pairs(to.from(round, 0).at(2 * stream, column), kPanelWidth, change(pairs, column));
        }
      }
    }
  }

 private:
  MatrixPanel<const BFloat> panel_;
};

// False, with nothing done, if the matrix has no steps or the rows are too few to gain.
bool multiply_in_fixed_point(Team&, const LinearArgs&, Index rows);

}  // namespace batonkv
