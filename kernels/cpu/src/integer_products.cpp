// Quantised matrices times activations rounded to 8 bits, by the processor's integer dot products.
//
// Each span of a row has a scale of its own, so an outlier coarsens only its neighbours. A span's
// dot product is exact, and is scaled into a float sum.
#include "quantized.h"

namespace batonkv {

#if BATONKV_INTEGER_DOTS
namespace {

struct SpanFactors {
  float scale, sum;  // of the rounded values, which a zero point multiplies
};

struct RoundedRows {
  RoundedRows from(Index row) const { return {values.from(row), spans.from(row)}; }

  Rows<int8_t> values;
  Rows<SpanFactors> spans;
};

template <int Span, bool ForNibbles>
void round_row(const float* x, Index width, int8_t* values, SpanFactors* spans) {
  constexpr int kVecs = Span / kLanes;
  for (Index at = 0; at < round_up(width, kCodeRoundDepth); at += Span) {
    Vec part[kVecs], peaks = splat(1e-30f), sums = {};
    UNROLL for (int v = 0; v < kVecs; v++) {
      const Index start = at + v * kLanes;
      part[v] = start < width ? load_up_to(x + start, width - start) : Vec{};
      peaks = larger((Vec)((Bits)part[v] & 0x7fffffff), peaks);
    }
    const float scale = lane_max(peaks) * (1.f / 127), inverse = 1 / scale;
    UNROLL for (int v = 0; v < kVecs; v++) {
      constexpr float kRounder = 0x1.8p23f;  // leaves the whole number in the low bits
      const Vec rounded = part[v] * inverse + kRounder;
      sums += rounded - kRounder;
      store_low_bytes<ForNibbles>(values + at + v * kLanes, (Bits)rounded);
    }
    *spans++ = {scale, lane_sum(sums)};
  }
}

// Four depths of each column, a byte each. Of a word of nibbles: the even depths, then the odd.
template <Element E>
ALWAYS_INLINE Bits quartet(const Codes<E>& codes, int depth, Index column) {
  Bits words = codes.words(depth, column);
  if constexpr (E == Element::kInt8) return words;
  Bits nibbles = (depth % 8 ? words >> 4 : words) & 0x0f0f0f0f;
  return E == Element::kFp4 ? look_up_bytes(kFp4Levels, nibbles) : nibbles;
}

template <int R, int Span, Element E>
NEVER_INLINE void multiply(RoundedRows x, Codes<E> codes, const GroupFactors* factors, Index group,
                           Index depth, const float* bias, Rows<float> out, const char* ahead,
                           Index ahead_step) {
  constexpr int V = kTileVecs;
  constexpr bool kWholeBytes = E == Element::kInt8;
  Vec totals[R][V];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) totals[r][v] = bias ? load(bias + v * kLanes) : Vec{};
  }
  for (Index done = 0, group_end = group; done < depth; ahead += ahead_step) {
    UNROLL for (int first = 0; first < kCodeRoundDepth; first += Span) {
      Ints sums[R][V] = {};
      UNROLL for (int d = first; d < first + Span; d += 4) {
        Bits columns[V];
        if (R > 2) asm("" : "+r"(codes.round));  // load a word again rather than spill it
        UNROLL for (Index byte = 0; byte < codes.kShareBytes; byte += 64) {
          prefetch_weights(ahead + d / 4 * codes.stream_bytes + byte);
        }
        UNROLL for (int v = 0; v < V; v++) columns[v] = quartet(codes, d, v * kLanes);
        UNROLL for (int r = 0; r < R; r++) {
          const Bits four = Bits{} + load<uint32_t>(x.values[r] + d);
          UNROLL for (int v = 0; v < V; v++) add_dots<kWholeBytes>(sums[r][v], columns[v], four);
        }
      }
      if (R > 2) asm("" : "+m"(totals));  // the registers are for the sums
      UNROLL for (int v = 0; v < V; v++) {
        const Vec scale = load(factors->scales + v * kLanes);
        const Vec zero = load(factors->zeros + v * kLanes) - (kWholeBytes ? kDotsOffset : 0.f);
        UNROLL for (int r = 0; r < R; r++) {
          const SpanFactors& span = *x.spans[r];
          totals[r][v] += (to_floats(sums[r][v]) - zero * span.sum) * (scale * span.scale);
        }
      }
      if (R > 2) asm("" : "+m"(totals));
      x.spans.data++;
      if ((done += Span) == group_end && done < depth) factors++, group_end += group;
    }
    x.values.data += kCodeRoundDepth;
    codes.round += codes.kShareBytes;
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) store(out[r] + v * kLanes, totals[r][v]);
  }
}

template <Element E, int Span>
bool product(Team& team, const LinearArgs& args, Index all_rows) {
  const Matrix& matrix = args.matrix;
  const Index inputs = matrix.inputs, group = matrix.quantization->group;
  if (matrix.quantization->element != E || (group < inputs && group % Span)) return false;

  const Index depth = round_up(inputs, kCodeRoundDepth), spans = depth / Span;
  const Index row_bytes = depth + spans * sizeof(SpanFactors), share = Codes<E>::panel_share(matrix);
  int8_t* values = team.shared.get<int8_t>(all_rows * row_bytes);
  const RoundedRows x{{values, depth},
                      {reinterpret_cast<SpanFactors*>(values + all_rows * depth), spans}};
  team.for_each_row(all_rows, row_grain(inputs), [&](Index row, int) {
    round_row<Span, Codes<E>::kBits == 4>(args.x + row * inputs, inputs, x.values[row], x.spans[row]);
  });

  auto multiply_panel = [&](Index row, Index rows, Index panel, Rows<float> out, float* scratch) {
    const GroupFactors* factors = read_factors(matrix, panel, scratch);
    const Codes<E> codes(matrix, panel);
    // Several tiles share out the reading of the next panel.
    const Index tiles = ceil_div(rows, kTileRows), step = ceil_div(codes.kShareBytes, tiles);
    const char* ahead = codes.round + (tiles == 1 ? kStreamAheadBytes : share);
    for_each_tile(rows, [&](Index r, auto height) {
      multiply<height, Span>(x.from(row + r), codes, factors, group, inputs, bias_of(matrix, panel),
                             out.from(r), ahead, step);
      ahead += step * (depth / kCodeRoundDepth);
    });
  };
  const Footprint footprint{rows_in_cache(row_bytes), share * kMatrixStreams,
                            factor_floats(matrix)};
  for_each_panel(team, args, all_rows, footprint, multiply_panel);
  return true;
}

}  // namespace

bool multiply_as_integers(Team& team, const LinearArgs& args, Index rows) {
  return args.matrix.dtype != Dtype::kFloat32 && has_integer_dots() &&
         (product<Element::kInt8, 32>(team, args, rows) ||
          product<Element::kInt4, 32>(team, args, rows) ||
          product<Element::kFp4, 32>(team, args, rows) ||
          product<Element::kFp4, 16>(team, args, rows));
}
#else
bool multiply_as_integers(Team&, const LinearArgs&, Index) { return false; }
#endif

}  // namespace batonkv
