#include "team.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdio>
#include <cstring>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace gradgate {
namespace {

// The least memory that repays waking one of OpenMP's threads, and starting one of our own.
constexpr int64_t kBytesPerPooledThread = 128 << 10;
constexpr int64_t kBytesPerNewThread = 2 << 20;

// Whether this process was forked before this library was loaded: PF_FORKNOEXEC, in field 9.
bool born_of_fork() {
  char line[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* after_name = std::strrchr(line, ')');
  unsigned flags = 0;
  if (after_name) std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & 0x40;
}

// GNU OpenMP waits for ever, in a forked child, for threads that only the parent has.
bool forked = [] {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif
  return born_of_fork();
}();

struct Region {
  int64_t tasks;
  const std::function<void(int64_t)>& task;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  static void work(void* self) {
    Region& region = *static_cast<Region*>(self);
    // Flush-to-zero is set thread by thread, and the result must not depend on who took a task.
    std::fenv_t found;
    std::fegetenv(&found);
    std::fesetenv(FE_DFL_ENV);
    try {
      for (int64_t i; (i = region.next++) < region.tasks;) region.task(i);
    } catch (...) {
      if (!region.failed.exchange(true)) region.error = std::current_exception();
    }
    std::fesetenv(&found);
  }
};

// Threads that end with the call leave nothing for a fork to break.
void run_on_new_threads(Region& region, int64_t count) {
  std::vector<std::thread> helpers;
  helpers.reserve(count);
  try {
    while (int64_t(helpers.size()) < count - 1) helpers.emplace_back(Region::work, &region);
  } catch (const std::system_error&) {
    // No more threads to be had: those that we have do all the work.
  }
  Region::work(&region);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void Team::run(int64_t tasks, int64_t bytes, const std::function<void(int64_t)>& task) const {
  Region region{tasks, task};
  bool pooled = openmp && !forked;
  int64_t worthwhile = bytes / (pooled ? kBytesPerPooledThread : kBytesPerNewThread);
  int64_t count = std::min({int64_t(threads), tasks, worthwhile});
  if (count <= 1) {
    Region::work(&region);
  } else if (pooled) {
    // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    reinterpret_cast<Parallel>(openmp)(Region::work, &region, threads, 0);
  } else {
    run_on_new_threads(region, count);
  }
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace gradgate
