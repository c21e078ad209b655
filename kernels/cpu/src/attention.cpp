// Paged attention, with a softmax that is kept up to date one chunk of the context at a time.
//
// The query heads that share a KV head are rows of one product, so each key is read once for all.
#include <cmath>

#include "context_chunks.h"
#include "fixed_chunk.h"

namespace batonkv {
namespace {

// An item has at most about this many rows. More would spread the cost of staging further, but
// would divide less evenly among the threads.
constexpr Index kItemRows = 192;
// Up to this many rows, staging costs more than it saves.
constexpr Index kMostPoolRows = 4 * kTileRows;
constexpr Index kScoreStride = StagedChunk<float>::kTokens + kStrip;

// Some queries of one sequence, against all or a part of their context.
struct Item {
  Context context;
  Index first_row, first_position, queries;
  Index parts, part;  // into how many items the context is cut, and which this is
  Index partial;      // if there are several, this one's first row among the partial results
};

// Softmax-weighted sums of values that lack only their division by `total`. Scores are in base 2.
struct Running {
  static Index stride(Index dim) { return round_up(dim, kPanelWidth) + kStrip; }

  // The last two floats of a row hold its `peak` and `total`.
  float* operator[](Index row) const { return sums[row]; }
  float& peak(Index row) const { return sums[row + 1][-1]; }
  float& total(Index row) const { return sums[row + 1][-2]; }

  Rows<float> sums;
};

// Each score s becomes cap * tanh(s / cap), in natural units.
ALWAYS_INLINE void cap_scores(float* scores, Index tokens, float cap) {
  for (Index i = 0; i < tokens; i += kLanes) {
    Vec exponent = -larger(splat(-60.f), load(scores + i) * (-2 / cap));  // keeps it finite
    store(scores + i, (1.f - 2.f / (power_of_two(exponent) + 1.f)) * float(cap * kLog2E));
  }
}

// Hides the scores outside `begin` to `end`, and returns the highest of the rest and `peak`.
ALWAYS_INLINE float find_peak(float* scores, Index begin, Index end, Index tokens, float peak) {
  const Index padded = round_up(tokens, kStrip);
  std::fill(scores, scores + begin, -kInfinity);
  std::fill(scores + end, scores + padded, -kInfinity);
  Vec peaks[2] = {splat(peak), splat(peak)};
  for (Index i = 0; i < padded; i += kStrip) {
    UNROLL for (int v = 0; v < kStrip / kLanes; v++) {
      peaks[v % 2] = larger(load(scores + i + v * kLanes), peaks[v % 2]);
    }
  }
  return lane_max(larger(peaks[0], peaks[1]));
}

// Turns a row's scores into weights, and brings its running sums to the same `peak`.
template <class X>
ALWAYS_INLINE void weigh(const float* scores, float peak, Index tokens, X* weights, Running running,
                         Index row, Index dim) {
  const Index padded = round_up(tokens, kStrip);
  Vec totals{};
  _Pragma("GCC unroll 4") for (Index i = 0; i < padded; i += kLanes) {
    Vec weight = power_of_two(load(scores + i) - peak);
    totals += weight;
    narrow(weights + i, weight);
  }
  Vec decay = power_of_two(splat(running.peak(row) - peak));
  for (Index i = 0; i < dim; i += kLanes) store(running[row] + i, load(running[row] + i) * decay);
  running.total(row) = running.total(row) * decay[0] + lane_sum(totals);
  running.peak(row) = peak;
}

class Attention {
 public:
  Attention(const AttentionArgs& args, Extent extent, int threads)
      : args_(args),
        dim_(args.kv.dim),
        group_(args.query_heads / args.kv.heads),
        stride_(Running::stride(dim_)),
        item_queries_(ceil_div(kItemRows, group_)) {
    // Too few items to go round: cut the contexts as well.
    Index whole = std::max<Index>(extent.sequences, extent.rows / item_queries_) * args.kv.heads;
    Index parts = threads == 1 ? 1 : ceil_div(2 * threads, whole);
    for (Index sequence = 0; sequence < extent.sequences; sequence++) {
      plan(sequence, extent.rows, parts);
    }
  }

  template <class T>
  void run(Team& team) const {
    const Index row_floats = item_queries_ * group_ * stride_;
    const Index own_floats = 2 * row_floats + 2 * kTileRows * kScoreStride;
    const Index floats = own_floats + StagedChunk<T>::scratch_floats(dim_);
    float* scratch = team.per_thread.get<float>(floats * team.size());
    Rows<float> partials{team.shared.get<float>(partial_rows_ * stride_), stride_};
    team.for_each(items_.size(), [&](size_t index, int thread) {
      const Item& item = items_[index];
      float* own = scratch + thread * floats;
      Running running{item.parts > 1 ? partials.from(item.partial) : Rows<float>{own, stride_}};
      with_chunk<T>(index, own + own_floats, [&](auto chunk) {
        attend(item, chunk, running, own + row_floats);
      });
      if (item.parts == 1) finish(item, running);
    });
    if (partial_rows_ == 0) return;
    for (const Item& item : items_) {
      if (item.parts > 1 && item.part == 0) finish(item, merge(item, partials));
    }
  }

 private:
  // Calls `body` with the way to read its context that suits an item.
  template <class T, class Body>
  void with_chunk(size_t index, float* scratch, Body body) const {
    const KvLayer& kv = args_.kv;
    const Item &item = items_[index], &following = items_[std::min(index + 1, items_.size() - 1)];
    if (is_regular(kv) && item.queries * group_ <= kMostPoolRows) {
      return body(PoolChunk<T>(kv, item.context, following.context));
    }
#if BATONKV_INTEGER_DOTS
    if constexpr (std::is_same_v<T, BFloat>) {
      if (args_.fixed_point && is_regular(kv)) return body(FixedChunk(kv, item.context, scratch));
    }
#endif
    body(StagedChunk<T>(kv, item.context, scratch));
  }

  Index first_visible(Index position) const {
    return args_.window ? std::max<Index>(position + 1 - args_.window, 0) : 0;
  }

  // Where a row of an item is, in the queries and in the output.
  Index offset_of(const Item& item, Index row) const {
    Index head = item.context.head * group_ + row % group_;
    return ((item.first_row + row / group_) * args_.query_heads + head) * dim_;
  }

  void plan(Index sequence, Index batch_rows, Index wanted_parts) {
    const KvLayer& kv = args_.kv;
    Index start = args_.query_starts[sequence], queries = args_.query_starts[sequence + 1] - start;
    Index length = args_.context_lens[sequence], table_start = args_.table_starts[sequence];
    if (queries == 0) return;
    require(start >= 0 && queries > 0 && start + queries <= batch_rows,
            "a query is outside the batch");
    require(queries <= length, "a context is shorter than its query");
    Index blocks = ceil_div(length, kv.block_size);
    require(table_start >= 0 && table_start + blocks <= args_.table_size,
            "a block table is too short");
    const int32_t* table = args_.block_table + table_start;
    require(std::all_of(table, table + blocks, [&](Index b) { return 0 <= b && b < kv.blocks; }),
            "a block is outside the pool");

    Index at_once = ceil_div(queries, ceil_div(queries, item_queries_));
    at_once += at_once % 2 && at_once < item_queries_;  // whole tiles, for three heads a group
    for (Index head = 0; head < kv.heads; head++) {
      // The latest queries see the most, and go first so that short items are left to even out.
      for (Index first = (queries - 1) / at_once * at_once; first >= 0; first -= at_once) {
        Index count = std::min(at_once, queries - first), position = length - queries + first;
        Index begin = first_visible(position) / kStrip * kStrip, end = position + count;
        Index size = round_up(std::max<Index>(ceil_div(end - begin, wanted_parts), 32), kStrip);
        Index parts = ceil_div(end - begin, size);
        for (Index part = 0; part < parts; part++, begin += size) {
          Context context{table, head, begin, std::min(begin + size, end)};
          items_.push_back({context, start + first, position, count, parts, part, partial_rows_});
          if (parts > 1) partial_rows_ += count * group_;
        }
      }
    }
  }

  template <class Chunk>
  void attend(const Item& item, Chunk& chunk, Running running, float* scratch) const {
    using X = typename Chunk::X;
    const Index rows = item.queries * group_;
    Rows<float> scores{scratch, kScoreStride};
    Rows<X> weights{reinterpret_cast<X*>(scores[kPaired<X> ? kTileRows : 0]), kScoreStride};
    Rows<X> queries{reinterpret_cast<X*>(scores[2 * kTileRows]), round_up(dim_, kLanes)};
    const float scale = args_.scale * args_.kv.key_scale * kLog2E;
    std::fill_n(running[0], rows * stride_, 0.f);
    for (Index row = 0; row < rows; row++) {
      narrow_row(queries[row], args_.queries + offset_of(item, row), dim_, scale);
      chunk.prepare(queries[row], dim_);
      running.peak(row) = -1e30f;  // finite, so that a row may see nothing of a chunk
    }
    for (Index first = item.context.begin; first < item.context.end; first += Chunk::kTokens) {
      const Index size = std::min(Chunk::kTokens, item.context.end - first);
      auto position = [&](uint32_t row) { return item.first_position + row / uint32_t(group_); };
      auto within = [&](Index token) { return std::clamp<Index>(token - first, 0, size); };
      // All peaks first, so that no row waits for its own.
      auto weigh_tile = [&](Index top, Index height, Index tokens) NEVER_INLINE {
        float peaks[kTileRows];
        for (Index r = 0; r < height; r++) {
          Index last = position(top + r), begin = within(first_visible(last));
          if (args_.softcap) cap_scores(scores[r], tokens, args_.softcap);
          peaks[r] = find_peak(scores[r], begin, within(last + 1), tokens, running.peak(top + r));
        }
        for (Index r = 0; r < height; r++) {
          weigh(scores[r], peaks[r], tokens, weights[r], running, top + r, dim_);
        }
      };
      chunk.open(first, size);
      for_each_tile(rows, [&](Index top, auto height) {
        const Index tokens = within(position(top + height - 1) + 1);
        if (tokens == 0) return;
        chunk.template score<height>(queries.from(top), tokens, scores);
        weigh_tile(top, height, tokens);
        chunk.template mix<height>(weights, tokens, running.sums.from(top));
      });
    }
  }

  // Adds the other parts of a context into the first.
  Running merge(const Item& item, Rows<float> partials) const {
    const Index rows = item.queries * group_;
    Running all{partials.from(item.partial)};
    for (Index row = 0; row < rows; row++) {
      for (Index other = row + rows; other < item.parts * rows; other += rows) {
        float peak = std::max(all.peak(row), all.peak(other));
        Vec ours = power_of_two(splat(all.peak(row) - peak));
        Vec theirs = power_of_two(splat(all.peak(other) - peak));
        for (Index i = 0; i < dim_; i += kLanes) {
          store(all[row] + i, load(all[row] + i) * ours + load(all[other] + i) * theirs);
        }
        all.total(row) = all.total(row) * ours[0] + all.total(other) * theirs[0];
        all.peak(row) = peak;
      }
    }
    return all;
  }

  void finish(const Item& item, Running running) const {
    for (Index row = 0; row < item.queries * group_; row++) {
      float *out = args_.out + offset_of(item, row), total = running.total(row);
      if (args_.sinks) {
        const float sink = args_.sinks[item.context.head * group_ + row % group_];
        total += std::exp2(sink * float(kLog2E) - running.peak(row));
      }
      float scale = float(args_.kv.value_scale) / total;
      for (Index i = 0; i < dim_; i += kLanes) {
        store_up_to(out + i, load(running[row] + i) * scale, dim_ - i);
      }
    }
  }

  const AttentionArgs& args_;
  const Index dim_, group_, stride_, item_queries_;
  std::vector<Item> items_;
  Index partial_rows_ = 0;
};

}  // namespace

void attention(Team& team, const AttentionArgs& args, Extent extent) {
  // Rows that belong to no sequence are padding, and read as zero.
  Index used = args.query_starts[extent.sequences], width = args.query_heads * args.kv.dim;
  require(0 <= used && used <= extent.rows, "a query is outside the batch");
  std::fill(args.out + used * width, args.out + extent.rows * width, 0.f);
  if (used == 0) return;
  Attention attention(args, extent, team.size());
  with_kv_type(args.kv.dtype, [&](auto type) { attention.run<decltype(type)>(team); });
}

}  // namespace batonkv
