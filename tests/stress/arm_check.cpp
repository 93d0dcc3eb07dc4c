// For each dtype, prints the norm of a million ones: as they are, halved, and clamped to a quarter.
#include <cstdio>
#include <vector>

#include "table.h"

using namespace gradgate;

template <class T>
void check(DType dtype, T one) {
  std::vector<T> ones(1000000, one);
  Buffer buffer{reinterpret_cast<char*>(ones.data()), int64_t(ones.size()), dtype, false};
  Table table{{buffer}, *supported_instruction_sets(), {2, 0}};
  auto print = [&] {
    Norm norm = table.joint(2);
    std::printf("%.9g\n", norm.scale * norm.ratio);
  };
  const double half = 0.5, lower = 0, upper = 0.25;
  print();
  table.scale(&half);
  print();
  table.clamp(&lower, &upper);
  print();
}

int main() {
  check<uint16_t>(kFloat16, 0x3c00);
  check<uint16_t>(kBFloat16, 0x3f80);
  check(kFloat32, 1.0f);
  check(kFloat64, 1.0);
}
