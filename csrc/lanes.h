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
  static Halves pack(Floats x) { return narrow(x == x ? rounded(x) >> 16 : Words{} + 0x7fc0); }
  // To the nearest even, in the upper half of each word.
  static Words rounded(Floats x) { return (Words)x + 0x7fff + (((Words)x >> 16) & 1); }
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

// Whether a factor keeps all its significant bits as a Real. The factor that clips the greatest
// floats does not: it is below float32's normal range.
template <class Real>
inline bool keeps_precision(double factor) {
  const double size = __builtin_fabs(factor);
  return sizeof(Real) == 8 || !((size > 0 && size < 0x1p-126) || size > 0x1p127);
}

// A factor as a power of two and the rest, to multiply by in that order. The power is 1 unless the
// factor is too small for a Real.
template <class Real>
struct SplitFactor {
  Real power, rest;

  explicit SplitFactor(double factor)
      : power(keeps_precision<Real>(factor) || __builtin_fabs(factor) > 1 ? 1 : 0x1p-64),
        rest(factor / power) {}
};

// One core reads memory faster from several places at once, each prefetched 1 KiB ahead. Reading
// 0.5 GB took 18 ms from eight places on an Ice Lake Xeon, 22 from one, and 28 without prefetching;
// on a Zen 5 EPYC, 14 ms from four, 15 from one, and 18 from eight.
constexpr int kMaxStreams = 4;

// How `n` numbers are dealt to `kStreams` streams, in blocks of `kBlock`. The streams of a short
// run would be too short to gain, so they take its blocks in turn.
template <class F, int kStreams, int kBlock>
struct Streams {
  int64_t rounds, apart, stride;

  explicit Streams(int64_t n) : rounds(n / (kStreams * kBlock)) {
    const bool far = n * F::kSize >= 64 << 10;  // 64 KiB
    apart = far ? rounds * kBlock : kBlock;
    stride = far ? kBlock : kStreams * kBlock;
  }
  int64_t start(int64_t round, int stream) const { return round * stride + stream * apart; }
  int64_t end() const { return rounds * kStreams * kBlock; }
};

template <class F, int kAhead = 1024>
inline GRADGATE_INLINE void prefetch(const char* x, int64_t i) {
  uintptr_t ahead = reinterpret_cast<uintptr_t>(x) + i * F::kSize + kAhead;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));
}

// Call body(i, count) for each vector of `n` numbers, in a fixed order, prefetching `arrays`. The
// tail goes through the same code, so a result never depends on an element's position.
template <class F, class Body, class... Arrays>
inline GRADGATE_INLINE void sweep(int64_t n, Body body, Arrays... arrays) {
  // A step reads three or four arrays, so two streams already make six or eight places.
  constexpr int kArrays = sizeof...(arrays);
  constexpr int kStreams = kArrays == 0 ? 1 : kArrays < 3 ? kMaxStreams : 2;
  const Streams<F, kStreams, F::kLine> streams(n);
  for (int64_t round = 0; round < streams.rounds; ++round) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const int64_t i = streams.start(round, stream);
      (prefetch<F, kArrays == 1 ? 1024 : 512>(arrays, i), ...);
      for (int j = 0; j < F::kLine; j += F::kLanes) body(i + j, F::kLanes);
    }
  }
  int64_t i = streams.end();
  for (; i + F::kLanes <= n; i += F::kLanes) body(i, F::kLanes);
  if (i < n) body(i, int(n - i));
}

}  // namespace
}  // namespace gradgate
