#include "elementwise.h"

#include <algorithm>
#include <cmath>

namespace batonkv {

void add(Team& team, const AddArgs& args, Extent extent) {
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    const float share = args.gates ? 1 / (1 + std::exp(-args.gates[row])) : 1;
    for (Index i = row * args.width, end = i + args.width; i < end; i += kLanes) {
      Vec sum = load_up_to(args.x + i, end - i) + load_up_to(args.y + i, end - i) * share;
      store_up_to(args.out + i, sum, end - i);
    }
  });
}

void gate_by(Team& team, const GateByArgs& args, Extent extent) {
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    const float *x = args.x + row * args.stride + args.start, *gates = args.gates + row * args.width;
    for (Index i = 0; i < args.width; i += kLanes) {
      const Index left = args.width - i;
      Vec opening = activate(load_up_to(gates + i, left), args.activation);
      store_up_to(args.out + row * args.width + i, opening * load_up_to(x + i, left), left);
    }
  });
}

void squared_relu(Team& team, const SquareArgs& args, Extent extent) {
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    for (Index i = row * args.width, end = i + args.width; i < end; i += kLanes) {
      Vec positive = larger(splat(0.f), load_up_to(args.x + i, end - i));
      store_up_to(args.out + i, positive * positive, end - i);
    }
  });
}

void norm_span(Team& team, const SpanNormArgs& args, Extent extent) {
  const Index span = args.span;
  team.for_each_row(extent.rows, row_grain(args.width), [&](Index row, int) {
    std::copy_n(args.x + row * args.width, args.width, args.out + row * args.width);
    float* own = args.out + row * args.width + args.start;
    Vec squares{};
    for (Index i = 0; i < span; i += kLanes) {
      Vec value = load_up_to(own + i, span - i);
      squares += value * value;
    }
    const float scale = 1 / std::sqrt(lane_sum(squares) / span + static_cast<float>(args.eps));
    for (Index i = 0; i < span; i += kLanes) {
      Vec gain = load_up_to(args.weight + i, span - i);
      store_up_to(own + i, load_up_to(own + i, span - i) * scale * gain, span - i);
    }
  });
}

}  // namespace batonkv
