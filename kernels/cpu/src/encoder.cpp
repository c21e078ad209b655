// What encoders need besides products: layer norms, the exact GELU, and attention both ways.
#include "encoder.h"

#include <algorithm>
#include <cmath>

#include "tile.h"

namespace batonkv {
namespace {

constexpr int kVecs = 2;  // heads are narrow, and texts often short
constexpr Index kWidth = kVecs * kLanes;

// x * Φ(x), with erfc by formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7.
ALWAYS_INLINE Vec exact_gelu(Vec x) {
  Vec size = larger(x, -x), t = 1.f / (1.f + 0.231641888f * size);
  Vec p = ((0.530702715f * t - 0.726576014f) * t + 0.710706871f) * t - 0.142248368f;
  Vec tail = (p * t + 0.127414796f) * t * power_of_two(x * x * (-0.5f * kLog2E));
  return larger(Vec{}, x) - size * tail;
}

// One head of one text.
class Head {
 public:
  static Index scratch_floats(Index length, Index dim) {
    Index columns = round_up(length, kWidth), padded = round_up(dim, kWidth);
    return (2 * padded + kTileRows) * columns + kTileRows * kWidth;
  }

  Head(Index length, Index dim, float* scratch)
      : length_(length),
        dim_(dim),
        columns_(round_up(length, kWidth)),
        keys_(scratch),
        values_(keys_ + columns_ * round_up(dim, kWidth)),
        scores_{values_ + columns_ * round_up(dim, kWidth), columns_},
        mixed_{scores_[kTileRows], kWidth} {}

  // As panels: keys are [token / kWidth][dim][kWidth], and values [dim / kWidth][token][kWidth].
  void stage(Rows<const float> keys, Rows<const float> values, float scale) {
    std::fill_n(keys_ + (columns_ - kWidth) * dim_, kWidth * dim_, 0.f);
    for (Index token = 0; token < length_; token++) {
      float* column = keys_ + token / kWidth * kWidth * dim_ + token % kWidth;
      for (Index i = 0; i < dim_; i++) column[i * kWidth] = keys[token][i] * scale;
      for (Index i = 0; i < round_up(dim_, kWidth); i += kLanes) {
        Vec part = i < dim_ ? load_up_to(values[token] + i, dim_ - i) : Vec{};
        store(values_ + (i / kWidth * length_ + token) * kWidth + i % kWidth, part);
      }
    }
  }

  template <int R>
  NEVER_INLINE void attend(Rows<const float> queries, Rows<float> out) {
    for (Index token = 0; token < columns_; token += kWidth) {
      Panel<const float> keys{keys_ + token * dim_, kWidth};
      multiply_tile<R, kVecs>(queries, keys, dim_, {}, scores_.from(0, token));
    }
    float shares[R];
    for (int r = 0; r < R; r++) shares[r] = 1 / exponentiate(scores_[r]);
    for (Index first = 0; first < dim_; first += kWidth) {
      Panel<const float> values{values_ + first * length_, kWidth};
      multiply_tile<R, kVecs>(Rows<const float>(scores_), values, length_, {}, mixed_);
      for (int r = 0; r < R; r++) {
        for (Index i = first; i < std::min(first + kWidth, dim_); i += kLanes) {
          store_up_to(out[r] + i, load(mixed_[r] + i - first) * shares[r], dim_ - i);
        }
      }
    }
  }

 private:
  // In place. Returns their sum.
  float exponentiate(float* scores) const {
    std::fill(scores + length_, scores + round_up(length_, kLanes), -kInfinity);
    Vec highest = splat(-kInfinity), sum{};
    for (Index i = 0; i < length_; i += kLanes) highest = larger(load(scores + i), highest);
    const float top = lane_max(highest);
    for (Index i = 0; i < length_; i += kLanes) {
      Vec weight = power_of_two(load(scores + i) - top);
      store(scores + i, weight);
      sum += weight;
    }
    return lane_sum(sum);
  }

  Index length_, dim_, columns_;
  float *keys_, *values_;
  Rows<float> scores_, mixed_;
};

}  // namespace

void layer_norm(Team& team, const LayerNormArgs& args, Extent extent) {
  const Index width = args.width;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    float* x = args.x + row * width;
    const float* add = args.add + row * width;
    Vec sum{}, squares{};
    for (Index i = 0; i < width; i += kLanes) {
      Vec value = load_up_to(x + i, width - i) + load_up_to(add + i, width - i);
      store_up_to(x + i, value, width - i);
      sum += value;
    }
    const float mean = lane_sum(sum) / width;
    for (Index i = 0; i < width; i += kLanes) {
      store_up_to(x + i, load_up_to(x + i, width - i) - mean, width - i);
      Vec centred = load_up_to(x + i, width - i);  // again, for zeros past the end
      squares += centred * centred;
    }
    const float scale = 1 / std::sqrt(lane_sum(squares) / width + static_cast<float>(args.eps));
    for (Index i = 0; i < width; i += kLanes) {
      Index left = width - i;
      Vec gain = load_up_to(args.weight + i, left) * scale;
      store_up_to(x + i, load_up_to(x + i, left) * gain + load_up_to(args.bias + i, left), left);
    }
  });
}

void gelu(Team& team, const GeluArgs& args, Extent extent) {
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    float* x = args.x + row * args.width;
    for (Index i = 0, width = args.width; i < width; i += kLanes) {
      store_up_to(x + i, exact_gelu(load_up_to(x + i, width - i)), width - i);
    }
  });
}

void attend_within(Team& team, const WithinArgs& args, Extent extent) {
  const Index dim = args.dim, width = args.heads * dim;
  require(args.starts[0] == 0 && args.starts[extent.sequences] == extent.rows,
          "the texts do not cover the rows");
  Index longest = 0;
  for (Index text = 0; text < extent.sequences; text++) {
    require(args.starts[text] < args.starts[text + 1], "a text has no tokens");
    longest = std::max<Index>(longest, args.starts[text + 1] - args.starts[text]);
  }
  const Index floats = Head::scratch_floats(longest, dim);
  float* scratch = team.per_thread.get<float>(floats * team.size());
  const float scale = kLog2E / std::sqrt(static_cast<float>(dim));
  team.for_each(extent.sequences * args.heads, [&](Index item, int thread) {
    const Index text = item / args.heads, column = item % args.heads * dim;
    const Index first = args.starts[text], length = args.starts[text + 1] - first;
    const auto queries = Rows<const float>{args.qkv, 3 * width}.from(first, column);
    const auto out = Rows<float>{args.out, width}.from(first, column);
    Head head(length, dim, scratch + thread * floats);
    head.stage(queries.from(0, width), queries.from(0, 2 * width), scale);
    for_each_tile(length, [&](Index row, auto height) {
      head.attend<height>(queries.from(row), out.from(row));
    });
  });
}

}  // namespace batonkv
