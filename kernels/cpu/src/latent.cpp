// Latent attention: expanded for a long query, and absorbed for the others.
#include <cmath>
#include <vector>

#include "latent_tokens.h"

namespace batonkv {
namespace {

constexpr Index kAbsorbedRows = 96;  // that share one reading of the heads' matrices
constexpr Index kMostColumns = 64;   // of one expanded head's queries, in an item

// Several queries' attention, kept up to date one chunk of tokens at a time. Scores are in base 2.
class Softmax {
 public:
  struct Sizes {
    Index queries, plain, turned, values;

    Index columns() const { return round_up(queries, kLanes); }
    Index floats() const {
      return columns() * (plain + turned + round_up(values, kLanes) + 2 * kChunk + 2);
    }
  };

  Softmax(Sizes sizes, float* scratch) : sizes_(sizes) {
    const Index columns = sizes.columns();
    queries_ = {scratch, columns};
    sums_ = {queries_[sizes.plain + sizes.turned], round_up(sizes.values, kLanes)};
    totals_ = sums_[columns], peaks_ = totals_ + columns;
    scores_ = {peaks_ + columns, columns};
    weights_ = {scores_[kChunk], kChunk};
    std::fill(scratch, peaks_, 0.f);
    std::fill_n(peaks_, columns, -1e30f);  // finite, so that a query may see nothing of a chunk
  }

  void ask(Index query, const float* plain, const float* turned, float scale) {
    scale *= kLog2E;
    for (Index i = 0; i < sizes_.plain; i++) queries_[i][query] = plain[i] * scale;
    for (Index i = 0; i < sizes_.turned; i++) queries_[sizes_.plain + i][query] = turned[i] * scale;
  }

  // Query q sees the first `seen + q` of these tokens.
  void add(Rows<const float> plain, Rows<const float> turned, Rows<const float> values,
           Index tokens, Index seen) {
    const Index columns = sizes_.columns();
    multiply(plain, queries_, tokens, sizes_.plain, columns, false, scores_);
    multiply(turned, queries_.from(sizes_.plain), tokens, sizes_.turned, columns, true, scores_);
    for (Index token = std::max<Index>(seen, 0); token < tokens; token++) {
      std::fill_n(scores_[token], std::min(token - seen + 1, columns), -kInfinity);
    }
    for (Index column = 0; column < columns; column += kLanes) weigh(column, tokens);
    multiply(weights_, values, sizes_.queries, tokens, sizes_.values, true, sums_);
  }

  // Returns the log of the softmax's sum.
  float finish(Index query, float* out) const {
    const float total = std::max(totals_[query], 1e-30f), share = 1 / total;
    for (Index i = 0; i < sizes_.values; i += kLanes) {
      store_up_to(out + i, load(sums_[query] + i) * share, sizes_.values - i);
    }
    return peaks_[query] + std::log2(total);
  }

 private:
  void weigh(Index column, Index tokens) {
    const Vec before = load(peaks_ + column);
    Vec peak = before;
    for (Index i = 0; i < tokens; i++) peak = larger(load(scores_[i] + column), peak);
    const Vec decay = power_of_two(before - peak);
    Vec total = load(totals_ + column) * decay;
    for (Index token = 0; token < tokens; token++) {
      const Vec weight = power_of_two(load(scores_[token] + column) - peak);
      total += weight;
      store(scores_[token] + column, weight);
    }
    store(peaks_ + column, peak);
    store(totals_ + column, total);
    for (Index query = column; query < std::min(column + kLanes, sizes_.queries); query++) {
      for (Index token = 0; token < tokens; token++) weights_[query][token] = scores_[token][query];
      float *sums = sums_[query], factor = decay[query - column];
      for (Index i = 0; i < sums_.stride; i += kLanes) store(sums + i, load(sums + i) * factor);
    }
  }

  Sizes sizes_;
  Rows<float> queries_, sums_, scores_, weights_;
  float *totals_, *peaks_;
};

class LatentAttention {
 public:
  LatentAttention(Team& team, const LatentArgs& args, Scratch& scratch)
      : team_(team),
        args_(args),
        scratch_(scratch),
        rank_(args.keys->inputs),
        plain_(args.keys->outputs),
        turned_(args.cache.dim - rank_),
        values_(args.values->outputs) {}

  // Each head of one sequence, over the keys and values that its latents stand for.
  void expanded(Query first, Index queries) {
    const Index length = first.tokens + queries - 1;
    float* memory = scratch_.get<float>(length * (args_.cache.dim + plain_ + values_) + kLanes);
    const Rows<float> latents{memory, rank_}, turned{latents[length], turned_};
    const Rows<float> keys{turned[length], plain_}, values{keys[length], values_};
    team_.for_each_row(length, row_grain(rank_), [&](Index token, int) {
      read_token(latents[token], args_.cache, first.table, token, 0, rank_);
      read_token(turned[token], args_.cache, first.table, token, rank_, turned_);
    });
    const Index at_once = std::min(round_up(ceil_div(queries, team_.size()), kLanes), kMostColumns);
    const Index floats = Softmax::Sizes{at_once, plain_, turned_, values_}.floats();
    for (Index head = 0; head < args_.heads; head++) {
      product(keys.data, latents.data, args_.keys[head], length);
      product(values.data, latents.data, args_.values[head], length);
      float* own = team_.per_thread.get<float>(floats * team_.size());
      team_.for_each(ceil_div(queries, at_once), [&](Index item, int thread) {
        const Index row = first.row + item * at_once, seen = first.tokens + item * at_once;
        const Index count = std::min(at_once, queries - item * at_once), end = seen + count - 1;
        Softmax softmax({count, plain_, turned_, values_}, own + thread * floats);
        for (Index i = 0; i < count; i++) {
          softmax.ask(i, query(row + i, head), query(row + i, head) + plain_, args_.scale);
        }
        for (Index at = 0; at < end; at += kChunk) {
          const Index tokens = std::min(kChunk, end - at);
          softmax.add(keys.from(at), turned.from(at), values.from(at), tokens, seen - at);
        }
        for (Index i = 0; i < count; i++) softmax.finish(i, out(row + i, head));
      });
    }
  }

  // All heads of each query at once, over the latents themselves.
  void absorbed(const Query* queries, Index count) {
    // Too few queries to go round: cut their contexts as well.
    const Index parts = ceil_div(team_.size(), count), rows = args_.heads * count;
    float* memory = scratch_.get<float>(rows * (rank_ + parts * (rank_ + 1)) +
                                        count * (plain_ + rank_ + values_));
    const Rows<float> asked{memory, rank_};             // [head][query]
    const Rows<float> partial{asked[rows], rank_ + 1};  // [head][query][part], with its log sum
    const Rows<float> plain{partial[rows * parts], plain_}, mixed{plain[count], rank_};
    const Rows<float> results{mixed[count], values_};
    for (Index head = 0; head < args_.heads; head++) {
      for (Index i = 0; i < count; i++) std::copy_n(query(queries[i].row, head), plain_, plain[i]);
      product(asked[head * count], plain.data, args_.absorbers[head], count);
    }
    const Softmax::Sizes sizes{args_.heads, rank_, turned_, rank_};
    const Index stride = round_up(args_.cache.dim, kLanes) + kLanes;
    const Index floats = sizes.floats() + kChunk * stride;
    float* own = team_.per_thread.get<float>(floats * team_.size());
    team_.for_each(count * parts, [&](Index item, int thread) {
      const Index i = item / parts;
      const Rows<float> staged{own + thread * floats, stride};
      Softmax softmax(sizes, staged[kChunk]);
      for (Index head = 0; head < args_.heads; head++) {
        const float* turned = query(queries[i].row, head) + plain_;
        softmax.ask(head, asked[head * count + i], turned, args_.scale);
      }
      add_part(softmax, queries[i], item % parts, parts, staged);
      for (Index head = 0; head < args_.heads; head++) {
        float* result = partial[head * count * parts + item];
        result[rank_] = softmax.finish(head, result);
      }
    });
    for (Index head = 0; head < args_.heads; head++) {
      for (Index i = 0; i < count; i++) {
        merge(mixed[i], partial.from((head * count + i) * parts), parts);
      }
      product(results.data, mixed.data, args_.values[head], count);
      for (Index i = 0; i < count; i++) std::copy_n(results[i], values_, out(queries[i].row, head));
    }
  }

  bool is_sparse(Index tokens) const { return args_.chosen && tokens > args_.top_k; }

 private:
  const float* query(Index row, Index head) const {
    return args_.queries + (row * args_.heads + head) * (plain_ + turned_);
  }

  float* out(Index row, Index head) const {
    return args_.out + (row * args_.heads + head) * values_;
  }

  void product(float* out, const float* x, const Matrix& matrix, Index rows) const {
    linear(team_, {out, x, matrix, Activation::kNone}, {rows, 0});
  }

  void add_part(Softmax& softmax, Query query, Index part, Index parts, Rows<float> staged) const {
    const bool sparse = is_sparse(query.tokens);
    const Index all = sparse ? args_.top_k : query.tokens, end = all * (part + 1) / parts;
    for (Index at = all * part / parts; at < end; at += kChunk) {
      const Index tokens = std::min(kChunk, end - at);
      for (Index i = 0; i < tokens; i++) {
        const Index listed = sparse ? args_.chosen[query.row * args_.top_k + at + i] : at + i;
        const Index token = std::clamp<Index>(listed, 0, query.tokens - 1);
        read_token(staged[i], args_.cache, query.table, token, 0, args_.cache.dim);
      }
      softmax.add(staged, staged.from(0, rank_), staged, tokens, tokens);
    }
  }

  void merge(float* to, Rows<float> partial, Index parts) const {
    float peak = -kInfinity, total = 0;
    for (Index part = 0; part < parts; part++) peak = std::max(peak, partial[part][rank_]);
    for (Index part = 0; part < parts; part++) total += std::exp2(partial[part][rank_] - peak);
    std::fill_n(to, rank_, 0.f);
    for (Index part = 0; part < parts; part++) {
      const float share = std::exp2(partial[part][rank_] - peak) / total;
      for (Index i = 0; i < rank_; i += kLanes) {
        const Vec term = load_up_to(partial[part] + i, rank_ - i) * share;
        store_up_to(to + i, load_up_to(to + i, rank_ - i) + term, rank_ - i);
      }
    }
  }

  Team& team_;
  const LatentArgs& args_;
  Scratch& scratch_;
  const Index rank_, plain_, turned_, values_;
};

}  // namespace

void attend_latents(Team& team, const LatentArgs& args, Extent extent) {
  static thread_local Scratch scratch;  // not the team's, which `linear` uses
  // Rows that belong to no sequence are padding, and read as zero.
  std::fill_n(args.out, extent.rows * args.heads * args.values->outputs, 0.f);
  LatentAttention attention(team, args, scratch);
  std::vector<Query> rest;
  for_each_sequence(args.tables, args.cache, extent, [&](Query query, Index count) {
    if (count >= args.expands_from && !attention.is_sparse(query.tokens + count - 1)) {
      return attention.expanded(query, count);
    }
    for (; count--; query.row++, query.tokens++) rest.push_back(query);
  });
  for (Index first = 0; first < Index(rest.size()); first += kAbsorbedRows) {
    attention.absorbed(&rest[first], std::min<Index>(kAbsorbedRows, rest.size() - first));
  }
}

}  // namespace batonkv
