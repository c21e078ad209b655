// Vectors of 8- and 16-bit integers. Like simd.h, this knows its instruction set.
#pragma once

#include "simd.h"

#if defined(__AVX2__) && !defined(BATONKV_EMULATE_AVX512)
#define BATONKV_INTEGER_DOTS 1
#endif

namespace batonkv {

ALWAYS_INLINE Bits widen_bytes(const void* from) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Shorts), Bits);
}

#if BATONKV_INTEGER_DOTS
#if defined(__AVX512F__)

// Only the first processors with AVX-512 lack it, which is not worth another build.
inline bool has_integer_dots() { return __builtin_cpu_supports("avx512vnni"); }

constexpr float kDotsOffset = 0;

// Adds to each lane the products of its four unsigned bytes in `a` and four signed ones in `b`.
// `a` is below 128 unless it has `WholeBytes`, which count as kDotsOffset less than they are.
template <bool WholeBytes>
ALWAYS_INLINE void add_dots(Ints& sum, Bits a, Bits b) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Adds to each lane the products of its two signed halves in `a` and those in `b`.
ALWAYS_INLINE void add_pair_dots(Ints& sum, Bits a, Bits b) {
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// The low halves of two lanes, as a pair in one.
ALWAYS_INLINE Bits join_low_halves(Bits first, Bits second) {
  const __m512i up = _mm512_set4_epi32(0x0d0c0000, 0x09080000, 0x05040000, 0x01000000);
  return (Bits)_mm512_mask_shuffle_epi8((__m512i)first, 0xcccccccccccccccc, (__m512i)second, up);
}

ALWAYS_INLINE Bits look_up_bytes(const uint8_t (&table)[16], Bits indices) {
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
}

ALWAYS_INLINE __m128i low_bytes(Bits lanes) { return _mm512_cvtepi32_epi8((__m512i)lanes); }

#else

inline bool has_integer_dots() { return true; }

constexpr float kDotsOffset = 128;

template <bool WholeBytes>
ALWAYS_INLINE void add_dots(Ints& sum, Bits a, Bits b) {
  __m256i left = (__m256i)a, right = (__m256i)b;
  if constexpr (WholeBytes) {  // two products would overflow 16 bits, so the sign changes sides
    const __m256i centred = (__m256i)(a ^ 0x80808080);
    left = _mm256_abs_epi8(centred), right = _mm256_sign_epi8(right, centred);
  }
  sum += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(left, right), _mm256_set1_epi16(1));
  asm volatile("" : "+v"(sum));  // or GCC adds them up last, and spills them until then
}

ALWAYS_INLINE void add_pair_dots(Ints& sum, Bits a, Bits b) {
  Ints dots;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(sum), "=&x"(dots) : "x"(a), "x"(b));
}

ALWAYS_INLINE Bits join_low_halves(Bits first, Bits second) {
  return (Bits)_mm256_blend_epi16((__m256i)first, (__m256i)(second << 16), 0xaa);
}

ALWAYS_INLINE Bits look_up_bytes(const uint8_t (&table)[16], Bits indices) {
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Bits)_mm256_shuffle_epi8(both, (__m256i)indices);
}

ALWAYS_INLINE __m128i low_bytes(Bits lanes) {
  const __m256i fours = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0c080400));
  return _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
}

#endif

// With `EvensFirst`, each eight are stored as 0, 2, 4, 6, 1, 3, 5, 7.
template <bool EvensFirst>
ALWAYS_INLINE void store_low_bytes(void* to, Bits lanes) {
  __m128i bytes = low_bytes(lanes);
  if constexpr (EvensFirst) {
    bytes = _mm_shuffle_epi8(bytes, _mm_set_epi64x(0x0f0d0b090e0c0a08, 0x0705030106040200));
  }
  memcpy(to, &bytes, kLanes);
}
#endif

}  // namespace batonkv
