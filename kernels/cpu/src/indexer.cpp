// The indexer, which chooses the tokens that a query attends to.
#include <cmath>
#include <numeric>
#include <vector>

#include "latent_tokens.h"

namespace batonkv {
namespace {

constexpr Index kIndexedTokens = 10 * kChunk;  // in one item

// The indexer's score of each token from `begin` to `end`.
void score_tokens(const ChooseArgs& args, Query query, Index begin, Index end, float* merits,
                  float* scratch) {
  const Index dim = args.cache.dim, columns = round_up(args.heads, kLanes);
  const Rows<float> queries{scratch, columns}, scores = queries.from(dim);
  const Rows<float> keys{scores[kChunk], dim};
  const float* given = args.queries + query.row * args.heads * dim;
  const float* weights = args.weights + query.row * args.heads;
  std::fill(scratch, scores.data, 0.f);
  for (Index head = 0; head < args.heads; head++) {
    for (Index i = 0; i < dim; i++) queries[i][head] = given[head * dim + i];
  }
  for (Index at = begin; at < end; at += kChunk) {
    const Index tokens = std::min(kChunk, end - at);
    for (Index i = 0; i < tokens; i++) read_token(keys[i], args.cache, query.table, at + i, 0, dim);
    multiply(keys, queries, tokens, dim, columns, false, scores);
    for (Index i = 0; i < tokens; i++) {
      Vec sums{};
      for (Index head = 0; head < args.heads; head += kLanes) {
        const Vec positive = larger(load(scores[i] + head), Vec{});
        sums += positive * load_up_to(weights + head, args.heads - head);
      }
      const float merit = lane_sum(sums);
      merits[at + i] = std::isnan(merit) ? -kInfinity : merit;  // or they would have no order
    }
  }
}

}  // namespace

void choose_tokens(Team& team, const ChooseArgs& args, Extent extent) {
  std::vector<Query> queries;
  Index longest = 0;
  for_each_sequence(args.tables, args.cache, extent, [&](Query query, Index count) {
    longest = std::max(longest, query.tokens + count - 1);
    for (; count--; query.row++, query.tokens++) {
      if (query.tokens > args.top_k) queries.push_back(query);
    }
  });
  if (queries.empty()) return;
  const Index dim = args.cache.dim, items = ceil_div(longest, kIndexedTokens);
  const Index floats = round_up(args.heads, kLanes) * (dim + kChunk) + kChunk * dim;
  float* own = team.per_thread.get<float>(floats * team.size());
  const Rows<float> merits{team.shared.get<float>(2 * longest * team.size()), longest};
  const Rows<int32_t> orders{reinterpret_cast<int32_t*>(merits[team.size()]), longest};
  for (Index first = 0; first < Index(queries.size()); first += team.size()) {
    const Index count = std::min<Index>(team.size(), queries.size() - first);
    team.for_each(count * items, [&](Index item, int thread) {
      const Query query = queries[first + item / items];
      const Index begin = item % items * kIndexedTokens;
      const Index end = std::min(begin + kIndexedTokens, query.tokens);
      if (begin >= end) return;
      score_tokens(args, query, begin, end, merits[item / items], own + thread * floats);
    });
    team.for_each(count, [&](Index i, int) {
      const Query query = queries[first + i];
      const float* merit = merits[i];
      int32_t* order = orders[i];
      std::iota(order, order + query.tokens, 0);
      std::nth_element(order, order + args.top_k, order + query.tokens, [&](int32_t a, int32_t b) {
        return merit[a] != merit[b] ? merit[a] > merit[b] : a < b;
      });
      std::copy_n(order, args.top_k, args.chosen + query.row * args.top_k);
    });
  }
}

}  // namespace batonkv
