// A bf16 matrix times many rows, in fixed point (fixed_point.h). Each output's weights have one
// step, and each span of a row has its own. Weights are rounded as they are staged.
#include "fixed_point.h"
#include "matrix.h"
#include "product.h"

namespace batonkv {

#if BATONKV_INTEGER_DOTS
namespace {

constexpr Index kSpan = 192;  // so much of a panel stays in the first-level cache
// Rounding a part of a panel takes about as long as this many tiles do.
constexpr Index kStagingTiles = 2;
// Rows are read in order, so even from a distant cache that costs less than staging more often.
constexpr Index kMostRows = 256;

// One span of one row. Those of the next rows follow, so that tiles read memory in order.
struct Span {
  Fixed values[kSpan];
  float step;
  char padding[60];  // to whole cache lines
};

template <int R, class Ahead>
NEVER_INLINE void multiply(const Span* x, const Fixed* staged, Index depth, const float* steps,
                           const Rows<const float>& base, const Rows<float>& out,
                           const Ahead& ahead) {
  const FixedRows rows{{x->values, sizeof(Span) / sizeof(Fixed)},
                       {&x->step, sizeof(Span) / sizeof(float)}};
  multiply_fixed_tile<R>(rows, staged_at(staged, kSpan), depth, steps, base, out, ahead);
}

class FixedProduct {
 public:
  FixedProduct(Team& team, const LinearArgs& args, Index all_rows)
      : matrix_(args.matrix), all_rows_(all_rows), depth_(padded_depth(matrix_)) {
    const Index inputs = matrix_.inputs, spans = ceil_div(inputs, kSpan);
    x_ = team.shared.get<Span>(spans * all_rows);
    team.for_each_row(all_rows, 2 * row_grain(inputs), [&](Index row, int) {
      for (Index first = 0; first < inputs; first += kSpan) {
        Span& span = x_[first / kSpan * all_rows + row];
        const Index count = std::min(kSpan, inputs - first);
        span.step = round_run(span.values, args.x + row * inputs + first, count);
        std::fill(span.values + count, span.values + round_up(count, kRoundDepth), Fixed{});
      }
    });
  }

  void operator()(Index row, Index rows, Index index, Rows<float> out, float* scratch) const {
    if (matrix_.outliers) {
      in_spans<kStoredStreams>(row, rows, index, out, scratch, Expander(matrix_, index));
    } else {
      in_spans<kMatrixStreams>(row, rows, index, out, scratch, Copier(matrix_, index));
    }
  }

 private:
  template <int Streams, class Stage>
  NEVER_INLINE void in_spans(Index row, Index rows, Index index, Rows<float> out, float* scratch,
                             Stage stage) const {
    const auto panel = panel_of<BFloat>(matrix_, index);
    const float* steps = matrix_.steps + index * kPanelWidth;
    Vec inverses[kTileVecs];
    UNROLL for (int v = 0; v < kTileVecs; v++) inverses[v] = 1.f / load(steps + v * kLanes);
    auto round = [=](Bits pairs, Index column) {
      return pairs_in_steps(pairs, inverses[column / kLanes]);
    };
    Fixed* staged = reinterpret_cast<Fixed*>(scratch);
    const Rows<float> sums{scratch + kSpan * kPanelWidth / 2, kPanelWidth};
    // Staging and the tiles share out the reading of the next span.
    const Index share = ceil_div(kPairBytes<BFloat>, ceil_div(rows, kTileRows) + kStagingTiles);
    const Index stride = stream_bytes(panel);
    Rows<const float> base{bias_of(matrix_, index), 0};
    for (Index first = 0; first < depth_; first += kSpan, base = sums) {
      const Index depth = std::min(kSpan, depth_ - first);
      const char* next = as_bytes(panel.at(first + depth, 0));
      Prefetch<Streams, 64 * kStagingTiles> early{next, kStagingTiles * share, stride};
      stage(first, depth, staged_at(staged, kSpan), round, early);
      Prefetch<Streams, 64> ahead{next + early.step * (depth / kRoundDepth), share, stride};
      const Span* x = x_ + first / kSpan * all_rows_ + row;
      const Rows<float> to = first + depth < depth_ ? sums : out;
      for_each_tile(rows, [&](Index r, auto height) {
        multiply<height>(x + r, staged, depth, steps, base.from(r), to.from(r), ahead);
        ahead.next += share * (depth / kRoundDepth);
      });
    }
  }

  const Matrix& matrix_;
  const Index all_rows_, depth_;
  Span* x_;
};

}  // namespace

void measure_steps(Team& team, const StepsArgs& args, Extent extent) {
  const Index depth = padded_depth(args.plain);
  team.for_each(extent.rows, [&](Index index, int) {
    const auto panel = panel_of<BFloat>(args.plain, index);
    for (Index column = 0; column < kPanelWidth; column += kLanes) {
      Vec longest{};
      for (Index first = 0; first < depth; first += kSpan) {
        const Index count = std::min(kSpan, depth - first);
        const Vec squares = column_squares(panel.from(first, column), count);
        longest = larger(squares, longest) + squares * 0.f;  // keeps a NaN
      }
      store(args.steps + index * kPanelWidth + column, step_for(longest));
    }
  });
}

bool multiply_in_fixed_point(Team& team, const LinearArgs& args, Index rows) {
  if (!args.matrix.steps || rows <= kTileRows) return false;
  const Index panels = ceil_div(args.matrix.outputs, kPanelWidth);
  const Index for_every_thread = rows * panels / (4 * team.size());
  const Footprint footprint{std::clamp(for_every_thread, kFewestBlockRows, kMostRows),
                            padded_depth(args.matrix) * kPairBytes<BFloat> / 2,
                            (kSpan / 2 + kMostRows + kTileRows) * kPanelWidth};
  for_each_panel(team, args, rows, footprint, FixedProduct(team, args, rows));
  return true;
}
#else
void measure_steps(Team&, const StepsArgs&, Extent) { require(false, "no fixed point here"); }

bool multiply_in_fixed_point(Team&, const LinearArgs&, Index) { return false; }
#endif

}  // namespace batonkv
