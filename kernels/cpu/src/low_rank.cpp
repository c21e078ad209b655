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
  Index count, slot;
  bool first;  // of its slot, whose factors are then in no cache yet
};

template <class W>
ALWAYS_INLINE Vec widen_row(const W* from) {
  if constexpr (std::is_same_v<W, BFloat>) {
    return (Vec)(__builtin_convertvector(load<Shorts>(from), Bits) << 16);
  } else {
    return widen(from);
  }
}

template <class W>
void prefetch(const W* from, Index count) {
  for (Index byte = 0; byte < count * Index{sizeof(W)}; byte += 64) {
    __builtin_prefetch(as_bytes(from) + byte, 0, 2);
  }
}

// One part's term for R rows.
template <int R, class W>
class Term {
 public:
  Term(const LowRankArgs& args, const Group& group, Index part, float* narrow)
      : rank_(args.ranks[part * args.slots + group.slot]),
        inputs_(args.inputs),
        width_(args.starts[part + 1] - args.starts[part]),
        stride_(args.outputs),
        cold_(group.first),
        narrow_(narrow) {
    const Index start = args.starts[part], ranks_before = group.slot * args.max_rank;
    const Index parts_before = part * args.slots * args.max_rank;
    shrink_ = static_cast<const W*>(args.shrink) + (parts_before + ranks_before) * inputs_;
    expand_ = static_cast<const W*>(args.expand) + ranks_before * stride_ + start;
    for (int r = 0; r < R; r++) {
      x_[r] = args.x + group.rows[r] * inputs_;
      base_[r] = args.base + group.rows[r] * stride_ + start;
      out_[r] = args.out + group.rows[r] * stride_ + start;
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
    if (cold_) {  // the runs are too short for the processor to notice them in time
      prefetch(w, K * inputs_);
      for (Index k = first; k < first + K; k++) {
        prefetch(expand_ + k * stride_, std::min(width_, inputs_));
      }
    }
    Vec sums[K][R] = {};
    Index i = 0;
    for (; i + kLanes <= inputs_; i += kLanes) {
      UNROLL for (int k = 0; k < K; k++) {
        const Vec weights = widen_row(w + k * inputs_ + i);
        UNROLL for (int r = 0; r < R; r++) sums[k][r] += weights * load(x_[r] + i);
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
        const Vec weights = widen_row(expand_ + k * stride_ + column + v * kLanes);
        UNROLL for (int r = 0; r < R; r++) sums[v][r] += weights * splat(narrow_[k * R + r]);
      }
    }
    UNROLL for (int v = 0; v < V; v++) {
      UNROLL for (int r = 0; r < R; r++) store(out_[r] + column + v * kLanes, sums[v][r]);
    }
  }

  Index rank_, inputs_, width_, stride_;
  bool cold_;
  float* narrow_;  // [rank][row]
  const W *shrink_, *expand_;
  const float *x_[R], *base_[R];
  float* out_[R];
};

std::vector<Group> groups_of(const std::vector<Index>& sorted_rows, const int32_t* slot_of_row) {
  std::vector<Group> groups;
  for (const Index& row : sorted_rows) {
    const bool first = groups.empty() || groups.back().slot != slot_of_row[row];
    if (first || groups.back().count == kGroupRows) {
      groups.push_back({&row, 0, slot_of_row[row], first});
    }
    groups.back().count++;
  }
  return groups;
}

template <class W>
void add_term(const LowRankArgs& args, const Group& group, Index part, float* narrow) {
  static_assert(kGroupRows == 4);
  switch (group.count) {
    case 1: return Term<1, W>(args, group, part, narrow).add();
    case 2: return Term<2, W>(args, group, part, narrow).add();
    case 3: return Term<3, W>(args, group, part, narrow).add();
    default: return Term<4, W>(args, group, part, narrow).add();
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
  const Index floats = round_up(kGroupRows * args.max_rank, 32);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  team.for_each(groups.size() * args.parts, [&](Index item, int thread) {
    const Group& group = groups[item / args.parts];
    const Index part = item % args.parts, start = args.starts[part];
    if (group.slot >= 0) {
      return with_type(args.dtype, [&](auto type) {
        add_term<decltype(type)>(args, group, part, scratch + thread * floats);
      });
    }
    for (Index r = 0; r < group.count; r++) {
      const Index at = group.rows[r] * args.outputs + start;
      std::copy_n(args.base + at, args.starts[part + 1] - start, args.out + at);
    }
  });
}

}  // namespace batonkv
