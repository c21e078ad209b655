// Rows are grouped by adapter, and a few at a time go through both of its factors.
#include "low_rank.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace batonkv {
namespace {

constexpr int kGroupRows = 4;
constexpr int kSums = kRegisters / 8;  // for each row, so that half of the registers hold sums

// Up to kGroupRows rows of one slot.
struct Group {
  const Index* rows;
  Index count, slot, next_slot;
};

// A factor's runs are too short for the processor to notice them in time. So each read also asks
// for the same place in the slot that comes next, `ahead` values on.
template <class W>
ALWAYS_INLINE Vec read(const W* from, Index ahead) {
  prefetch_weights(from + ahead);
  return widen(from);
}

// One part's term for R rows.
template <int R, class W>
class Term {
 public:
  Term(const LowRankArgs& args, const Group& group, Index part, float* const* out, float* narrow)
      : rank_(args.ranks[part * args.slots + group.slot]),
        inputs_(args.inputs),
        width_(args.starts[part + 1] - args.starts[part]),
        stride_(args.outputs),
        ranks_ahead_((group.next_slot - group.slot) * args.max_rank),
        narrow_(narrow) {
    const Index start = args.starts[part], ranks_before = group.slot * args.max_rank;
    const Index parts_before = part * args.slots * args.max_rank;
    shrink_ = static_cast<const W*>(args.shrink) + (parts_before + ranks_before) * inputs_;
    expand_ = static_cast<const W*>(args.expand) + ranks_before * stride_ + start;
    for (int r = 0; r < R; r++) {
      x_[r] = args.x + group.rows[r] * inputs_;
      base_[r] = args.base + group.rows[r] * stride_ + start;
      out_[r] = out[r] + start;
    }
  }

  void add() const {
    Index k = 0, column = 0;
    for (; k + kSums <= rank_; k += kSums) shrink<kSums>(k);
    for (; k < rank_; k++) shrink<1>(k);
    for (; column + kSums * kLanes <= width_; column += kSums * kLanes) expand<kSums>(column);
    for (; column + kLanes <= width_; column += kLanes) expand<1>(column);
    for (; column < width_; column++) {
      for (int r = 0; r < R; r++) {
        float sum = base_[r][column];
        for (k = 0; k < rank_; k++) {
          sum += narrow_[k * R + r] * to_float(expand_[k * stride_ + column]);
        }
        out_[r][column] = sum;
      }
    }
  }

 private:
  // The rows' products with K ranks from `first`.
  template <int K>
  ALWAYS_INLINE void shrink(Index first) const {
    const W* w = shrink_ + first * inputs_;
    Vec sums[K][R];
    UNROLL for (int j = 0; j < K * R; j++) sums[j / R][j % R] = Vec{};
    Index i = 0;
    for (; i + kLanes <= inputs_; i += kLanes) {
      UNROLL for (int k = 0; k < K; k++) {
        const Vec weights = read(w + k * inputs_ + i, ranks_ahead_ * inputs_);
        UNROLL for (int r = 0; r < R; r++) add_products(sums[k][r], weights, load(x_[r] + i));
      }
    }
    float* narrow = narrow_ + first * R;
    UNROLL for (int k = 0; k < K; k++) {
      UNROLL for (int r = 0; r < R; r++) narrow[k * R + r] = lane_sum(sums[k][r]);
    }
    for (; i < inputs_; i++) {
      for (int j = 0; j < K * R; j++) narrow[j] += to_float(w[j / R * inputs_ + i]) * x_[j % R][i];
    }
  }

  // V vectors of each row's output.
  template <int V>
  ALWAYS_INLINE void expand(Index column) const {
    Vec sums[V][R];
    UNROLL for (int v = 0; v < V; v++) {
      UNROLL for (int r = 0; r < R; r++) sums[v][r] = load(base_[r] + column + v * kLanes);
    }
    for (Index k = 0; k < rank_; k++) {
      UNROLL for (int v = 0; v < V; v++) {
        const W* w = expand_ + k * stride_ + column + v * kLanes;
        const Vec weights = read(w, ranks_ahead_ * stride_);
        UNROLL for (int r = 0; r < R; r++) {
          add_products(sums[v][r], weights, splat(narrow_[k * R + r]));
        }
      }
    }
    UNROLL for (int v = 0; v < V; v++) {
      UNROLL for (int r = 0; r < R; r++) store(out_[r] + column + v * kLanes, sums[v][r]);
    }
  }

  Index rank_, inputs_, width_, stride_, ranks_ahead_;
  float* narrow_;  // [rank][row]
  const W *shrink_, *expand_;
  const float *x_[R], *base_[R];
  float* out_[R];
};

std::vector<Group> groups_of(const std::vector<Index>& sorted_rows, const int32_t* slot_of_row) {
  std::vector<Group> groups;
  for (const Index& row : sorted_rows) {
    const Index slot = slot_of_row[row];
    if (groups.empty() || groups.back().slot != slot || groups.back().count == kGroupRows) {
      if (!groups.empty()) groups.back().next_slot = slot;
      groups.push_back({&row, 0, slot, slot});
    }
    groups.back().count++;
  }
  return groups;
}

// `out` has a whole row for each of the group's.
void add_term(const LowRankArgs& args, const Group& group, Index part, float* const* out,
              float* narrow) {
  if (group.slot < 0) {
    const Index start = args.starts[part], width = args.starts[part + 1] - start;
    for (Index r = 0; r < group.count; r++) {
      std::copy_n(args.base + group.rows[r] * args.outputs + start, width, out[r] + start);
    }
    return;
  }
  with_type(args.dtype, [&](auto type) {
    using W = decltype(type);
    static_assert(kGroupRows == 4);
    switch (group.count) {
      case 1: return Term<1, W>(args, group, part, out, narrow).add();
      case 2: return Term<2, W>(args, group, part, out, narrow).add();
      case 3: return Term<3, W>(args, group, part, out, narrow).add();
      default: return Term<4, W>(args, group, part, out, narrow).add();
    }
  });
}

// The sums stay in `scratch`, and so in the cache, until they have been through the gate.
void add_terms_and_gate(const LowRankArgs& args, const Group& group, float* scratch) {
  const Index width = args.outputs / 2;
  float *sums[kGroupRows], *narrow = scratch + kGroupRows * args.outputs;
  for (int r = 0; r < kGroupRows; r++) sums[r] = scratch + r * args.outputs;
  for (Index part = 0; part < args.parts; part++) add_term(args, group, part, sums, narrow);
  for (Index r = 0; r < group.count; r++) {
    float* out = args.out + group.rows[r] * width;
    for (Index i = 0; i < width; i += kLanes) {
      store(out + i, activate(load(sums[r] + i), args.gate) * load(sums[r] + width + i));
    }
  }
}

}  // namespace

void add_low_rank(Team& team, const LowRankArgs& args, Extent extent) {
  const int32_t* slots = args.slot_of_row;
  std::vector<Index> rows(extent.rows);
  std::iota(rows.begin(), rows.end(), 0);
  for (Index row : rows) require(slots[row] < args.slots, "an adapter's slot is outside the bank");
  std::stable_sort(rows.begin(), rows.end(), [&](Index a, Index b) { return slots[a] < slots[b]; });
  const std::vector<Group> groups = groups_of(rows, slots);
  const bool gated = args.gate != Activation::kNone;
  const Index floats = round_up(kGroupRows * (args.max_rank + gated * args.outputs), 32);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  const Index items_a_group = gated ? 1 : args.parts;
  team.for_each(groups.size() * items_a_group, [&](Index item, int thread) {
    const Group& group = groups[item / items_a_group];
    if (gated) return add_terms_and_gate(args, group, scratch + thread * floats);
    float* out[kGroupRows];
    for (Index r = 0; r < group.count; r++) out[r] = args.out + group.rows[r] * args.outputs;
    add_term(args, group, item % args.parts, out, scratch + thread * floats);
  });
}

}  // namespace batonkv
