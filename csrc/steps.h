// An optimizer's step over a list of parameters, in one parallel region.
#pragma once

#include "step_kernels.h"
#include "table.h"

namespace gradgate {

// What goes with one parameter's weights, in their dtype and order. What is absent is null.
struct Row {
  char* grad = nullptr;
  char* moments[kMaxMoments] = {};
  char* compensation = nullptr;
  float* count = nullptr;
};

// Arguments and results hold one number for each parameter.
struct Steps {
  Table weights;
  std::vector<Row> rows;

  // The 2-norms of the weights, and then those of the directions. Nothing else is written.
  template <class Formula>
  void measure(const Formula& formula, const double* factors, double* scales, double* ratios) const;

  template <class Formula>
  void step(const Formula& formula, const double* factors, const double* rates) const;
};

// The number of moments that a formula reads.
inline size_t moments_of(const Momentum& formula) { return formula.momentum != 0; }
inline size_t moments_of(const Adaptive& formula) { return 2 + formula.amsgrad; }

}  // namespace gradgate
