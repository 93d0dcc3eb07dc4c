// Vectors, and how each dtype is loaded into them. The only file that knows the instruction set.
//
// Everything here and in the kernels has internal linkage and uses no library template: the linker
// would keep one copy of a shared inline function, and it might be the one built for AVX2.
#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define GRADGATE_INLINE __attribute__((always_inline))

namespace gradgate {
namespace {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
typedef float FewFloats __attribute__((vector_size(kVectorBytes / 2)));

template <class To>
inline To read(const void* from) {
  To to;
  __builtin_memcpy(&to, from, sizeof to);
  return to;
}

#ifdef __AVX2__
inline Doubles widen(FewFloats x) { return _mm256_cvtps_pd(x); }
inline Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
inline Halves narrow(Words x) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}
#else
inline Doubles widen(FewFloats x) { return __builtin_convertvector(x, Doubles); }
inline Words widen(Halves x) { return __builtin_convertvector(x, Words); }
inline Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
#endif

// Neighbouring halves of `x`, added in double precision.
inline Doubles fold(Floats x) {
  const char* bytes = reinterpret_cast<const char*>(&x);
  return widen(read<FewFloats>(bytes)) + widen(read<FewFloats>(bytes + kVectorBytes / 2));
}
inline Doubles fold(Doubles x) { return x; }

template <class Vec>
inline Vec magnitude(Vec x) {
  using Bits = decltype(x < x);
  return (Vec)((Bits)x & ~(Bits)(-Vec{}));
}

// Square roots. Lane by lane, the compiler makes one instruction of it where there is one.
inline Floats root(Floats x) {
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
inline Doubles root(Doubles x) {
  for (int lane = 0; lane < kVectorBytes / 8; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
}

// A format says how `kLanes` numbers lie in memory (Packed) and are computed with (Vec).
template <class P, class V, class R>
struct Format {
  using Packed = P;
  using Vec = V;
  using Real = R;
  static constexpr int kLanes = sizeof(V) / sizeof(R);
  static constexpr int kSize = sizeof(P) / kLanes;
  static constexpr int kLine = 64 / kSize;  // numbers in a cache line
  static V unpack(P x) { return x; }
  static P pack(V x) { return x; }
};

using Float64 = Format<Doubles, Doubles, double>;
using Float32 = Format<Floats, Floats, float>;

// float32 in memory, computed with in double precision.
struct WideFloat32 : Format<FewFloats, Doubles, double> {
  static Doubles unpack(FewFloats x) { return widen(x); }
};

struct BFloat16 : Format<Halves, Floats, float> {
  static Floats unpack(Halves x) { return (Floats)(widen(x) << 16); }
  static Halves pack(Floats x) {
    Words bits = (Words)x;
    Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return narrow(x == x ? nearest_even : Words{} + 0x7fc0);
  }
};

struct Float16 : Format<Halves, Floats, float> {
#ifdef __AVX2__
  static Floats unpack(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
  static Halves pack(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats unpack(Halves x) {
    Words bits = widen(x), size = bits & 0x7fff;
    Words normal = (size << 13) + kRebias;
    // Under the exponent of 0.5, the last bit of a float is worth 2^-24: a subnormal half's unit.
    Words subnormal = (Words)((Floats)(size | 0x3f000000) - 0.5f);
    Words value = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
    return (Floats)(value | (bits & 0x8000) << 16);
  }
  static Halves pack(Floats x) {
    Floats size = magnitude(x);
    Words bits = (Words)size;
    Words normal = (bits - kRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
    Words subnormal = (Words)(size + 0.5f) & 0x7ff;
    Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
    Words value = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
    return narrow(value | ((Words)x >> 16 & 0x8000));
  }
#endif
};

// The `count` numbers of `x` from index `i` on. Lanes beyond them are 0.
template <class F>
inline GRADGATE_INLINE typename F::Vec load(const char* x, int64_t i, int count) {
  typename F::Packed packed{};
  __builtin_memcpy(&packed, x + i * F::kSize, count * F::kSize);
  return F::unpack(packed);
}

template <class F>
inline GRADGATE_INLINE void store(char* x, int64_t i, int count, typename F::Vec value) {
  typename F::Packed packed = F::pack(value);
  __builtin_memcpy(x + i * F::kSize, &packed, count * F::kSize);
}

// One core reads memory faster from several places at once, each prefetched 1 KiB ahead: on an Ice
// Lake Xeon, eight streams read 0.5 GB in 18 ms where one took 22, and 28 without prefetching.
template <class F, int kAhead = 1024>
inline GRADGATE_INLINE void prefetch(const char* x, int64_t i) {
  uintptr_t ahead = reinterpret_cast<uintptr_t>(x) + i * F::kSize + kAhead;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));
}

// Call body(i, count) for each vector of `n` numbers, in a fixed order, prefetching `arrays`. The
// tail goes through the same code, so a result never depends on an element's position.
template <class F, class Body, class... Arrays>
inline GRADGATE_INLINE void sweep(int64_t n, Body body, Arrays... arrays) {
  // About eight streams in all. There, SGD's pass took 43 ms in place of 52, and Adam's 86 for 90.
  constexpr int kArrays = sizeof...(arrays);
  constexpr int kStreams = kArrays == 0 ? 1 : kArrays == 1 ? 8 : kArrays < 4 ? 4 : 2;
  const int64_t part = n / (kStreams * F::kLine) * F::kLine;
  for (int64_t line = 0; line < part; line += F::kLine) {
    for (int64_t stream = 0, i = line; stream < kStreams; ++stream, i += part) {
      (prefetch<F, kArrays == 1 ? 1024 : 512>(arrays, i), ...);
      for (int j = 0; j < F::kLine; j += F::kLanes) body(i + j, F::kLanes);
    }
  }
  int64_t i = part * kStreams;
  for (; i + F::kLanes <= n; i += F::kLanes) body(i, F::kLanes);
  if (i < n) body(i, int(n - i));
}

}  // namespace
}  // namespace gradgate
