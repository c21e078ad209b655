// Quantised matrices as floats: a part of a panel is expanded at a time, and then multiplied.
#include "quantized.h"

namespace batonkv {
namespace {

struct PowerOfTwo {  // E8M0
  uint8_t bits;
};

ALWAYS_INLINE Vec widen(const PowerOfTwo* from) { return (Vec)(widen_bytes(from) << 23); }

template <class Body>
void with_scales(const Quantization& q, Body body) {
  switch (q.scale_type) {
    case ScaleType::kFloat32: return body(static_cast<const float*>(q.scales));
    case ScaleType::kBFloat16: return body(static_cast<const BFloat*>(q.scales));
    case ScaleType::kFloat16: return body(static_cast<const Half*>(q.scales));
    case ScaleType::kE4M3: return body(static_cast<const Fp8*>(q.scales));
    case ScaleType::kE8M0: return body(static_cast<const PowerOfTwo*>(q.scales));
  }
}

template <class Body>
void with_codes(const Matrix& matrix, Index panel, Body body) {
  switch (matrix.quantization->element) {
    case Element::kInt8: return body(Codes<Element::kInt8>(matrix, panel));
    case Element::kInt4: return body(Codes<Element::kInt4>(matrix, panel));
    case Element::kFp8: return body(Codes<Element::kFp8>(matrix, panel));
    case Element::kFp4: return body(Codes<Element::kFp4>(matrix, panel));
  }
}

// Depths `first` to `end` of `Columns` columns, in sixteens, since no group is smaller.
template <int Columns, Element E>
NEVER_INLINE void expand(Codes<E> codes, const GroupFactors* factors, Index group, Index column,
                         Index first, Index end, float* to) {
  codes.round += first / kCodeRoundDepth * codes.kShareBytes;
  for (Index depth = first; depth < end; codes.round += codes.kShareBytes) {
    for (int stream = 0; stream < kMatrixStreams; stream++) {
      for (Index byte = 0; byte < codes.kShareBytes; byte += 64) {
        __builtin_prefetch(codes.round + stream * codes.stream_bytes + kStreamAheadBytes + byte);
      }
    }
    for (int half = 0; half < 2 && depth < end; half++, depth += 16, to += 16 * Columns) {
      const GroupFactors& own = factors[depth / group];
      for (Index i = 0; i < Columns; i += kLanes) {
        const Vec scale = load(own.scales + column + i), zero = load(own.zeros + column + i);
        Codes<E> part = codes;  // the second sixteen are in the second half of the streams
        part.round += half * kMatrixStreams / 2 * codes.stream_bytes;
        UNROLL for (int d = 0; d < 16; d++) {
          const Vec level = part.levels(d, column + i);
          store(to + d * Columns + i, (E == Element::kFp8 ? level : level - zero) * scale);
        }
      }
    }
  }
}

template <int R>
NEVER_INLINE void multiply(Rows<const float> x, const float* staged, Index depth,
                           const Rows<const float>& base, const Rows<float>& out) {
  multiply_tile<R, kTileVecs>(x, Panel<const float>{staged, kPanelWidth}, depth, base, out);
}

void multiply_as_floats(Team& team, const LinearArgs& args, Index all_rows) {
  const Matrix& matrix = args.matrix;
  const Rows<const float> x{args.x, matrix.inputs};
  auto multiply_panel = [&](Index row, Index rows, Index panel, Rows<float> out, float* staged) {
    const GroupFactors* factors = read_factors(matrix, panel, staged + kStagedDepth * kPanelWidth);
    Rows<const float> base{bias_of(matrix, panel), 0};
    for (Index first = 0; first < matrix.inputs; first += kStagedDepth, base = out) {
      const Index end = std::min(first + kStagedDepth, matrix.inputs);
      with_codes(matrix, panel, [&](auto codes) {
        expand<kPanelWidth>(codes, factors, matrix.quantization->group, 0, first, end, staged);
      });
      for_each_tile(rows, [&](Index r, auto height) {
        multiply<height>(x.from(row + r, first), staged, end - first, base.from(r), out.from(r));
      });
    }
  };
  const Index row_bytes = matrix.inputs * sizeof(float);
  const Footprint footprint{rows_in_cache(row_bytes), matrix.inputs * kPanelWidth,
                            kStagedDepth * kPanelWidth + factor_floats(matrix)};
  for_each_panel(team, args, all_rows, footprint, multiply_panel);
}

}  // namespace

const GroupFactors* read_factors(const Matrix& matrix, Index panel, float* scratch) {
  const Quantization& q = *matrix.quantization;
  const Index groups = count_groups(matrix), count = groups * kPanelWidth;
  const float middle = q.element == Element::kInt8 ? 128 : q.element == Element::kInt4 ? 8 : 12;
  auto* factors = reinterpret_cast<GroupFactors*>(scratch);
  Vec gains[kTileVecs];
  for (int v = 0; v < kTileVecs; v++) {
    gains[v] = q.row_scales ? load(q.row_scales + panel * kPanelWidth + v * kLanes) : splat(1);
    if (q.element == Element::kFp4) gains[v] *= 0.5f;
  }
  const uint8_t* zeros = q.zeros;
  with_scales(q, [&](auto* scales) {
    for (Index group = 0, at = panel * count; group < groups; group++) {
      UNROLL for (int v = 0; v < kTileVecs; v++, at += kLanes) {
        __builtin_prefetch(scales + at + count);
        store(factors[group].scales + v * kLanes, widen(scales + at) * gains[v]);
        store(factors[group].zeros + v * kLanes,
              zeros ? to_floats((Ints)widen_bytes(zeros + at)) : splat(middle));
      }
    }
  });
  return factors;
}

void linear_quantized(Team& team, LinearArgs args, Index rows) {
  const Index inputs = args.matrix.inputs;
  if (const int32_t* order = args.matrix.quantization->order) {
    static thread_local Scratch scratch;  // not the team's, which the product uses
    float* reordered = scratch.get<float>(rows * inputs);
    team.for_each_row(rows, row_grain(inputs), [&](Index row, int) {
      for (Index i = 0; i < inputs; i++) reordered[row * inputs + i] = args.x[row * inputs + order[i]];
    });
    args.x = reordered;
  }
  if (!multiply_as_integers(team, args, rows)) multiply_as_floats(team, args, rows);
}

void embed_quantized(Team& team, const EmbedArgs& args, Index rows) {
  const Matrix& table = args.table;
  const Quantization& q = *table.quantization;
  const Index expanded = round_up(table.inputs, 16) * kLanes, floats = expanded + factor_floats(table);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  team.for_each_row(rows, row_grain(table.inputs), [&](Index row, int thread) {
    const Index panel = args.token_ids[row] / kPanelWidth, column = args.token_ids[row] % kPanelWidth;
    float *staged = scratch + thread * floats, *out = args.out + row * table.inputs;
    const GroupFactors* factors = read_factors(table, panel, staged + expanded);
    with_codes(table, panel, [&](auto codes) {
      expand<kLanes>(codes, factors, q.group, column - column % kLanes, 0, table.inputs, staged);
    });
    for (Index i = 0; i < table.inputs; i++) {
      out[q.order ? q.order[i] : i] = staged[i * kLanes + column % kLanes];
    }
  });
}

}  // namespace batonkv
