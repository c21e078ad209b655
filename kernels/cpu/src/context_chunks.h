// The ways in which attention reads a chunk of a sequence's keys and values.
//
// Each has `prepare`, for a query; `open`, to move to a chunk; `score`, for queries times keys; and
// `mix`, for weights times values. The last two take one tile of rows, and the chunk's first
// `tokens` tokens. `score` may write anything after those, and `mix` never lets an unused slot
// reach its sums.
#pragma once

#include <algorithm>

#include "kv_cache.h"

namespace batonkv {

// Chunks begin at a multiple of this many tokens, and vectors read this many at a time.
constexpr Index kStrip = 16;
constexpr int kStripVecs = std::min<int>(kTileVecs, kStrip / kLanes);

// Whether a layer's blocks divide into whole vectors.
inline bool is_regular(const KvLayer& kv) {
  return kv.block_size % kStrip == 0 && kv.dim % kStrip == 0;
}

// Tokens `begin` to `end` of one sequence, for one KV head.
struct Context {
  const int32_t* table;
  Index head, begin, end;
};

// The keys and values of kStrip tokens of a regular layer.
template <class T>
struct Strip {
  Strip() = default;

  Strip(const KvLayer& kv, const Context& context, uint32_t first_token) {
    uint32_t block_size = kv.block_size, offset = first_token % block_size;
    KvBlock<T> block(kv, context.table[first_token / block_size], context.head);
    keys = block.keys.from(0, offset);
    values = block.values.from(offset, 0);
    key_bytes = as_bytes(block.keys.data + offset * kv.dim);
  }

  Panel<const T> keys, values;
  const char* key_bytes;  // this strip's turn in reading the block's keys from end to end
};

// A core reads several runs of memory at once faster than it reads one.
constexpr Index kRuns = 4;

// As `Prefetch`, for runs that lie anywhere. They take turns, a cache line at a time.
template <Index Bytes>
struct InTurns {
  ALWAYS_INLINE void ask(int) {
    UNROLL for (Index byte = 0; byte < Bytes; byte += 64) {
      const char* first = next[0];
      __builtin_prefetch(first, 0, 2);
      UNROLL for (Index i = 1; i < kRuns; i++) next[i - 1] = next[i];
      next[kRuns - 1] = first + std::min<Index>(Bytes, 64);
    }
  }

  const char* next[kRuns];
};

// For a few rows, as in decoding: multiply straight from the pool, while the next chunk arrives.
template <class T>
class PoolChunk {
 public:
  using X = float;
  static constexpr Index kTokens = 64;

  // The thread will probably go on to `following`.
  PoolChunk(const KvLayer& kv, const Context& context, const Context& following)
      : kv_(kv), context_(context), following_(following) {}

  static void prepare(X*, Index) {}

  void open(Index first, Index tokens) {
    const Index strips = ceil_div(tokens, kStrip), end = round_up(context_.end, kStrip);
    for (Index i = 0; i < strips; i++) strips_[i] = Strip<T>(kv_, context_, first + i * kStrip);
    for (Index i = 0; i < strips + kRuns - 1; i++) {
      Index token = first + (i + kLeadStrips) * kStrip, beyond = following_.begin + token - end;
      Strip<T> later = token < end                ? Strip<T>(kv_, context_, token)
                       : beyond < following_.end ? Strip<T>(kv_, following_, beyond)
                                                 : strips_[0];
      later_keys_[i] = later.key_bytes;
      later_values_[i] = as_bytes(later.values.data);
    }
  }

  template <int R>
  NEVER_INLINE void score(Rows<const X> queries, Index tokens, Rows<float> scores) const {
    constexpr Index kWidth = kStripVecs * kLanes;
    const Index dim = kv_.dim;
    for (Index token = 0; token < tokens; token += kWidth) {
      Index strip = token / kStrip, column = token % kStrip;
      auto ahead = in_turns<kWidth>(later_keys_ + strip, column * dim);
      multiply_tile<R, kStripVecs>(queries, strips_[strip].keys.from(0, column), dim, {},
                                   scores.from(0, token), ahead);
    }
  }

  template <int R>
  NEVER_INLINE void mix(Rows<const X> weights, Index tokens, Rows<float> sums) const {
    const Index dim = kv_.dim;
    for (Index token = 0; token < tokens; token += kStrip) {
      Index column = 0, depth = std::min(kStrip, tokens - token);
      for (; column + kPanelWidth <= dim; column += kPanelWidth) {
        mix_columns<R, kTileVecs>(weights, token, depth, column, sums);
      }
      if constexpr (kPanelWidth > kStrip) {
        for (; column < dim; column += kStrip) {
          mix_columns<R, kStripVecs>(weights, token, depth, column, sums);
        }
      }
    }
  }

 private:
  static constexpr Index kLeadStrips = 2;

  // While a strip is multiplied, a part of each of several later ones is read: the last part of
  // the nearest. `done` of its values have been multiplied already, `Width` pairs at a time.
  template <Index Width>
  ALWAYS_INLINE auto in_turns(const char* const* later, Index done) const {
    InTurns<2 * Width * sizeof(T)> ahead;
    UNROLL for (Index i = 0; i < kRuns; i++) {
      ahead.next[i] = later[i] + ((kRuns - 1 - i) * kStrip * kv_.dim + done) * sizeof(T) / kRuns;
    }
    return ahead;
  }

  template <int R, int V>
  ALWAYS_INLINE void mix_columns(Rows<const X> weights, Index token, Index depth, Index column,
                                 Rows<float> sums) const {
    Index strip = token / kStrip;
    auto ahead = in_turns<V * kLanes>(later_values_ + strip, column * kStrip);
    multiply_tile<R, V>(weights.from(0, token), strips_[strip].values.from(0, column), depth,
                        sums.from(0, column), sums.from(0, column), ahead);
  }

  const KvLayer& kv_;
  const Context &context_, &following_;
  Strip<T> strips_[kTokens / kStrip];
  const char *later_keys_[kTokens / kStrip + kRuns], *later_values_[kTokens / kStrip + kRuns];
};

// A chunk's keys and values in whole panels, in the form that is multiplied fastest.
template <class Element>
class StagedPanels {
 public:
  using X = Element;
  static constexpr Index kTokens = 256;

  static Index scratch_floats(Index dim) { return 2 * kTokens * round_up(dim, kPanelWidth); }

  StagedPanels(Index dim, float* scratch)
      : dim_(dim),
        keys_(reinterpret_cast<X*>(scratch)),
        values_(reinterpret_cast<X*>(scratch + scratch_floats(dim) / 2)) {}

  template <int R>
  NEVER_INLINE void score(Rows<const X> queries, Index tokens, Rows<float> scores) const {
    for (Index token = 0; token < tokens; token += kPanelWidth) {
      Panel<const X> keys = keys_from(token);
      multiply_tile<R, kTileVecs>(queries, keys, dim_, {}, scores.from(0, token));
    }
  }

  template <int R>
  NEVER_INLINE void mix(Rows<const X> weights, Index tokens, Rows<float> sums) const {
    for (Index column = 0; column < dim_; column += kPanelWidth) {
      Panel<const X> values = values_from(column);
      Rows<float> part = sums.from(0, column);
      multiply_tile<R, kTileVecs>(weights, values, tokens, part, part);
    }
  }

 protected:
  Panel<X> keys_from(size_t token) const {
    Panel<X> panel{keys_ + token / kPanelWidth * kPanelWidth * dim_, kPanelWidth};
    return panel.from(0, token % kPanelWidth);
  }

  Panel<X> values_from(size_t column) const {
    Panel<X> panel{values_ + column / kPanelWidth * kPanelWidth * kTokens, kPanelWidth};
    return panel.from(0, column % kPanelWidth);
  }

 private:
  Index dim_;
  X *keys_, *values_;
};

// For many rows, as in prefill, and for any shape: copy the chunk into whole panels first.
template <class T, class Form = Operand<T>>
class StagedChunk : public StagedPanels<Form> {
  using Panels = StagedPanels<Form>;

 public:
  StagedChunk(const KvLayer& kv, const Context& context, float* scratch)
      : Panels(kv.dim, scratch), kv_(kv), context_(context) {}

  static void prepare(Form*, Index) {}

  void open(Index first, Index tokens) {
    if (is_regular(kv_)) {
      for (Index token = 0; token < tokens; token += kStrip) stage_strip(first, token);
    } else {
      for (Index token = 0; token < tokens; token++) stage_token(first, token);
    }
    if (kPaired<Form> && tokens % 2) {  // the last token's partner is an unused slot
      for (Index i = 0; i < kv_.dim; i++) *values_from(i).at(tokens, 0) = {};
    }
  }

 protected:
  using Panels::keys_from;
  using Panels::values_from;

 private:
  void stage_strip(Index first, Index token) {
    constexpr Index kWidth = kStripVecs * kLanes;
    Strip<T> strip(kv_, context_, first + token);
    for (Index i = 0; i < kStrip; i += kWidth) {
      stage_panel<kWidth>(strip.keys.from(0, i), kv_.dim, keys_from(token + i));
    }
    for (Index i = 0; i < kv_.dim; i += kWidth) {
      stage_panel<kWidth>(strip.values.from(0, i), kStrip, values_from(i).from(token, 0));
    }
  }

  void stage_token(Index first, Index token) {
    Index position = first + token, offset = position % kv_.block_size;
    KvBlock<T> block(kv_, context_.table[position / kv_.block_size], context_.head);
    for (Index i = 0; i < kv_.dim; i++) {
      *keys_from(token).at(i, 0) = convert<Form>(block.key(offset, i));
      *values_from(i).at(token, 0) = convert<Form>(block.value(offset, i));
    }
  }

  const KvLayer& kv_;
  const Context& context_;
};

}  // namespace batonkv
