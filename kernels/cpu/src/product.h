// How a product is shared among the threads, whatever the form of its matrix.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "tile.h"

namespace batonkv {

// An item's rows stay in the second-level cache while its panels pass by.
constexpr Index kRowBlockBytes = 256 << 10;
constexpr Index kFewestBlockRows = 96;
// An item holds about this much of a matrix, for one tile.
constexpr Index kItemBytes = 64 << 10;
// So much of a panel is staged at a time that it stays in the first-level cache.
constexpr Index kStagedDepth = 6144 / kPanelWidth;
// One tile takes a panel as fast as memory delivers it, and asks this far ahead in each stream.
constexpr Index kStreamAheadBytes = 768;

struct Footprint {
  Index most_rows, panel_bytes, scratch_floats;
};

inline Index rows_in_cache(Index row_bytes) {
  return std::max(kRowBlockBytes / row_bytes, kFewestBlockRows);
}

// Calls `multiply(row, rows, panel, out, scratch)` for every panel and block of rows.
template <class Multiply>
void for_each_panel(Team& team, const LinearArgs& args, Index all_rows, Footprint footprint,
                    const Multiply& multiply) {
  const bool gated = args.gate != Activation::kNone;
  const Index width = args.matrix.outputs >> gated, panels = ceil_div(width, kPanelWidth);

  auto write_columns = [&](Index row, Index rows, Index panel, float* scratch) {
    const Index column = panel * kPanelWidth;
    Rows<float> out = Rows<float>{args.out, width}.from(row, column);
    Rows<float> left{scratch, kPanelWidth}, right = left.from(rows);
    float* spare = right[rows];
    if (gated) {
      multiply(row, rows, panel, left, spare);
      multiply(row, rows, panels + panel, right, spare);
      for (Index r = 0; r < rows; r++) {
        for (Index i = 0; i < kPanelWidth; i += kLanes) {
          store(out[r] + i, activate(load(left[r] + i), args.gate) * load(right[r] + i));
        }
      }
    } else if (column + kPanelWidth <= width) {
      multiply(row, rows, panel, out, spare);
    } else {
      multiply(row, rows, panel, left, spare);
      for (Index r = 0; r < rows; r++) std::copy_n(left[r], width - column, out[r]);
    }
  };

  const Index blocks = ceil_div(all_rows, footprint.most_rows);
  const Index block_rows = round_up(ceil_div(all_rows, blocks), kTileRows);
  const Index item_panels =
      all_rows > kTileRows ? 1 : ceil_div(kItemBytes, footprint.panel_bytes << gated);
  const Index items_per_block = ceil_div(panels, item_panels);
  const Index floats = 2 * block_rows * kPanelWidth + footprint.scratch_floats;
  float* scratch = team.per_thread.get<float>(floats * team.size());
  team.for_each(ceil_div(all_rows, block_rows) * items_per_block, [&](Index item, int thread) {
    Index row = item / items_per_block * block_rows, first = item % items_per_block * item_panels;
    for (Index panel = first; panel < std::min(first + item_panels, panels); panel++) {
      write_columns(row, std::min(block_rows, all_rows - row), panel, scratch + thread * floats);
    }
  });
}

inline const float* bias_of(const Matrix& matrix, Index panel) {
  return matrix.bias ? matrix.bias + panel * kPanelWidth : nullptr;
}

}  // namespace batonkv
