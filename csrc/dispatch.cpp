#include "kernels.h"

#ifdef GRADGATE_HAS_AVX2
#include <cpuid.h>
#endif

namespace gradgate {

const InstructionSet* const* supported_instruction_sets() {
#ifdef GRADGATE_HAS_AVX2
  static const InstructionSet* const sets[] = {&avx2::kInstructionSet, &baseline::kInstructionSet,
                                               nullptr};
  unsigned a, b, c, d;
  static const bool wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return wide ? sets : sets + 1;
#else
  static const InstructionSet* const sets[] = {&baseline::kInstructionSet, nullptr};
  return sets;
#endif
}

}  // namespace gradgate
