#include "step_kernels.h"

#include "lanes.h"

namespace gradgate {
namespace {

// A formula with its constants worked out for one run. Called with the weights and the true
// gradient, it returns the direction, and reads and advances moment k by get(k) and put(k, value).
template <class F, class Formula>
struct Direction;

template <class F>
struct Direction<F, Momentum> {
  using Vec = typename F::Vec;
  using Real = typename F::Real;
  static constexpr int kUsualMoments = 1;
  Real momentum, one_minus_dampening, decay;
  bool buffered, nesterov;

  Direction(const Momentum& formula, const Run& run)
      : momentum(formula.momentum),
        one_minus_dampening(run.count == 0 ? 1 : 1 - formula.dampening),
        decay(formula.weight_decay),
        buffered(formula.momentum != 0),
        nesterov(formula.nesterov) {}

  template <class Get, class Put>
  GRADGATE_INLINE Vec operator()(Vec w, Vec g, Get get, Put put) const {
    if (decay != 0) g += decay * w;
    if (!buffered) return g;
    Vec buffer = momentum * get(0) + one_minus_dampening * g;
    put(0, buffer);
    return nesterov ? g + momentum * buffer : buffer;
  }
};

template <class F>
struct Direction<F, Adaptive> {
  using Vec = typename F::Vec;
  using Real = typename F::Real;
  static constexpr int kUsualMoments = 2;
  Real one_minus_beta1, beta2, one_minus_beta2, unbias1, unbias2, eps, decay;
  bool coupled, decoupled, amsgrad;

  Direction(const Adaptive& formula, const Run& run)
      : one_minus_beta1(1 - formula.beta1),
        beta2(formula.beta2),
        one_minus_beta2(1 - formula.beta2),
        unbias1(1 / (1 - __builtin_pow(formula.beta1, run.count + 1))),
        unbias2(1 / __builtin_sqrt(1 - __builtin_pow(formula.beta2, run.count + 1))),
        eps(formula.eps),
        decay(formula.weight_decay),
        coupled(decay != 0 && !formula.decoupled),
        decoupled(decay != 0 && formula.decoupled),
        amsgrad(formula.amsgrad) {}

  template <class Get, class Put>
  GRADGATE_INLINE Vec operator()(Vec w, Vec g, Get get, Put put) const {
    if (coupled) g += decay * w;
    Vec mean = get(0), square = beta2 * get(1) + one_minus_beta2 * g * g;
    mean += one_minus_beta1 * (g - mean);
    put(0, mean);
    put(1, square);
    if (amsgrad) {
      Vec maximum = get(2);
      square = maximum > square ? maximum : square;
      put(2, square);
    }
    Vec direction = unbias1 * mean / (unbias2 * root(square) + eps);
    if (!decoupled) return direction;
    return direction + decay * (magnitude(w) < Real(__builtin_inf()) ? w : Vec{});
  }
};

// Call use(i, count, weights, direction) for each vector. With `kAdvance`, the moments are stored.
template <class F, bool kAdvance, class Formula, class Use>
inline GRADGATE_INLINE void each_direction(const Formula& formula, const Run run, Use use) {
  using Vec = typename F::Vec;
  using Real = typename F::Real;
  const Direction<F, Formula> direction(formula, run);
  const SplitFactor<Real> factor(run.factor);

  auto body = [=](int64_t i, int count) GRADGATE_INLINE {
    auto get = [&](int k) GRADGATE_INLINE { return load<F>(run.moments[k], i, count); };
    auto put = [&](int k, Vec value) GRADGATE_INLINE {
      if (kAdvance) store<F>(run.moments[k], i, count, value);
    };
    Vec w = load<F>(run.weights, i, count);
    Vec g = load<F>(run.grad, i, count) * factor.power * factor.rest;
    use(i, count, w, direction(w, g, get, put));
  };
  if constexpr (Direction<F, Formula>::kUsualMoments == 1) {
    sweep<F>(run.length, body, run.weights, run.grad, run.moments[0] ? run.moments[0] : run.grad);
  } else {
    sweep<F>(run.length, body, run.weights, run.grad, run.moments[0], run.moments[1]);
  }
}

template <class F, class Formula>
void step(const Formula& formula, const Run& run, double rate) {
  using Vec = typename F::Vec;
  const typename F::Real by = rate;
  char *weights = run.weights, *compensation = run.compensation;
  each_direction<F, true>(formula, run, [=](int64_t i, int count, Vec w, Vec u) GRADGATE_INLINE {
    if (F::kSize > 2 || !compensation) return store<F>(weights, i, count, w - by * u);
    Vec change = load<F>(compensation, i, count) - by * u;
    Vec rounded = F::unpack(F::pack(w + change)), lost = (w - rounded) + change;
    store<F>(weights, i, count, rounded);
    store<F>(compensation, i, count, lost == lost ? lost : Vec{});  // a weight of −inf gives NaN
  });
}

template <class F, class Formula>
void direction(const Formula& formula, const Run& run, char* out) {
  using Vec = typename F::Vec;
  each_direction<F, false>(formula, run, [=](int64_t i, int count, Vec, Vec u) GRADGATE_INLINE {
    store<Format<Vec, Vec, typename F::Real>>(out, i, count, u);
  });
}

template <class F, class Formula>
constexpr StepKernels<Formula> kernels() {
  return {step<F, Formula>, direction<F, Formula>};
}

}  // namespace

const StepSet GRADGATE_ISA::kStepSet = {
    {kernels<Float16, Momentum>(), kernels<BFloat16, Momentum>(), kernels<Float32, Momentum>(),
     kernels<Float64, Momentum>()},
    {kernels<Float16, Adaptive>(), kernels<BFloat16, Adaptive>(), kernels<Float32, Adaptive>(),
     kernels<Float64, Adaptive>()}};

}  // namespace gradgate
