// The C interface that library.py loads. Kernels run as a list of calls: one, or a whole forward.
#include <cstdio>
#include <iterator>

#include "elementwise.h"
#include "encoder.h"
#include "experts.h"
#include "hybrid.h"
#include "kernels.h"
#include "latent.h"
#include "low_rank.h"
#include "simd_bytes.h"
#include "tile.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace batonkv;

namespace {

struct Kernel {
  const char* name;
  size_t argument_bytes;
  void (*run)(Team&, const char* arguments, Extent);
};

template <class Args, void (*function)(Team&, const Args&, Extent)>
constexpr Kernel kernel(const char* name) {
  return {name, sizeof(Args), [](Team& team, const char* arguments, Extent extent) {
            function(team, load<Args>(arguments), extent);
          }};
}

constexpr Kernel kKernels[] = {
    kernel<CompressArgs, compress>("compress"),
    kernel<StepsArgs, measure_steps>("measure_steps"),
    kernel<EmbedArgs, embed>("embed"),
    kernel<LinearArgs, linear>("linear"),
    kernel<NormArgs, rms_norm>("rms_norm"),
    kernel<HeadNormArgs, norm_heads>("norm_heads"),
    kernel<ScaleArgs, scale>("scale"),
    kernel<AddArgs, add>("add"),
    kernel<GateByArgs, gate_by>("gate_by"),
    kernel<SquareArgs, squared_relu>("squared_relu"),
    kernel<SpanNormArgs, norm_span>("norm_span"),
    kernel<ExpertsArgs, mix_experts>("mix_experts"),
    kernel<LowRankArgs, add_low_rank>("add_low_rank"),
    kernel<GateArgs, gated_activation>("gated_activation"),
    kernel<RotateArgs, rotate_and_store>("rotate_and_store"),
    kernel<AttentionArgs, attention>("attention"),
    kernel<ConvolveArgs, convolve>("convolve"),
    kernel<ScanArgs, scan>("scan"),
    kernel<GatedNormArgs, gated_norm>("gated_norm"),
    kernel<HeadGatesArgs, without_gates>("without_gates"),
    kernel<HeadGatesArgs, gate_heads>("gate_heads"),
    kernel<TurnArgs, turn>("turn"),
    kernel<StoreArgs, store_latents>("store_latents"),
    kernel<ChooseArgs, choose_tokens>("choose_tokens"),
    kernel<LatentArgs, attend_latents>("attend_latents"),
    kernel<LayerNormArgs, layer_norm>("layer_norm"),
    kernel<GeluArgs, gelu>("gelu"),
    kernel<WithinArgs, attend_within>("attend_within"),
    kernel<SampleArgs, sample>("sample"),
    kernel<ReadArgs, read_memory>("read_memory"),
    kernel<MultiplyArgs, multiply_registers>("multiply_registers"),
};

// The kernel's arguments follow, and then the next call.
struct Call {
  Index kernel, rows_per_token, argument_bytes;
};

}  // namespace

// How many of AVX2, AVX-512 and AVX-512 with BF16 this processor runs. Ask the portable build.
EXPORT int batonkv_processor_level() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  __builtin_cpu_init();
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return 0;
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
    return 1;
  }
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1 ? 3 : 2;
#else
  return 0;
#endif
}

// BF16 is only known to keep up with fixed point on AMD. Ask the portable build.
EXPORT int batonkv_has_fast_bf16() {
#if defined(__x86_64__)
  return batonkv_processor_level() == 3 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

EXPORT int batonkv_panel_width() { return kPanelWidth; }

EXPORT int batonkv_matrix_streams() { return kMatrixStreams; }

EXPORT int batonkv_stream_gap_bytes() { return kStreamGapBytes; }

// Whether fixed point is this build's fastest way to multiply bf16.
EXPORT int batonkv_prefers_fixed_point() {
#if BATONKV_INTEGER_DOTS
  __builtin_cpu_init();
  return has_integer_dots() && !kMultipliesPairs;
#else
  return false;
#endif
}

// Null past the last kernel.
EXPORT const char* batonkv_kernel_name(size_t index) {
  return index < std::size(kKernels) ? kKernels[index].name : nullptr;
}

// Null if the threads cannot be started.
EXPORT Team* batonkv_start_team(int threads) {
  try {
    return new Team(threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void batonkv_stop_team(Team* team) { delete team; }

// Null, or why a call failed.
EXPORT const char* batonkv_run(Team* team, const char* calls, Index bytes, Index tokens,
                               Index sequences) {
  std::lock_guard lock(team->in_use);
  for (const char* end = calls + bytes; tokens > 0 && calls < end;) {
    const auto call = load<Call>(calls);
    const Kernel& kernel = kKernels[call.kernel];
    try {
      require(size_t(call.argument_bytes) == kernel.argument_bytes,
              "the compiled kernels are out of date; install batonkv again");
      kernel.run(*team, calls + sizeof call, {tokens * call.rows_per_token, sequences});
    } catch (const std::exception& error) {
      static thread_local char message[200];
      snprintf(message, sizeof message, "%s: %s", kernel.name, error.what());
      return message;
    }
    calls += sizeof call + call.argument_bytes;
  }
  return nullptr;
}
