// Turns a packed bf16 matrix into the compressed form that matrix.h describes.
#include "matrix.h"

namespace batonkv {
namespace {

// A weight's kept bits; or, if it is an outlier, something with other bits set as well.
uint16_t rebased(BFloat weight, uint16_t lowest) {
  return (weight.bits & 0x8000) | (((weight.bits & 0x7fff) - lowest) & 0x7fff);
}

}  // namespace

void compress(Team&, const CompressArgs& args, Extent extent) {
  const uint16_t lowest = args.lowest_exponent << 7;
  const auto* plain = static_cast<const BFloat*>(args.plain.panels);
  Index count = 0;
  for (Index index = 0; index < extent.rows && count <= args.most_outliers; index++) {
    args.outlier_starts[index] = count;
    const auto panel = panel_of<BFloat>(args.plain, index);
    for (Index first = 0; first < padded_depth(args.plain); first += kRoundDepth) {
      uint16_t kept[kMatrixStreams][2 * kPanelWidth];
      for (Index stream = 0; stream < kMatrixStreams; stream++) {
        const Index depth = first + 2 * stream;
        const BFloat* pairs = panel.at(depth, 0);
        uint16_t any = 0;
        for (Index i = 0; i < 2 * kPanelWidth; i++) {
          any |= kept[stream][i] = rebased(pairs[i], lowest);
        }
        for (Index i = 0; any & ~kKeptBits && i < 2 * kPanelWidth; i++) {
          if (kept[stream][i] & ~kKeptBits && count++ < args.most_outliers) {
            args.outliers[count - 1] = {int32_t(depth + i % 2), int16_t(i / 2), pairs[i]};
          }
        }
      }
      for (Index stream = 0; stream < kFoldedStreams; stream++) {
        for (Index at = 0; at < 2 * kPanelWidth; at += 2 * kLanes) {
          auto quarter = [&](int i) { return load<Bits>(kept[stream + i * kFoldedStreams] + at); };
          Bits three[3] = {quarter(0), quarter(1), quarter(2)};
          fold_in(three, quarter(3));
          for (int i = 0; i < 3; i++) {
            const BFloat* place = panel.at(first + 2 * (stream + i * kFoldedStreams), 0) + at;
            store(args.panels + (place - plain), three[i]);
          }
        }
      }
    }
  }
  args.outlier_starts[extent.rows] = count;
}

}  // namespace batonkv
