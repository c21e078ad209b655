// Loops that do nothing but read or multiply, for benchmarks to find the machine's limits with.
#include "kernels.h"
#include "tile.h"

namespace batonkv {

// Reads `rows` mebibytes.
void read_memory(Team& team, const ReadArgs& args, Extent extent) {
  constexpr Index kFloats = (1 << 20) / sizeof(float), kStreams = 4, kEach = kFloats / kStreams;
  team.for_each(extent.rows, [&](Index row, int) {
    const float* from = args.memory + row * kFloats;
    Vec sums[kStreams] = {};
    for (Index i = 0; i < kEach; i += kLanes) {
      UNROLL for (int s = 0; s < kStreams; s++) sums[s] += load(from + s * kEach + i);
    }
    args.sums[row] = lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  });
}

// Does `rows` times `products` multiply-adds in registers, as a bf16 model's float kernels would.
void multiply_registers(Team& team, const MultiplyArgs& args, Extent extent) {
  constexpr int kSums = kTileRows * kTileVecs, kEach = kSums * kLanes * (kMultipliesPairs ? 2 : 1);
  team.for_each(extent.rows, [&](Index row, int) {
    const auto factor = (std::conditional_t<kMultipliesPairs, Bits, Vec>)splat(1.f / (row + 1));
    Vec sums[kSums];
    UNROLL for (int i = 0; i < kSums; i++) sums[i] = splat(i + row);
    for (Index left = args.products; left > 0; left -= kEach) {
      UNROLL for (Vec& sum : sums) add_products(sum, factor, factor);
    }
    Vec total{};
    UNROLL for (Vec sum : sums) total += sum;
    args.sums[row] = lane_sum(total);
  });
}

}  // namespace batonkv
