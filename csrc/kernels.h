// The loops over one run of memory. kernels.cpp is compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace gradgate {

enum DType { kFloat16, kBFloat16, kFloat32, kFloat64, kDTypes };

constexpr int kItemSize[kDTypes] = {2, 2, 4, 8};

// A norm as scale × ratio, so that it need not fit a double. `scale` is NaN or inf exactly when
// an element is.
struct Norm {
  double scale = 0;
  double ratio = 1;
};

// The kernels of one dtype. `n` counts real numbers, and addresses need no alignment.
struct Kernels {
  // With `complex`, neighbouring numbers are the two parts of one element.
  Norm (*measure)(const char* x, int64_t n, double ord, bool complex);
  void (*scale)(char* x, int64_t n, double factor);
  bool (*exceeds)(const char* x, int64_t n, double lower, double upper);
  void (*clamp)(char* x, int64_t n, double lower, double upper);
  // sums[i] += x[i]²
  void (*add_squares)(const char* x, int64_t n, double* sums);
  // x[i] *= factors[i]
  void (*scale_each)(char* x, int64_t n, const double* factors);
};

struct InstructionSet {
  const char* name;
  Kernels of[kDTypes];
  const struct StepSet* steps;
};

namespace baseline {
extern const InstructionSet kInstructionSet;
}
namespace avx2 {
extern const InstructionSet kInstructionSet;
}

// The instruction sets that this processor runs, best first, ending with a null.
const InstructionSet* const* supported_instruction_sets();

// A sum of squares below this may have lost terms to underflow in a double.
constexpr double kLeastSafeSum = 1e-280;
// The same for a sum in floats.
constexpr double kLeastSafeFloatSum = 1e-28;

}  // namespace gradgate
