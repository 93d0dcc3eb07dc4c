#include "kernels.h"

#include "lanes.h"
#include "step_kernels.h"

namespace gradgate {
namespace {

constexpr double kInf = __builtin_inf();

// The format in which F's squares are summed.
template <class F>
struct Summed {
  using In = F;
};
template <>
struct Summed<Float32> {
  using In = WideFloat32;
};

// Σ term(x). Each lane adds eight terms in the format's own precision before they join a double,
// which keeps 16-bit norms within 3e-7 at the speed of float32.
template <class F, class Term>
double sum(const char* x, int64_t n, Term term) {
  using Vec = typename F::Vec;
  constexpr int kRun = 8 * F::kLanes;
  const Streams<F, kMaxStreams, kRun> streams(n);
  const int64_t done = streams.end();
  Doubles totals[kMaxStreams] = {};
  for (int64_t round = 0; round < streams.rounds; ++round) {
    for (int stream = 0; stream < kMaxStreams; ++stream) {
      const int64_t i = streams.start(round, stream);
      Vec run{};
      for (int j = 0; j < kRun; j += F::kLanes) {
        if (j % F::kLine == 0) prefetch<F>(x, i + j);
        run += term(load<F>(x, i + j, F::kLanes));
      }
      totals[stream] += fold(run);
    }
  }
  Doubles lanes{};
  for (Doubles total : totals) lanes += total;
  sweep<F>(n - done, [&](int64_t j, int count) GRADGATE_INLINE {
    lanes += fold(term(load<F>(x, done + j, count)));
  });
  double total = 0;
  for (int lane = 0; lane < Float64::kLanes; ++lane) total += lanes[lane];
  return total;
}

// The greatest magnitude, or NaN if there is one.
template <class F>
double peak(const char* x, int64_t n) {
  using Vec = typename F::Vec;
  // As integers, magnitudes keep their order and NaN lies above inf.
  using Bits = decltype(Vec{} < Vec{});
  Bits greatest{};
  sweep<F>(n, [&](int64_t i, int count) GRADGATE_INLINE {
    Bits bits = (Bits)magnitude(load<F>(x, i, count));
    greatest = bits > greatest ? bits : greatest;
  }, x);
  int best = 0;
  for (int lane = 1; lane < F::kLanes; ++lane) {
    if (greatest[lane] > greatest[best]) best = lane;
  }
  return ((Vec)greatest)[best];
}

// Call visit(|element| / unit) for each element.
template <class F, class Visit>
void each_size(const char* x, int64_t n, bool complex, double unit, Visit visit) {
  sweep<F>(n, [&](int64_t i, int count) {
    auto v = load<F>(x, i, count);
    for (int lane = 0; lane < count; lane += complex ? 2 : 1) {
      double real = v[lane] / unit;
      visit(complex ? __builtin_hypot(real, v[lane + 1] / unit) : __builtin_fabs(real));
    }
  });
}

// Any order and any range, by dividing by the greatest element first. The run is in the cache by
// now, so this costs arithmetic but no second read of memory.
template <class F>
Norm measure_rescaled(const char* x, int64_t n, double ord, bool complex) {
  double scale = peak<F>(x, n);
  if (!(scale > 0 && scale < kInf)) return {scale, 1};
  double greatest = 1;
  if (complex) {
    each_size<F>(x, n, true, scale, [&](double s) { greatest = s > greatest ? s : greatest; });
  }
  if (ord == kInf) return {scale, greatest};
  long double total = 0;
  each_size<F>(x, n, complex, scale, [&](double s) {
    s /= greatest;
    total += ord == 2 ? s * s : __builtin_pow(s, ord);
  });
  return {scale, greatest * __builtin_pow(double(total), 1 / ord)};
}

template <class F>
Norm measure(const char* x, int64_t n, double ord, bool complex) {
  using In = typename Summed<F>::In;
  using Vec = typename In::Vec;
  if (ord == 2 || (ord == 1 && !complex)) {
    double total = ord == 2 ? sum<In>(x, n, [](Vec v) { return v * v; })
                            : sum<In>(x, n, [](Vec v) { return magnitude(v); });
    constexpr double kLeast = sizeof(typename In::Real) == 8 ? kLeastSafeSum : kLeastSafeFloatSum;
    if (total >= kLeast && total < kInf) return {ord == 2 ? __builtin_sqrt(total) : total, 1};
  }
  return measure_rescaled<F>(x, n, ord, complex);
}

// x[i] *= factor(i), with the product taken in double precision.
template <class F, class Factor>
void scale_in_double(char* x, int64_t n, Factor factor) {
  sweep<F>(n, [&](int64_t i, int count) GRADGATE_INLINE {
    auto v = load<F>(x, i, count);
    for (int lane = 0; lane < count; ++lane) v[lane] = typename F::Real(v[lane] * factor(i + lane));
    store<F>(x, i, count, v);
  }, x);
}

// Scale `n` words of two bfloat16 each, which spares widening and narrowing them. A NaN stays one
// when it is rounded, since the lower half of its bits is 0 unless it came from `by`.
void scale_pairs(char* x, int64_t n, float by) {
  using Pairs = Format<Words, Words, uint32_t>;
  sweep<Pairs>(n, [=](int64_t i, int count) GRADGATE_INLINE {
    Words both = load<Pairs>(x, i, count);
    Words low = BFloat16::rounded((Floats)(both << 16) * by);
    Words high = BFloat16::rounded((Floats)(both & 0xffff0000) * by);
    store<Pairs>(x, i, count, low >> 16 | (high & 0xffff0000));
  }, x);
}

template <class F>
void scale(char* x, int64_t n, double factor) {
  using Real = typename F::Real;
  if (!keeps_precision<Real>(factor)) {
    return scale_in_double<F>(x, n, [=](int64_t) { return factor; });
  }
  if (__is_same(F, BFloat16) && factor == factor) {
    scale_pairs(x, n / 2, factor);
    x += n / 2 * 4;
    n %= 2;
  }
  sweep<F>(n, [=, by = Real(factor)](int64_t i, int count) GRADGATE_INLINE {
    store<F>(x, i, count, load<F>(x, i, count) * by);
  }, x);
}

template <class F>
void scale_each(char* x, int64_t n, const double* factors) {
  scale_in_double<F>(x, n, [=](int64_t i) { return factors[i]; });
}

template <class F>
void add_squares(const char* x, int64_t n, double* sums) {
  sweep<F>(n, [=](int64_t i, int count) GRADGATE_INLINE {
    auto v = load<F>(x, i, count);
    for (int lane = 0; lane < count; ++lane) sums[i + lane] += double(v[lane]) * v[lane];
  }, x);
}

template <class F>
bool exceeds(const char* x, int64_t n, double lower, double upper) {
  using Vec = typename F::Vec;
  using Real = typename F::Real;
  decltype(Vec{} < Vec{}) outside{};
  sweep<F>(n, [&, low = Real(lower), high = Real(upper)](int64_t i, int count) GRADGATE_INLINE {
    Vec v = load<F>(x, i, count);
    for (int lane = count; lane < F::kLanes; ++lane) v[lane] = v[0];
    outside |= (v < low) | (v > high);
  }, x);
  bool any = false;
  for (int lane = 0; lane < F::kLanes; ++lane) any |= outside[lane] != 0;
  return any;
}

// NaN stays NaN.
template <class F>
void clamp(char* x, int64_t n, double lower, double upper) {
  using Vec = typename F::Vec;
  using Real = typename F::Real;
  const Vec low = Real(lower) - Vec{}, high = Real(upper) - Vec{};
  sweep<F>(n, [=](int64_t i, int count) GRADGATE_INLINE {
    Vec v = load<F>(x, i, count);
    v = v < low ? low : v;
    store<F>(x, i, count, v > high ? high : v);
  }, x);
}

template <class F>
constexpr Kernels kernels() {
  return {measure<F>, scale<F>, exceeds<F>, clamp<F>, add_squares<F>, scale_each<F>};
}

}  // namespace

#define GRADGATE_QUOTE(name) #name
#define GRADGATE_NAME(name) GRADGATE_QUOTE(name)

const InstructionSet GRADGATE_ISA::kInstructionSet = {
    GRADGATE_NAME(GRADGATE_ISA),
    {kernels<Float16>(), kernels<BFloat16>(), kernels<Float32>(), kernels<Float64>()},
    &GRADGATE_ISA::kStepSet};

}  // namespace gradgate
