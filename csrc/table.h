// A list of dense buffers, and the operations that sweep all of them in one parallel region.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "kernels.h"
#include "team.h"

namespace gradgate {

// Memory with no gaps, whatever the order of the tensor's axes.
struct Buffer {
  char* data = nullptr;
  int64_t length = 0;  // in real numbers: twice the elements, if complex
  DType dtype = kFloat32;
  bool complex = false;

  int64_t bytes() const { return length * kItemSize[dtype]; }
  char* at(int64_t index) const { return data + index * kItemSize[dtype]; }
};

// A buffer seen as [rows, count, width] real numbers: unit u is [:, u, :].
struct Units {
  int64_t count;
  int64_t width;
};

// Work is cut at fixed places, so any number of threads gives the same bits.
constexpr int64_t kChunk = 1 << 16;

struct Chunk {
  int64_t tensor;
  int64_t start;
  int64_t length;
};

// The norm of several runs together, given the norm of each.
Norm join(const Norm* parts, int64_t count, double ord);

// Arguments and results hold one number for each buffer, or for each unit of all buffers.
struct Table {
  std::vector<Buffer> buffers;
  const InstructionSet* isa = nullptr;
  Team team;

  // Whether no two buffers share memory.
  bool disjoint() const;
  // The norm of all buffers together.
  Norm joint(double ord) const;

  void measure(double ord, double* scales, double* ratios) const;
  void scale(const double* factors) const;
  void exceeds(const double* lower, const double* upper, bool* result) const;
  void clamp(const double* lower, const double* upper) const;
  void measure_units(const Units* units, double* scales, double* ratios) const;
  void scale_units(const Units* units, const double* factors) const;

  // Each buffer's norm, from those of all its chunks.
  void join_chunks(const Norm* first, double ord, double* scales, double* ratios) const;

  const Kernels& kernels(const Buffer& buffer) const { return isa->of[buffer.dtype]; }

  // The chunks of the buffers for which wanted(index) holds, in order.
  template <class Wanted>
  std::vector<Chunk> chunks(Wanted wanted) const {
    std::vector<Chunk> result;
    result.reserve(buffers.size());
    for (int64_t i = 0; i < int64_t(buffers.size()); ++i) {
      int64_t length = wanted(i) ? buffers[i].length : 0;
      for (int64_t start = 0; start < length; start += kChunk) {
        result.push_back({i, start, length - start < kChunk ? length - start : kChunk});
      }
    }
    return result;
  }

  // Call body(index, chunk) for each chunk. Small neighbours make one task.
  template <class Body>
  void each(const std::vector<Chunk>& chunks, Body body, bool backwards = false) const {
    std::vector<size_t> cuts{0};
    int64_t bytes = 0, gathered = 0;
    for (size_t i = 0; i < chunks.size(); ++i) {
      bytes += chunks[i].length * kItemSize[buffers[chunks[i].tensor].dtype];
      gathered += chunks[i].length;
      if (gathered >= kChunk / 2 || i + 1 == chunks.size()) {
        cuts.push_back(i + 1);
        gathered = 0;
      }
    }
    team.run(cuts.size() - 1, bytes, [&](int64_t task) {
      for (size_t i = cuts[task]; i < cuts[task + 1]; ++i) body(i, chunks[i]);
    }, backwards);
  }
};

}  // namespace gradgate
