// Reading tokens from the pool, and multiplying them.
//
// Tokens are the rows of each product and queries its columns. So one copy of a latent serves as a
// key and as a value, and chosen tokens cost no more to read than neighbours.
#pragma once

#include <algorithm>

#include "latent.h"
#include "tile.h"

namespace batonkv {

constexpr Index kChunk = 96;  // tokens in one product

// A row of the batch, and what it sees.
struct Query {
  Index row, tokens;
  const int32_t* table;
};

// Calls `body(first query, queries)` for each sequence that has any.
template <class Body>
void for_each_sequence(const Tables& tables, const TokenCache& cache, Extent extent, Body body) {
  for (Index sequence = 0; sequence < extent.sequences; sequence++) {
    const Index start = tables.query_starts[sequence], length = tables.context_lens[sequence];
    const Index queries = tables.query_starts[sequence + 1] - start;
    if (queries == 0) continue;
    require(start >= 0 && queries > 0 && start + queries <= extent.rows,
            "a query is outside the batch");
    require(queries <= length, "a context is shorter than its query");
    const Index first = tables.table_starts[sequence], blocks = ceil_div(length, cache.block_size);
    require(first >= 0 && first + blocks <= tables.table_size, "a block table is too short");
    const int32_t* table = tables.block_table + first;
    require(std::all_of(table, table + blocks, [&](Index b) { return 0 <= b && b < cache.blocks; }),
            "a block is outside the pool");
    body(Query{start, length - queries + 1, table}, queries);
  }
}

// `count` of a token's values, from `first`.
inline void read_token(float* to, const TokenCache& cache, const int32_t* table, uint32_t token,
                       Index first, Index count) {
  const uint32_t size = cache.block_size;
  const Index offset = table[token / size] * cache.block_stride + token % size * cache.dim + first;
  with_kv_type(cache.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(cache.data) + offset;
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, widen(from + i));
    for (; i < count; i++) to[i] = to_float(from[i]);
  });
}

template <int R, int V>
NEVER_INLINE void multiply_strip(Rows<const float> x, Rows<const float> w, Index depth, bool adds,
                                 Rows<float> out) {
  const Rows<const float> base{adds ? out.data : nullptr, out.stride};
  multiply_tile<R, V>(x, Panel<const float>{w.data, w.stride}, depth, base, out);
}

// x * w, into `out` or added to it. It reads and writes `width` columns, rounded up to a vector.
inline void multiply(Rows<const float> x, Rows<const float> w, Index rows, Index depth, Index width,
                     bool adds, Rows<float> out) {
  for (Index column = 0; column < width;) {
    const bool whole = column + kPanelWidth <= width;
    for_each_tile(rows, [&](Index row, auto height) {
      auto strip = whole ? multiply_strip<height, kTileVecs> : multiply_strip<height, 1>;
      strip(x.from(row), w.from(0, column), depth, adds, out.from(row, column));
    });
    column += whole ? kPanelWidth : kLanes;
  }
}

}  // namespace batonkv
