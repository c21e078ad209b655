// A recurrent layer between its two products, and the gates of attention.
#include "hybrid.h"

#include <algorithm>
#include <cmath>

namespace batonkv {
namespace {

// Tokens that share one pass over a state, which is then multiplied and not just streamed.
constexpr int kChunk = 4;

void check(const Slots& slots, Extent extent) {
  for (Index sequence = 0; sequence < extent.sequences; sequence++) {
    Index start = slots.query_starts[sequence], end = slots.query_starts[sequence + 1];
    require(0 <= start && start <= end && end <= extent.rows, "a sequence is outside the batch");
    if (start == end) continue;
    require(slots.writes[end - 1] >= 0, "a sequence has no slot for its state");
    Index last = *std::max_element(slots.writes + start, slots.writes + end);
    require(last < slots.count && slots.reads[sequence] < slots.count, "a state is past the pool");
  }
}

ALWAYS_INLINE float dot(const float* a, const float* b, Index count) {
  Vec sum{};
  for (Index i = 0; i < count; i += kLanes) {
    sum += load_up_to(a + i, count - i) * load_up_to(b + i, count - i);
  }
  return lane_sum(sum);
}

void copy_scaled(float* to, const float* from, Index count, float scale) {
  for (Index i = 0; i < count; i += kLanes) {
    store_up_to(to + i, load_up_to(from + i, count - i) * scale, count - i);
  }
}

// `window` has the last inputs, the oldest first.
void convolve_head(const ConvolveArgs& args, Index sequence, Index head, float* window) {
  const RecurrentLayer& layer = args.layer;
  const Slots& tails = args.tails;
  const Index channels = layer.channels(), kept = (layer.taps - 1) * channels, dim = layer.key_dim;
  const Index start = tails.query_starts[sequence], end = tails.query_starts[sequence + 1];
  if (start == end) return;
  if (Index slot = tails.reads[sequence]; slot < 0) {
    std::fill_n(window, kept, 0.f);
  } else {
    std::copy_n(tails.at(slot, head), kept, window);
  }
  const float* filters = layer.filters + head * layer.taps * channels;
  for (Index row = start; row < end; row++) {
    const float* x = args.x.data + row * args.x.width;
    std::copy_n(x + layer.columns[head].query, dim, window + kept);
    std::copy_n(x + layer.columns[head].key, dim, window + kept + dim);
    std::copy_n(x + layer.columns[head].value, layer.values(), window + kept + 2 * dim);
    float* out = args.out + (row * layer.heads + head) * channels;
    for (Index i = 0; i < channels; i += kLanes) {
      const Index left = channels - i;
      Vec sum = load_up_to(layer.filter_biases + head * channels + i, left);
      for (Index at = i; at < kept + channels; at += channels) {
        sum += load_up_to(window + at, left) * load_up_to(filters + at, left);
      }
      store_up_to(out + i, activate(sum, Activation::kSilu), left);
    }
    memmove(window, window + channels, kept * sizeof(float));
    if (tails.writes[row] >= 0) std::copy_n(window, kept, tails.at(tails.writes[row], head));
  }
}

// Takes one value head's state through kTokens rows, reading it twice and writing it once.
template <int kTokens, bool kDeltaRule>
class Chunk {
 public:
  Chunk(const ScanArgs& args, Index row, Index value_head, float* scratch)
      : dim_(args.layer.key_dim), width_(args.layer.value_dim), pairs_(scratch) {
    const RecurrentLayer& layer = args.layer;
    const Index head = value_head / layer.values_a_key, member = value_head % layer.values_a_key;
    skip_ = layer.skips[value_head];
    for (int t = 0; t < kTokens; t++) {
      const float* query = args.mixed + ((row + t) * layer.heads + head) * layer.channels();
      const float* key = query + dim_;
      const float* rates = args.rates.data + (row + t) * args.rates.width + member;
      values_[t] = key + dim_ + member * width_;
      out_[t] = args.out + (row + t) * layer.heads * layer.values() + value_head * width_;

      float rate = rates[layer.columns[head].rate] + layer.rate_biases[value_head];
      float step = rate > 20 ? rate : std::log1p(std::exp(rate)), query_scale = 1, key_scale = 1;
      strengths_[t] = step;
      if constexpr (kDeltaRule) {
        strengths_[t] = 1 / (1 + std::exp(-rates[layer.columns[head].strength]));
        query_scale = 1 / std::sqrt((dot(query, query, dim_) + 1e-6f) * dim_);
        key_scale = 1 / std::sqrt(dot(key, key, dim_) + 1e-6f);
      }
      copy_scaled(query_of(t), query, dim_, query_scale);
      copy_scaled(key_of(t), key, dim_, key_scale);

      const float decay = std::exp(-step * layer.speeds[value_head]);
      state_left_[t] = faded(decay * (t ? state_left_[t - 1] : 1));
      for (int s = 0; s <= t; s++) {
        update_left_[s] = s == t ? 1 : faded(decay * update_left_[s]);
        query_meets_[t][s] = update_left_[s] * dot(query_of(t), key_of(s), dim_);
        if (kDeltaRule && s < t) key_meets_[t][s] = update_left_[s] * dot(key_of(t), key_of(s), dim_);
      }
    }
  }

  void advance(const float* from, float* to) const {
    constexpr int kVectors = kTokens == 1 ? 4 : kRegisters / 16;
    Index first = 0;
    for (; first + kVectors * kLanes <= width_; first += kVectors * kLanes) {
      advance_columns<kVectors>(from, to, first, kLanes);
    }
    for (; first < width_; first += kLanes) advance_columns<1>(from, to, first, width_ - first);
  }

 private:
  // Subnormal numbers would make every product with them slow.
  static float faded(float share) { return share < 1e-15f ? 0 : share; }
  float* query_of(int token) const { return pairs_ + 2 * token * dim_; }
  float* key_of(int token) const { return query_of(token) + dim_; }

  template <int kVectors>
  ALWAYS_INLINE void advance_columns(const float* from, float* to, Index first, Index lanes) const {
    const Index dim = dim_, width = width_;
    const float* pairs = pairs_;
    Vec asked[kTokens][kVectors] = {}, updates[kTokens][kVectors] = {};
    for (Index i = 0; i < dim; i++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        Vec state = load_up_to(from + i * width + first + v * kLanes, lanes);
        UNROLL for (int t = 0; t < kTokens; t++) {
          asked[t][v] += state * pairs[2 * t * dim + i];
          if constexpr (kDeltaRule) updates[t][v] += state * pairs[(2 * t + 1) * dim + i];
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      UNROLL for (int t = 0; t < kTokens; t++) {
        Vec value = load_up_to(values_[t] + first + v * kLanes, lanes), news = value;
        if constexpr (kDeltaRule) {
          news -= updates[t][v] * state_left_[t];
          UNROLL for (int s = 0; s < t; s++) news -= updates[s][v] * key_meets_[t][s];
        }
        updates[t][v] = news * strengths_[t];
        Vec out = asked[t][v] * state_left_[t] + value * skip_;
        UNROLL for (int s = 0; s <= t; s++) out += updates[s][v] * query_meets_[t][s];
        store_up_to(out_[t] + first + v * kLanes, out, lanes);
      }
      UNROLL for (int t = 0; t < kTokens; t++) updates[t][v] *= update_left_[t];
    }
    const float left = state_left_[kTokens - 1];
    for (Index i = 0; i < dim; i++) {
      float keys[kTokens];
      UNROLL for (int t = 0; t < kTokens; t++) keys[t] = pairs[(2 * t + 1) * dim + i];
      UNROLL for (int v = 0; v < kVectors; v++) {
        const Index at = i * width + first + v * kLanes;
        Vec state = load_up_to(from + at, lanes) * left;
        UNROLL for (int t = 0; t < kTokens; t++) state += updates[t][v] * keys[t];
        store_up_to(to + at, state, lanes);
      }
    }
  }

  const Index dim_, width_;
  float* const pairs_;  // each token's query, then its key
  const float* values_[kTokens];
  float* out_[kTokens];
  float skip_, strengths_[kTokens];
  float state_left_[kTokens];   // of the state before the chunk, after each token
  float update_left_[kTokens];  // of each token's update, after the chunk
  // A token's query or key times an earlier key, and times what is left of that one's update.
  float query_meets_[kTokens][kTokens], key_meets_[kTokens][kTokens];
};

// Rows up to one that saves its state work in that row's slot.
template <bool kDeltaRule>
void scan_head(const ScanArgs& args, Index sequence, Index value_head, float* scratch) {
  const RecurrentLayer& layer = args.layer;
  const Slots& states = args.states;
  const Index size = layer.key_dim * layer.value_dim, end = states.query_starts[sequence + 1];
  auto state_in = [&](Index slot) {
    return states.at(slot, value_head / layer.values_a_key) + value_head % layer.values_a_key * size;
  };
  const float* from = states.reads[sequence] < 0 ? nullptr : state_in(states.reads[sequence]);
  for (Index row = states.query_starts[sequence]; row < end;) {
    Index last = row;
    while (states.writes[last] < 0) last++;
    float* to = state_in(states.writes[last]);
    if (!from) from = std::fill_n(to, size, 0.f) - size;
    for (; row + kChunk - 1 <= last; row += kChunk, from = to) {
      Chunk<kChunk, kDeltaRule>(args, row, value_head, scratch).advance(from, to);
    }
    for (; row <= last; row++, from = to) {
      Chunk<1, kDeltaRule>(args, row, value_head, scratch).advance(from, to);
    }
  }
}

}  // namespace

void convolve(Team& team, const ConvolveArgs& args, Extent extent) {
  check(args.tails, extent);
  const Index floats = round_up(args.layer.taps * args.layer.channels(), 32);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  // By head first, so that every thread's share has a part of a long prompt.
  team.for_each(args.layer.heads * extent.sequences, [&](Index item, int thread) {
    convolve_head(args, item % extent.sequences, item / extent.sequences, scratch + thread * floats);
  });
}

void scan(Team& team, const ScanArgs& args, Extent extent) {
  check(args.states, extent);
  const RecurrentLayer& layer = args.layer;
  const Index floats = round_up(2 * kChunk * layer.key_dim, 32);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  const auto run = layer.delta_rule ? scan_head<true> : scan_head<false>;
  team.for_each(layer.heads * layer.values_a_key * extent.sequences, [&](Index item, int thread) {
    run(args, item % extent.sequences, item / extent.sequences, scratch + thread * floats);
  });
}

void gated_norm(Team& team, const GatedNormArgs& args, Extent extent) {
  const RecurrentLayer& layer = args.layer;
  const Index values = layer.values(), width = layer.heads * values;
  const Index span = layer.delta_rule ? layer.value_dim : values;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    for (Index first = 0; first < width; first += span) {
      const Index column = layer.columns[first / values].gate + first % values;
      const float* gates = args.x.data + row * args.x.width + column;
      float* out = args.out + row * width + first;
      Vec squares{};
      for (Index i = 0; i < span; i += kLanes) {
        Vec value = load_up_to(args.scanned + row * width + first + i, span - i);
        Vec gated = value * activate(load_up_to(gates + i, span - i), Activation::kSilu);
        squares += layer.delta_rule ? value * value : gated * gated;
        store_up_to(out + i, gated * load_up_to(layer.gains + first + i, span - i), span - i);
      }
      copy_scaled(out, out, span, 1 / std::sqrt(lane_sum(squares) / span + float(layer.eps)));
    }
  });
}

void without_gates(Team& team, const HeadGatesArgs& args, Extent extent) {
  const Index queries = args.heads * args.dim, width = args.x.width;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    const float* x = args.x.data + row * width;
    float* out = args.out + row * (width - queries);
    for (Index i = 0; i < queries; i += args.dim) std::copy_n(x + 2 * i, args.dim, out + i);
    std::copy(x + 2 * queries, x + width, out + queries);
  });
}

void gate_heads(Team& team, const HeadGatesArgs& args, Extent extent) {
  const Index dim = args.dim, width = args.heads * dim;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    for (Index first = 0; first < width; first += dim) {
      const float* gates = args.x.data + row * args.x.width + 2 * first + dim;
      for (Index i = 0, at = row * width + first; i < dim; i += kLanes) {
        Vec odds = power_of_two(smaller(load_up_to(gates + i, dim - i) * -kLog2E, splat(127.f)));
        Vec value = load_up_to(args.attended + at + i, dim - i);
        store_up_to(args.out + at + i, value / (1.f + odds), dim - i);
      }
    }
  });
}

}  // namespace batonkv
