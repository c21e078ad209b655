// Products with packed matrices, and looking rows up in them.
#include <algorithm>

#include "matrix.h"

namespace batonkv {
namespace {

// An item's rows stay in the second-level cache while its panels pass by.
constexpr Index kRowBlockBytes = 256 << 10;
constexpr Index kFewestBlockRows = 96;
// From three tiles, widening a panel once is cheaper than widening it in every tile, except with
// AVX2, where widening runs beside the multiplications.
constexpr Index kTilesWorthWidening = 3;
// So much of a panel is staged at a time that it stays in the first-level cache.
constexpr Index kStagedDepth = 6144 / kPanelWidth;
// One tile takes a panel as fast as memory delivers it, and asks this far ahead in each stream.
constexpr Index kStreamAheadBytes = 768;
// An item holds about this much of a matrix, for one tile.
constexpr Index kItemBytes = 64 << 10;

// These are never inlined, so that each loop has the registers to itself.
template <int R, class X, class W, class Ahead>
NEVER_INLINE void multiply(Rows<const X> x, const MatrixPanel<const W>& panel, Index depth,
                           const float* bias, const Rows<float>& out, const Ahead& ahead) {
  MatrixPanel<const W> of_known_width{panel.data, kPanelWidth, panel.stream_stride};
  multiply_tile<R, kTileVecs>(x, of_known_width, depth, {bias, 0}, out, ahead);
}

template <class T>
constexpr MatrixPanel<T> staged_at(T* scratch) {
  return {scratch, kPanelWidth, kStagedDepth / kMatrixStreams * kPanelWidth};
}

template <int R, class X, class T, class Ahead>
NEVER_INLINE void multiply_staged(Rows<const X> x, const T* staged, Index depth,
                                  const Rows<const float>& base, const Rows<float>& out,
                                  const Ahead& ahead) {
  multiply_tile<R, kTileVecs>(x, staged_at(staged), depth, base, out, ahead);
}

template <class W>
class Product {
  using X = Operand<W>;
  static constexpr Index kPairBytes = 2 * kPanelWidth * sizeof(W);
  static constexpr bool kWidens = !std::is_same_v<X, W> && kRegisters == 32;

 public:
  Product(const LinearArgs& args, Rows<const X> x)
      : args_(args),
        matrix_(args.matrix),
        x_(x),
        gated_(args.gate != Activation::kNone),
        width_(gated_ ? matrix_.outputs / 2 : matrix_.outputs),
        panels_(ceil_div(width_, kPanelWidth)),
        depth_(padded_depth(matrix_)),
        panel_bytes_(depth_ * kPanelWidth * sizeof(W)) {}

  void run(Team& team, Index rows) const {
    Index most_rows = std::max<Index>(kRowBlockBytes / (depth_ * sizeof(X)), kFewestBlockRows);
    Index block_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), kTileRows);
    Index item_panels = rows > kTileRows ? 1 : ceil_div(kItemBytes, panel_bytes_ << gated_);
    Index items_per_block = ceil_div(panels_, item_panels);
    Index floats = (2 * block_rows + kStagedDepth) * kPanelWidth;
    float* scratch = team.per_thread.get<float>(floats * team.size());
    team.for_each(ceil_div(rows, block_rows) * items_per_block, [&](Index item, int thread) {
      Index row = item / items_per_block * block_rows, first = item % items_per_block * item_panels;
      for (Index panel = first; panel < std::min(first + item_panels, panels_); panel++) {
        write_columns(row, std::min(block_rows, rows - row), panel, scratch + thread * floats);
      }
    });
  }

 private:
  // One panel's width of the output, for a block of rows.
  void write_columns(Index row, Index rows, Index panel, float* scratch) const {
    Index column = panel * kPanelWidth;
    Rows<float> out = Rows<float>{args_.out, width_}.from(row, column);
    Rows<float> left{scratch, kPanelWidth}, right = left.from(rows);
    float* staged = right[rows];
    if (gated_) {
      multiply_panel(row, rows, panel, left, staged);
      multiply_panel(row, rows, panels_ + panel, right, staged);
      for (Index r = 0; r < rows; r++) {
        for (Index i = 0; i < kPanelWidth; i += kLanes) {
          store(out[r] + i, activate(load(left[r] + i), args_.gate) * load(right[r] + i));
        }
      }
    } else if (column + kPanelWidth <= width_) {
      multiply_panel(row, rows, panel, out, staged);
    } else {
      multiply_panel(row, rows, panel, left, staged);
      for (Index r = 0; r < rows; r++) std::copy_n(left[r], width_ - column, out[r]);
    }
  }

  void multiply_panel(Index row, Index rows, Index index, Rows<float> out, float* staged) const {
    const auto panel = panel_of<W>(matrix_, index);
    const Index tiles = ceil_div(rows, kTileRows);
    const bool widens = kWidens && tiles >= kTilesWorthWidening;
    if constexpr (kPaired<W>) {
      if (matrix_.outliers) {
        auto in_stages_at = [&](auto* scratch) {
          in_stages<kStoredStreams>(row, rows, index, out, scratch, Expander(matrix_, index));
        };
        if constexpr (kWidens) {
          if (widens) return in_stages_at(staged);
        }
        return in_stages_at(reinterpret_cast<W*>(staged));
      }
    }
    if constexpr (kWidens) {
      auto widen_part = [&](Index first, Index depth, MatrixPanel<float> to) {
        stage_panel<kPanelWidth>(panel.from(first, 0), depth, to);
      };
      if (widens) return in_stages<kMatrixStreams>(row, rows, index, out, staged, widen_part);
    }
    // Several tiles share out the reading of the next panel.
    const Index lead = tiles == 1 ? kStreamAheadBytes : panel_bytes_ / kMatrixStreams;
    Prefetch<kMatrixStreams, kPairBytes> ahead{
        as_bytes(panel.data) + lead, ceil_div(kPairBytes, tiles), stream_bytes(panel)};
    for_each_tile(rows, [&](Index r, auto height) {
      multiply<height>(x_.from(row + r), panel, matrix_.inputs, bias_of(index), out.from(r), ahead);
      ahead.next += ahead.step * (depth_ / kRoundDepth);
    });
  }

  // `stage` puts a part of the panel in `staged`. The tiles share out the reading of the next part.
  template <int Streams, class T, class Stage>
  NEVER_INLINE void in_stages(Index row, Index rows, Index index, Rows<float> out, T* staged,
                              Stage stage) const {
    constexpr Index kMostStep = kPairBytes / (std::is_same_v<T, W> ? 1 : kTilesWorthWidening);
    const Index step = ceil_div(kPairBytes, ceil_div(rows, kTileRows));
    const auto panel = panel_of<W>(matrix_, index);
    Rows<const float> base{bias_of(index), 0};
    for (Index first = 0; first < depth_; first += kStagedDepth, base = out) {
      const Index end = std::min(first + kStagedDepth, depth_);
      const Index used = std::min(end, matrix_.inputs) - first;
      stage(first, end - first, staged_at(staged));
      Prefetch<Streams, kMostStep> ahead{as_bytes(panel.at(end, 0)), step, stream_bytes(panel)};
      for_each_tile(rows, [&](Index r, auto height) {
        Rows<const X> x = x_.from(row + r, first);
        multiply_staged<height>(x, staged, used, base.from(r), out.from(r), ahead);
        ahead.next += step * ((end - first) / kRoundDepth);
      });
    }
  }

  static Index stream_bytes(MatrixPanel<const W> panel) { return panel.stream_stride * sizeof(W); }

  const float* bias_of(Index panel) const {
    return matrix_.bias ? matrix_.bias + panel * kPanelWidth : nullptr;
  }

  const LinearArgs& args_;
  const Matrix& matrix_;
  Rows<const X> x_;
  bool gated_;
  Index width_, panels_;  // of the output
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
