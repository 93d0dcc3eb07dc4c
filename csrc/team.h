// One parallel region over numbered tasks.
#pragma once

#include <cstdint>
#include <functional>

namespace gradgate {

struct Team {
  int threads = 1;
  // The address of GOMP_parallel in the framework's OpenMP runtime, or 0. Its workers spin for a
  // while after each operator, so threads of our own would compete with them for the cores.
  uintptr_t openmp = 0;

  // Call task(0) … task(tasks − 1), in any order. `bytes` is the memory that they touch, which
  // decides how many threads are worth starting. `backwards` suits a pass that follows another:
  // what was read last is the likeliest to be in the cache still.
  void run(int64_t tasks, int64_t bytes, const std::function<void(int64_t)>& task,
           bool backwards = false) const;
};

}  // namespace gradgate
