// Vectors, and the number formats that they are loaded from. This is the only file that knows
// which instruction set it is compiled for: the compiler's flags decide.
//
// BATONKV_EMULATE_AVX512 and BATONKV_EMULATE_BF16 give the AVX-512 builds' shapes and arithmetic
// on any processor, for tests.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))
#if defined(BATONKV_EMULATE_AVX512)
#define UNROLL  // or it takes minutes to compile
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace batonkv {

using Index = int64_t;

#if defined(__AVX512F__) || defined(BATONKV_EMULATE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

#if defined(__AVX512BF16__) || defined(BATONKV_EMULATE_BF16)
constexpr bool kMultipliesPairs = true;
#else
constexpr bool kMultipliesPairs = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
struct Fixed {  // a number of steps (fixed_point.h)
  int16_t bits;
};
struct Fp8 {  // E4M3
  uint8_t bits;
};

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

inline const char* as_bytes(const void* address) { return static_cast<const char*>(address); }

// Intel's processors stream weights fastest into the second-level cache. AMD's, which the BF16
// build is for, do into the first.
ALWAYS_INLINE void prefetch_weights(const void* address) {
  __builtin_prefetch(address, 0, kMultipliesPairs ? 3 : 2);
}

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
ALWAYS_INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// The first `count` lanes, or all of them; the rest read as zero.
ALWAYS_INLINE Vec load_up_to(const float* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes] = {};
  memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}

ALWAYS_INLINE void store_up_to(float* to, Vec value, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  memcpy(to, lanes, count * sizeof(float));
}

ALWAYS_INLINE Vec splat(float value) { return value - Vec{}; }

// Where `a` is NaN, these two give `b`.
ALWAYS_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
ALWAYS_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

// Combines all lanes into one, four at a time for as long as possible.
template <class Combine>
ALWAYS_INLINE float fold(Vec value, Combine combine) {
  using Four = float __attribute__((vector_size(16)));
  Four four = {value[0], value[1], value[2], value[3]};
  UNROLL for (int i = 4; i < kLanes; i += 4) {
    four = combine(four, Four{value[i], value[i + 1], value[i + 2], value[i + 3]});
  }
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

ALWAYS_INLINE float lane_sum(Vec value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

ALWAYS_INLINE float lane_max(Vec value) {
  return fold(value, [](auto a, auto b) { return a > b ? a : b; });
}

// 2 to the power `x`, for x up to 127, within 3e-7. It is exactly zero from -127 down.
ALWAYS_INLINE Vec power_of_two(Vec x) {
  x = larger(splat(-127.f), x);
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  Vec rounded = x + kRounder, f = x - (rounded - kRounder);
  Vec p = ((1.32647272e-3f * f + 9.67151265e-3f) * f + 5.55073374e-2f) * f + 2.40222421e-1f;
  return ((p * f + 6.93146978e-1f) * f + 1.f) * (Vec)((Bits)rounded << 23);
}

ALWAYS_INLINE Vec widen(const float* from) { return load(from); }

ALWAYS_INLINE Vec widen(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__) && !defined(BATONKV_EMULATE_AVX512)
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)));
#else
  Bits half = __builtin_convertvector(load<Shorts>(from), Bits), size = half & 0x7fff;
  Bits finite = (Bits)((Vec)(size << 13) * 0x1p112f);
  return (Vec)(finite | ((Bits)(size >= 0x7c00) & 0x7f800000) | (half & 0x8000) << 16);
#endif
}

ALWAYS_INLINE Vec widen(const BFloat* from) {
#if defined(__AVX512F__)  // GCC would widen it in two halves
  return (Vec)((Bits)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
  return (Vec)((Bits)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Vec)(__builtin_convertvector(load<Shorts>(from), Bits) << 16);
#endif
}

// Moved into a half's places, its bits are a 256th of its value. A NaN reads as 480.
ALWAYS_INLINE Vec widen(const Fp8* from) {
#if defined(__AVX512F__)
  Shorts extended = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
  Shorts extended = (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  using Signed = int8_t __attribute__((vector_size(kLanes)));
  Shorts extended = __builtin_convertvector(load<Signed>(from), Shorts);
#endif
  Half halves[kLanes];
  store(halves, extended << 7 & 0xbf80);
  return widen(halves) * 256.f;
}

// The first or the second of each of kLanes pairs.
ALWAYS_INLINE Vec widen_from_pairs(const BFloat* from, int which) {
  Bits pairs = load<Bits>(from);
  return (Vec)(which ? pairs & 0xffff0000 : pairs << 16);
}

inline float to_float(float value) { return value; }

inline float to_float(BFloat value) {
  uint32_t bits = uint32_t{value.bits} << 16;
  return load<float>(&bits);
}

inline float to_float(Half value) {
  Half lanes[kLanes] = {value};
  return widen(lanes)[0];
}

inline float to_float(Fp8 value) {
  Fp8 lanes[kLanes] = {value};
  return widen(lanes)[0];
}

// To float, or to the same type.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return to_float(value);
  }
}

// Each `narrow` stores kLanes values, rounded to nearest even.
ALWAYS_INLINE void narrow(float* to, Vec value) { store(to, value); }

ALWAYS_INLINE void narrow(BFloat* to, Vec value) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtneps_pbh(value));
#else
  Bits bits = (Bits)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to, __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Shorts));
#endif
}

ALWAYS_INLINE void narrow(Half* to, Vec value) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  Bits bits = (Bits)value, size = bits & 0x7fffffff;
  Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside one half, a float's last place is that of a subnormal half.
  Bits subnormal = (Bits)((Vec)size + 0.5f) - 0x3f000000;
  Bits beyond = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  Bits half = size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal;
  store(to, __builtin_convertvector(half | (bits >> 16 & 0x8000), Shorts));
#endif
}

// Whatever is larger than 448, or NaN, becomes 448.
ALWAYS_INLINE void narrow(Fp8* to, Vec value) {
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  Bits bits = (Bits)value, size = (Bits)smaller((Vec)(bits & 0x7fffffff), splat(448.f));
  Bits normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  // Beside 2^14, a float's last place is that of a subnormal.
  Bits subnormal = (Bits)((Vec)size + 0x1p14f) & 15;
  Bits code = (size < 121u << 23 ? subnormal : normal) | (bits >> 24 & 0x80);
  store(to, __builtin_convertvector(code, Narrow));
}

// `count` values times `scale`, then zeros up to a whole vector.
template <class T>
ALWAYS_INLINE void narrow_row(T* to, const float* from, Index count, float scale = 1) {
  for (Index i = 0; i < count; i += kLanes) narrow(to + i, load_up_to(from + i, count - i) * scale);
}

// These two are the inner loops' arithmetic. On x86 they are assembly, because GCC otherwise
// reorders a loop and moves its sums about until it runs out of registers.
ALWAYS_INLINE void add_products(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// Adds the dot product of each lane's pair of bf16 in `a` with that in `b`.
ALWAYS_INLINE void add_products(Vec& sum, Bits a, Bits b) {
#if defined(__AVX512BF16__)
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
  sum += (Vec)(a << 16) * (Vec)(b << 16);
#endif
}

}  // namespace batonkv
