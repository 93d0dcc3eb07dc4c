#include "steps.h"

#include <algorithm>

namespace gradgate {
namespace {

// Directions are measured in pieces that stay in the cache, and are never kept.
constexpr int64_t kPiece = 8192;

const auto* kernels_of(const Table& table, const Momentum&) { return table.isa->steps->momentum; }
const auto* kernels_of(const Table& table, const Adaptive&) { return table.isa->steps->adaptive; }

Run run_of(const Steps& steps, const Chunk& chunk, const double* factors) {
  const Buffer& weights = steps.weights.buffers[chunk.tensor];
  const Row& row = steps.rows[chunk.tensor];
  auto at = [&](char* data) { return data ? data + chunk.start * kItemSize[weights.dtype] : data; };
  return {chunk.length,
          at(weights.data),
          at(row.grad),
          {at(row.moments[0]), at(row.moments[1]), at(row.moments[2])},
          at(row.compensation),
          row.count ? *row.count : 0,
          factors[chunk.tensor]};
}

}  // namespace

template <class Formula>
void Steps::measure(const Formula& formula, const double* factors, double* scales,
                    double* ratios) const {
  std::vector<Chunk> work = weights.chunks([](int64_t) { return true; });
  std::vector<Norm> of_weights(work.size()), of_directions(work.size());
  weights.each(work, [&](size_t index, const Chunk& chunk) {
    const DType dtype = weights.buffers[chunk.tensor].dtype;
    const Kernels& stored = weights.isa->of[dtype];
    const Kernels& wide = weights.isa->of[std::max(dtype, kFloat32)];
    alignas(64) char direction[kPiece * sizeof(double)];
    Norm weight_norms[kChunk / kPiece], direction_norms[kChunk / kPiece];
    int64_t count = 0;
    for (int64_t done = 0; done < chunk.length; done += kPiece, ++count) {
      Chunk piece{chunk.tensor, chunk.start + done, std::min(kPiece, chunk.length - done)};
      Run run = run_of(*this, piece, factors);
      kernels_of(weights, formula)[dtype].direction(formula, run, direction);
      weight_norms[count] = stored.measure(run.weights, run.length, 2, false);
      direction_norms[count] = wide.measure(direction, run.length, 2, false);
    }
    of_weights[index] = join(weight_norms, count, 2);
    of_directions[index] = join(direction_norms, count, 2);
  });
  weights.join_chunks(of_weights.data(), 2, scales, ratios);
  weights.join_chunks(of_directions.data(), 2, scales + rows.size(), ratios + rows.size());
}

template <class Formula>
void Steps::step(const Formula& formula, const double* factors, const double* rates) const {
  Table table = weights;
  // Parameters that share their memory are stepped one after the other.
  if (!table.disjoint()) table.team.threads = 1;
  table.each(table.chunks([](int64_t) { return true; }), [&](size_t, const Chunk& chunk) {
    const auto& kernels = kernels_of(table, formula)[table.buffers[chunk.tensor].dtype];
    kernels.step(formula, run_of(*this, chunk, factors), rates[chunk.tensor]);
  });
  for (const Row& row : rows) {
    if (row.count) *row.count += 1;
  }
}

template void Steps::measure(const Momentum&, const double*, double*, double*) const;
template void Steps::measure(const Adaptive&, const double*, double*, double*) const;
template void Steps::step(const Momentum&, const double*, const double*) const;
template void Steps::step(const Adaptive&, const double*, const double*) const;

}  // namespace gradgate
