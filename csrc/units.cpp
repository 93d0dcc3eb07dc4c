// Norms and factors for each output unit of a tensor. One thread takes the whole of a unit.
#include <algorithm>

#include "table.h"

namespace gradgate {
namespace {

// Units narrower than this are swept side by side, row after row, and not one at a time.
constexpr int64_t kNarrow = 64;
// The numbers of one row that such a task covers: a few pages, whose sums fit the first cache.
constexpr int64_t kStrip = 1024;

// Neighbouring units of one buffer.
struct Strip {
  const Buffer* buffer;
  Units all;
  int64_t first;   // within the buffer
  int64_t count;
  int64_t offset;  // of `first`, within the units of all buffers

  int64_t rows() const { return buffer->length / (all.count * all.width); }
  bool narrow() const { return all.width < kNarrow; }
  char* at(int64_t row, int64_t unit) const {
    return buffer->at((row * all.count + first + unit) * all.width);
  }
};

template <class Body>
void each_strip(const Table& table, const Units* units, Body body) {
  std::vector<Strip> strips;
  int64_t offset = 0, bytes = 0;
  for (const Buffer& buffer : table.buffers) {
    Units all = *units++;
    if (all.count > 0 && buffer.length > 0) {
      int64_t step =
          std::max({kChunk / (buffer.length / all.count), kStrip / all.width, int64_t(1)});
      for (int64_t first = 0; first < all.count; first += step) {
        strips.push_back({&buffer, all, first, std::min(step, all.count - first), offset + first});
      }
      bytes += buffer.bytes();
    }
    offset += all.count;
  }
  table.team.run(strips.size(), bytes, [&](int64_t i) { body(strips[i]); });
}

Norm measure_unit(const Kernels& kernels, const Strip& strip, int64_t unit,
                  std::vector<Norm>& parts) {
  parts.clear();
  int size = kItemSize[strip.buffer->dtype];
  for (int64_t row = 0; row < strip.rows(); ++row) {
    for (int64_t start = 0; start < strip.all.width; start += kChunk) {
      int64_t length = std::min(kChunk, strip.all.width - start);
      parts.push_back(kernels.measure(strip.at(row, unit) + start * size, length, 2, false));
    }
  }
  return join(parts.data(), parts.size(), 2);
}

}  // namespace

void Table::measure_units(const Units* units, double* scales, double* ratios) const {
  each_strip(*this, units, [&](const Strip& strip) {
    const Kernels& run = kernels(*strip.buffer);
    const int64_t width = strip.all.width;
    std::vector<double> sums(strip.narrow() ? strip.count * width : 0);
    for (int64_t row = 0; strip.narrow() && row < strip.rows(); ++row) {
      run.add_squares(strip.at(row, 0), sums.size(), sums.data());
    }
    // Only the squares of doubles can underflow, so elsewhere a sum of 0 is a true 0.
    const double least = strip.buffer->dtype == kFloat64 ? kLeastSafeSum : 0;
    std::vector<Norm> parts;
    for (int64_t unit = 0; unit < strip.count; ++unit) {
      double sum = 0;
      for (int64_t i = 0; strip.narrow() && i < width; ++i) sum += sums[unit * width + i];
      bool summed = strip.narrow() && sum >= least && sum < INFINITY;
      Norm norm = summed ? Norm{std::sqrt(sum), 1} : measure_unit(run, strip, unit, parts);
      scales[strip.offset + unit] = norm.scale;
      ratios[strip.offset + unit] = norm.ratio;
    }
  });
}

void Table::scale_units(const Units* units, const double* factors) const {
  each_strip(*this, units, [&](const Strip& strip) {
    const Kernels& run = kernels(*strip.buffer);
    const int64_t width = strip.all.width;
    const double* unit_factors = factors + strip.offset;
    auto is_one = [](double factor) { return factor == 1; };
    if (std::all_of(unit_factors, unit_factors + strip.count, is_one)) return;
    std::vector<double> spread(strip.narrow() ? strip.count * width : 0);
    for (size_t i = 0; i < spread.size(); ++i) spread[i] = unit_factors[i / width];
    for (int64_t row = 0; row < strip.rows(); ++row) {
      if (strip.narrow()) {
        run.scale_each(strip.at(row, 0), spread.size(), spread.data());
        continue;
      }
      for (int64_t unit = 0; unit < strip.count; ++unit) {
        if (unit_factors[unit] != 1) run.scale(strip.at(row, unit), width, unit_factors[unit]);
      }
    }
  });
}

}  // namespace gradgate
