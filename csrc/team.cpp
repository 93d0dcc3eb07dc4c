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
bool started_by_fork() {
  char line[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* after_name = std::strrchr(line, ')');
  unsigned flags = 0;
  if (after_name) std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  constexpr unsigned kForkedWithoutExec = 0x40;
  return flags & kForkedWithoutExec;
}

// GNU OpenMP waits for ever, in a forked child, for threads that only the parent has.
bool forked = [] {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif
  return started_by_fork();
}();

// A thread starts on the same share in every pass, as that memory is in its own cache. Once it is
// through, it helps with the others'.
struct alignas(64) Share {
  std::atomic<int64_t> taken{0};
};

struct Region {
  int64_t tasks;
  bool backwards;
  const std::function<void(int64_t)>& task;
  std::vector<Share> shares;
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  int64_t first_share() const {
    static std::atomic<int64_t> helpers{0};
    if (std::this_thread::get_id() == caller) return 0;
    thread_local const int64_t worker = helpers++;
    return 1 + worker % (shares.size() - 1);
  }

  void finish(int64_t share) {
    const int64_t count = shares.size();
    const int64_t first = tasks * share / count, end = tasks * (share + 1) / count;
    for (int64_t i; (i = shares[share].taken++) < end - first;) {
      task(backwards ? end - 1 - i : first + i);
    }
  }

  static void work(void* self) {
    Region& region = *static_cast<Region*>(self);
    // Flush-to-zero is set thread by thread, and the result must not depend on who took a task.
    std::fenv_t found;
    std::fegetenv(&found);
    std::fesetenv(FE_DFL_ENV);
    try {
      const int64_t count = region.shares.size(), first_share = region.first_share();
      for (int64_t i = 0; i < count; ++i) region.finish((first_share + i) % count);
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

void Team::run(int64_t tasks, int64_t bytes, const std::function<void(int64_t)>& task,
               bool backwards) const {
  bool pooled = openmp && !forked;
  int64_t worthwhile = bytes / (pooled ? kBytesPerPooledThread : kBytesPerNewThread);
  int64_t count = std::min({int64_t(threads), tasks, worthwhile});
  Region region{tasks, backwards, task, std::vector<Share>(std::max<int64_t>(count, 1))};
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
