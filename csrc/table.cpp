#include "table.h"

#include <algorithm>
#include <numeric>

namespace gradgate {
namespace {

bool bounded(double lower, double upper) { return lower > -INFINITY || upper < INFINITY; }

std::vector<Norm> measure_chunks(const Table& table, double ord) {
  std::vector<Chunk> work = table.chunks([](int64_t) { return true; });
  std::vector<Norm> parts(work.size());
  table.each(work, [&](size_t index, const Chunk& chunk) {
    const Buffer& buffer = table.buffers[chunk.tensor];
    parts[index] =
        table.kernels(buffer).measure(buffer.at(chunk.start), chunk.length, ord, buffer.complex);
  });
  return parts;
}

}  // namespace

Norm join(const Norm* parts, int64_t count, double ord) {
  if (count == 1) return parts[0];
  double scale = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (std::isnan(parts[i].scale)) return parts[i];
    scale = std::max(scale, parts[i].scale);
  }
  if (scale == 0 || std::isinf(scale)) return {scale, 1};
  auto size = [&](int64_t i) { return parts[i].scale / scale * parts[i].ratio; };
  double greatest = 0;
  for (int64_t i = 0; i < count; ++i) greatest = std::max(greatest, size(i));
  if (std::isinf(ord) || std::isinf(greatest)) return {scale, greatest};
  long double total = 0;
  for (int64_t i = 0; i < count; ++i) {
    double part = size(i) / greatest;
    total += ord == 2 ? part * part : std::pow(part, ord);
  }
  return {scale, greatest * std::pow(double(total), 1 / ord)};
}

void Table::measure(double ord, double* scales, double* ratios) const {
  std::vector<Norm> parts = measure_chunks(*this, ord);
  join_chunks(parts.data(), ord, scales, ratios);
}

void Table::join_chunks(const Norm* first, double ord, double* scales, double* ratios) const {
  for (size_t i = 0; i < buffers.size(); ++i) {
    int64_t count = (buffers[i].length + kChunk - 1) / kChunk;
    Norm norm = join(first, count, ord);
    scales[i] = norm.scale;
    ratios[i] = norm.ratio;
    first += count;
  }
}

Norm Table::joint(double ord) const {
  std::vector<Norm> parts = measure_chunks(*this, ord);
  return join(parts.data(), parts.size(), ord);
}

bool Table::disjoint() const {
  // A radix sort by address: a comparison sort's mispredicted branches would cost as much as
  // measuring small tensors does.
  using Range = std::pair<uintptr_t, uintptr_t>;
  std::vector<Range> ranges, sorted;
  ranges.reserve(buffers.size());
  uintptr_t differing = 0;
  for (const Buffer& buffer : buffers) {
    uintptr_t start = reinterpret_cast<uintptr_t>(buffer.data);
    if (buffer.length > 0) ranges.push_back({start, start + buffer.bytes()});
    if (buffer.length > 0) differing |= start ^ ranges[0].first;
  }
  sorted.resize(ranges.size());
  for (int shift = 0; shift < int(8 * sizeof differing) && differing >> shift; shift += 8) {
    while (!(differing >> shift & 1)) ++shift;
    size_t places[257] = {};  // where each of a byte's 256 values starts in `sorted`
    for (Range range : ranges) ++places[(range.first >> shift & 255) + 1];
    std::partial_sum(places, places + 256, places);
    for (Range range : ranges) sorted[places[range.first >> shift & 255]++] = range;
    ranges.swap(sorted);
  }
  auto meet = [](Range first, Range next) { return first.second > next.first; };
  return std::adjacent_find(ranges.begin(), ranges.end(), meet) == ranges.end();
}

void Table::scale(const double* factors) const {
  std::vector<Chunk> work = chunks([&](int64_t i) { return factors[i] != 1; });
  each(work, [&](size_t, const Chunk& chunk) {
    const Buffer& buffer = buffers[chunk.tensor];
    kernels(buffer).scale(buffer.at(chunk.start), chunk.length, factors[chunk.tensor]);
  }, /*backwards=*/true);
}

void Table::exceeds(const double* lower, const double* upper, bool* result) const {
  std::vector<Chunk> work = chunks([&](int64_t i) { return bounded(lower[i], upper[i]); });
  std::vector<char> found(work.size());
  each(work, [&](size_t index, const Chunk& chunk) {
    const Buffer& buffer = buffers[chunk.tensor];
    found[index] = kernels(buffer).exceeds(buffer.at(chunk.start), chunk.length,
                                           lower[chunk.tensor], upper[chunk.tensor]);
  });
  std::fill_n(result, buffers.size(), false);
  for (size_t i = 0; i < work.size(); ++i) result[work[i].tensor] |= found[i];
}

void Table::clamp(const double* lower, const double* upper) const {
  auto wanted = [&](int64_t i) { return bounded(lower[i], upper[i]); };
  each(chunks(wanted), [&](size_t, const Chunk& chunk) {
    const Buffer& buffer = buffers[chunk.tensor];
    kernels(buffer).clamp(buffer.at(chunk.start), chunk.length, lower[chunk.tensor],
                          upper[chunk.tensor]);
  });
}

}  // namespace gradgate
