// A mixture of experts. Rows are gathered by expert, so each expert is two ordinary products.
#include "experts.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "elementwise.h"

namespace batonkv {
namespace {

struct Member {
  Index row;
  float share;
};

// Strikes out all but the groups whose best two experts have the most merit.
void keep_best_groups(const Routing& routing, std::vector<float>& merits) {
  const Index size = merits.size() / routing.groups;
  std::vector<float> sums(routing.groups);
  for (Index group = 0; group < routing.groups; group++) {
    float two[2] = {};
    const auto first = merits.begin() + group * size;
    std::partial_sort_copy(first, first + size, two, two + 2, std::greater());
    sums[group] = two[0] + two[1];
  }
  for (Index kept = 0; kept < routing.kept_groups; kept++) {
    *std::max_element(sums.begin(), sums.end()) = -kInfinity;
  }
  for (Index group = 0; group < routing.groups; group++) {
    if (sums[group] != -kInfinity) std::fill_n(merits.begin() + group * size, size, -kInfinity);
  }
}

// For each expert, the rows that chose it.
std::vector<std::vector<Member>> route(const ExpertsArgs& args, Index rows) {
  const Routing& routing = args.routing;
  std::vector<std::vector<Member>> members(args.count);
  std::vector<float> odds(args.count), merits(args.count);
  std::vector<Index> chosen(args.per_token);
  for (Index row = 0; row < rows; row++) {
    const float* scores = args.scores + row * args.count;
    float best = *std::max_element(scores, scores + args.count), all = 0, kept = 0;
    for (Index i = 0; i < args.count; i++) {
      all += odds[i] = routing.sigmoid ? 1 / (1 + std::exp(-scores[i])) : std::exp(scores[i] - best);
    }
    if (routing.sigmoid) all = 1;
    for (Index i = 0; i < args.count; i++) {
      merits[i] = routing.correction ? odds[i] / all + routing.correction[i] : odds[i];
      if (std::isnan(merits[i])) merits[i] = 0;  // such a row still chooses each expert only once
    }
    if (routing.kept_groups < routing.groups) keep_best_groups(routing, merits);
    for (Index& expert : chosen) {
      expert = std::max_element(merits.begin(), merits.end()) - merits.begin();
      kept += odds[expert];
      merits[expert] = -kInfinity;
    }
    for (Index expert : chosen) {
      const float share = odds[expert] / (args.renormalize ? kept + 1e-20f : all);
      members[expert].push_back({row, routing.gains ? share * routing.gains[expert] : share});
    }
  }
  return members;
}

void product(Team& team, float* out, const float* x, const Matrix& matrix, const float* biases,
             Index expert, Extent extent) {
  linear(team, {out, x, matrix, Activation::kNone}, extent);
  if (!biases) return;
  const Index width = matrix.outputs;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    float* own = out + row * width;
    for (Index i = 0; i < width; i += kLanes) {
      Vec bias = load_up_to(biases + expert * width + i, width - i);
      store_up_to(own + i, load_up_to(own + i, width - i) + bias, width - i);
    }
  });
}

void open_gates(Team& team, const ExpertsArgs& args, float* out, const float* x, Extent extent) {
  const Index width = args.down->inputs;
  if (args.activation == Activation::kNone) return squared_relu(team, {out, x, width}, extent);
  if (!args.limit) return gated_activation(team, {out, x, width, args.activation}, extent);
  const float limit = args.limit, steepness = args.steepness;
  team.for_each_row(extent.rows, row_grain(width), [&](Index row, int) {
    const float *gates = x + row * 2 * width, *ups = gates + width;
    for (Index i = 0; i < width; i += kLanes) {
      Vec gate = smaller(splat(limit), load_up_to(gates + i, width - i));
      Vec up = larger(splat(-limit), smaller(splat(limit), load_up_to(ups + i, width - i)));
      Vec opening = activate(gate * steepness, Activation::kSilu) / steepness;
      store_up_to(out + row * width + i, opening * (up + 1.f), width - i);
    }
  });
}

}  // namespace

void mix_experts(Team& team, const ExpertsArgs& args, Extent extent) {
  const Index width = args.gate_up->inputs, inner = args.down->inputs;
  // Not the team's scratch, which `linear` uses.
  static thread_local Scratch scratch;
  std::fill_n(args.out, extent.rows * width, 0.f);
  const auto members = route(args, extent.rows);
  for (Index expert = 0; expert < args.held; expert++) {
    const std::vector<Member>& group = members[args.first_held + expert];
    const Extent part{static_cast<Index>(group.size()), 0};
    if (!part.rows) continue;
    float* x = scratch.get<float>(part.rows * (width + 3 * inner));
    float *gates = x + part.rows * width, *gated = gates + part.rows * 2 * inner;
    team.for_each_row(part.rows, row_grain(width), [&](Index i, int) {
      std::copy_n(args.x + group[i].row * width, width, x + i * width);
    });
    product(team, gates, x, args.gate_up[expert], args.gate_up_bias, expert, part);
    open_gates(team, args, gated, gates, part);
    product(team, x, gated, args.down[expert], args.down_bias, expert, part);
    team.for_each_row(part.rows, row_grain(width), [&](Index i, int) {
      float* out = args.out + group[i].row * width;
      for (Index j = 0; j < width; j += kLanes) {
        Index left = width - j;
        Vec share = load_up_to(x + i * width + j, left) * group[i].share;
        store_up_to(out + j, load_up_to(out + j, left) + share, left);
      }
    });
  }
}

}  // namespace batonkv
