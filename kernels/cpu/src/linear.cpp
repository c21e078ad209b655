// Products with packed matrices, and looking rows up in them.
#include <algorithm>

#include "matrix.h"
#include "quantized.h"

namespace batonkv {
namespace {

// From three tiles, widening a panel once is cheaper than widening it in every tile, except with
// AVX2, where widening runs beside the multiplications.
constexpr Index kTilesWorthWidening = 3;
// So few rows take no longer to multiply than their panel does to expand.
constexpr Index kRowsLikeStaging = 2;

// These are never inlined, so that each loop has the registers to itself.
template <int R, class X, class W, class Ahead>
NEVER_INLINE void multiply(Rows<const X> x, const MatrixPanel<const W>& panel, Index depth,
                           const float* bias, const Rows<float>& out, const Ahead& ahead) {
  MatrixPanel<const W> of_known_width{panel.data, kPanelWidth, panel.stream_stride};
  multiply_tile<R, kTileVecs>(x, of_known_width, depth, {bias, 0}, out, ahead);
}

template <int R, class X, class T, class Ahead>
NEVER_INLINE void multiply_staged(Rows<const X> x, const T* staged, Index depth,
                                  const Rows<const float>& base, const Rows<float>& out,
                                  const Ahead& ahead) {
  multiply_tile<R, kTileVecs>(x, staged_at(staged, kStagedDepth), depth, base, out, ahead);
}

template <class W>
class Product {
  using X = Operand<W>;
  static constexpr Index kPairBytes = batonkv::kPairBytes<W>;
  static constexpr bool kWidens = !std::is_same_v<X, W> && kRegisters == 32;

 public:
  Product(const LinearArgs& args, Rows<const X> x)
      : args_(args),
        matrix_(args.matrix),
        x_(x),
        depth_(padded_depth(matrix_)),
        panel_bytes_(depth_ * kPanelWidth * sizeof(W)) {}

  void run(Team& team, Index rows) const {
    const Footprint footprint{rows_in_cache(depth_ * sizeof(X)), panel_bytes_,
                              kStagedDepth * kPanelWidth};
    for_each_panel(team, args_, rows, footprint, [&](auto... where) { multiply_panel(where...); });
  }

 private:
  void multiply_panel(Index row, Index rows, Index index, Rows<float> out, float* staged) const {
    const auto panel = panel_of<W>(matrix_, index);
    const Index tiles = ceil_div(rows, kTileRows);
    const bool widens = kWidens && tiles >= kTilesWorthWidening;
    if constexpr (kPaired<W>) {
      if (matrix_.outliers) {
        auto in_stages_at = [&](auto* scratch, auto halves) {
          Expander expander(matrix_, index);
          in_stages<kStoredStreams, halves>(row, rows, index, out, scratch, expander);
        };
        if constexpr (kWidens) {
          if (widens) return in_stages_at(staged, std::false_type{});
        }
        W* pairs = reinterpret_cast<W*>(staged);
        // On AMD's processors, reading ahead while expanding pays at any number of rows.
        if (kMultipliesPairs || rows <= kRowsLikeStaging) {
          return in_stages_at(pairs, std::true_type{});
        }
        return in_stages_at(pairs, std::false_type{});
      }
    }
    if constexpr (kWidens) {
      auto widened = [&](Index first, Index depth, MatrixPanel<float> to) {
        stage_panel<kPanelWidth>(panel.from(first, 0), depth, to);
      };
      if (widens) return in_stages<kMatrixStreams, false>(row, rows, index, out, staged, widened);
    }
    const float* bias = bias_of(matrix_, index);
    // Several tiles share out the reading of the next panel.
    const Index lead = tiles == 1 ? kStreamAheadBytes : panel_bytes_ / kMatrixStreams;
    Prefetch<kMatrixStreams, kPairBytes> ahead{
        as_bytes(panel.data) + lead, ceil_div(kPairBytes, tiles), stream_bytes(panel)};
    for_each_tile(rows, [&](Index r, auto height) {
      multiply<height>(x_.from(row + r), panel, matrix_.inputs, bias, out.from(r), ahead);
      ahead.next += ahead.step * (depth_ / kRoundDepth);
    });
  }

  // `stage` puts a part of the panel in `staged`. The tiles share out the reading of the next part,
  // and with `Halves` so does `stage`.
  template <int Streams, bool Halves, class T, class Stage>
  NEVER_INLINE void in_stages(Index row, Index rows, Index index, Rows<float> out, T* staged,
                              Stage stage) const {
    constexpr Index kFewestReaders = std::is_same_v<T, W> ? 1 + Halves : kTilesWorthWidening;
    constexpr Index kMostStep = kPairBytes / kFewestReaders;
    const Index step = ceil_div(kPairBytes, ceil_div(rows, kTileRows) + Halves);
    const auto panel = panel_of<W>(matrix_, index);
    Rows<const float> base{bias_of(matrix_, index), 0};
    for (Index first = 0; first < depth_; first += kStagedDepth, base = out) {
      const Index end = std::min(first + kStagedDepth, depth_);
      const Index used = std::min(end, matrix_.inputs) - first;
      Prefetch<Streams, kMostStep> ahead{as_bytes(panel.at(end, 0)), step, stream_bytes(panel)};
      if constexpr (Halves) {
        stage(first, end - first, staged_at(staged, kStagedDepth), Unchanged{}, ahead);
        ahead.next += step * ((end - first) / kRoundDepth);
      } else {
        stage(first, end - first, staged_at(staged, kStagedDepth));
      }
      for_each_tile(rows, [&](Index r, auto height) {
        Rows<const X> x = x_.from(row + r, first);
        multiply_staged<height>(x, staged, used, base.from(r), out.from(r), ahead);
        ahead.next += step * ((end - first) / kRoundDepth);
      });
    }
  }

  const LinearArgs& args_;
  const Matrix& matrix_;
  Rows<const X> x_;
  Index depth_, panel_bytes_;
};

template <class X>
Rows<const X> as_operand(Team& team, const float* x, Index rows, Index width) {
  if constexpr (std::is_same_v<X, float>) {
    return {x, width};
  } else {
    Index stride = round_up(width, kLanes);
    Rows<X> narrowed{team.shared.get<X>(rows * stride), stride};
    team.for_each_row(rows, 4 * row_grain(width), [&](Index row, int) {
      narrow_row(narrowed[row], x + row * width, width);
    });
    return narrowed;
  }
}

}  // namespace

void linear(Team& team, const LinearArgs& args, Extent extent) {
  if (args.matrix.quantization) return linear_quantized(team, args, extent.rows);
  if (multiply_in_fixed_point(team, args, extent.rows)) return;
  with_type(args.matrix.dtype, [&](auto type) {
    using W = decltype(type);
    auto x = as_operand<Operand<W>>(team, args.x, extent.rows, args.matrix.inputs);
    Product<W>(args, x).run(team, extent.rows);
  });
}

void embed(Team& team, const EmbedArgs& args, Extent extent) {
  const Matrix& table = args.table;
  for (Index row = 0; row < extent.rows; row++) {
    Index token = args.token_ids[row];
    require(0 <= token && token < table.outputs, "a token id is outside the vocabulary");
  }
  if (table.quantization) return embed_quantized(team, args, extent.rows);
  const Index depth = padded_depth(table), size = table.outliers ? depth * kPanelWidth : 0;
  BFloat* scratch = team.per_thread.get<BFloat>(size * team.size());
  team.for_each_row(extent.rows, row_grain(table.inputs), [&](Index row, int thread) {
    const Index token = args.token_ids[row], index = token / kPanelWidth;
    auto copy_from = [&](auto panel) {
      float* out = args.out + row * table.inputs;
      for (Index i = 0; i < table.inputs; i++) out[i] = to_float(*panel.at(i, token % kPanelWidth));
    };
    if (table.outliers) {
      MatrixPanel<BFloat> expanded{scratch + thread * size, kPanelWidth, size / kMatrixStreams};
      Expander(table, index)(0, depth, expanded);
      copy_from(expanded);
    } else {
      with_type(table.dtype, [&](auto type) { copy_from(panel_of<decltype(type)>(table, index)); });
    }
  });
}

}  // namespace batonkv
