// The optimizers' loops over one run of memory. step_kernels.cpp is compiled once for each
// instruction set. The formulas are those of gradgate/torch/optim/_formulas.py.
#pragma once

#include "kernels.h"

namespace gradgate {

struct Momentum {
  double momentum, dampening, weight_decay;
  bool nesterov;
};

struct Adaptive {
  double beta1, beta2, eps, weight_decay;
  bool decoupled, amsgrad;
};

constexpr int kMaxMoments = 3;

// The same `length` numbers of one parameter's tensors, all of one dtype. What is absent is null.
struct Run {
  int64_t length;
  char* weights;
  const char* grad;
  char* moments[kMaxMoments];
  char* compensation;
  double count;   // of the steps taken before this one
  double factor;  // true gradient = factor × grad
};

template <class Formula>
struct StepKernels {
  // weights −= rate × direction, and the moments advance.
  void (*step)(const Formula& formula, const Run& run, double rate);
  // Write the direction to `out`, as doubles for float64 and otherwise as floats, and nothing else.
  void (*direction)(const Formula& formula, const Run& run, char* out);
};

struct StepSet {
  StepKernels<Momentum> momentum[kDTypes];
  StepKernels<Adaptive> adaptive[kDTypes];
};

namespace baseline {
extern const StepSet kStepSet;
}
namespace avx2 {
extern const StepSet kStepSet;
}

}  // namespace gradgate
