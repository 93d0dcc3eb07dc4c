// The Python binding. Vectors come and go as NumPy arrays that the caller allocates.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "describe.h"
#include "table.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace gradgate {
namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using In = Vector<const double>;
using Out = Vector<double>;
using Axes = std::vector<std::optional<int64_t>>;

template <class T>
T* sized(const Vector<T>& vector, size_t length) {
  if (vector.shape(0) != length) throw nb::value_error("a vector has the wrong length");
  return vector.data();
}

const InstructionSet* instruction_set(const char* name) {
  for (auto* isa = supported_instruction_sets(); *isa; ++isa) {
    if (std::strcmp((*isa)->name, name) == 0) return *isa;
  }
  throw nb::value_error("this processor lacks the instruction set");
}

struct PyTable : Table {
  nb::tuple objects;  // keeps the memory alive
  nb::tuple types;
  std::vector<int64_t> rejected;

  PyTable(nb::handle tensors, nb::tuple trusted, const char* name, int threads, uintptr_t openmp)
      : Table{{}, instruction_set(name), {threads, openmp}}, objects(tensors), types(trusted) {
    Describer describe(types.ptr());
    buffers.reserve(objects.size());
    for (nb::handle object : objects) {
      auto description = describe(object.ptr());
      if (!description) rejected.push_back(buffers.size());
      buffers.push_back(description ? description->buffer : Buffer{});
    }
  }

  template <class T>
  T* each_tensor(const Vector<T>& vector) const {
    return sized(vector, buffers.size());
  }

  // An axis of None leaves a tensor out, and a negative one makes it a single unit.
  std::vector<Units> units(const Axes& axes, size_t& total) const {
    if (axes.size() != buffers.size()) throw nb::value_error("one axis is needed for each tensor");
    Describer describe(types.ptr());
    std::vector<Units> result;
    total = 0;
    for (size_t i = 0; i < axes.size(); ++i) {
      auto description = describe(objects[i].ptr(), !axes[i] ? kNoUnits : *axes[i] < 0 ? kOneUnit : *axes[i]);
      if (!description || description->buffer.length != buffers[i].length) {
        throw nb::value_error("a tensor has no such axis");
      }
      result.push_back(description->units);
      total += description->units.count;
    }
    return result;
  }
};

// Run `work` with the GIL released.
template <class Work>
void unlocked(Work work) {
  nb::gil_scoped_release release;
  work();
}

}  // namespace
}  // namespace gradgate

NB_MODULE(_native, module) {
  using namespace gradgate;

  module.def("instruction_sets", [] {
    nb::list names;
    for (auto* isa = supported_instruction_sets(); *isa; ++isa) names.append((*isa)->name);
    return names;
  });

  nb::class_<PyTable>(module, "Table")
      .def(nb::init<nb::handle, nb::tuple, const char*, int, uintptr_t>())
      .def_ro("rejected", &PyTable::rejected)
      .def("spans", [](const PyTable& table, Vector<uint64_t> starts, Vector<uint64_t> ends) {
        uint64_t *start = table.each_tensor(starts), *end = table.each_tensor(ends);
        for (const Buffer& buffer : table.buffers) {
          *start = reinterpret_cast<uintptr_t>(buffer.data);
          *end++ = *start++ + buffer.bytes();
        }
      }, "starts"_a.noconvert(), "ends"_a.noconvert())
      .def("measure", [](const PyTable& table, double ord, Out scales, Out ratios) {
        unlocked([&] { table.measure(ord, table.each_tensor(scales), table.each_tensor(ratios)); });
      }, "ord"_a, "scales"_a.noconvert(), "ratios"_a.noconvert())
      .def("scale", [](const PyTable& table, In factors) {
        unlocked([&] { table.scale(table.each_tensor(factors)); });
      })
      .def("exceeds", [](const PyTable& table, In lower, In upper, Vector<bool> result) {
        unlocked([&] {
          table.exceeds(table.each_tensor(lower), table.each_tensor(upper), table.each_tensor(result));
        });
      }, "lower"_a, "upper"_a, "result"_a.noconvert())
      .def("clamp", [](const PyTable& table, In lower, In upper) {
        unlocked([&] { table.clamp(table.each_tensor(lower), table.each_tensor(upper)); });
      })
      .def("count_units", [](const PyTable& table, const Axes& axes) {
        size_t total;
        table.units(axes, total);
        return total;
      })
      .def("measure_units", [](const PyTable& table, const Axes& axes, Out scales, Out ratios) {
        size_t total;
        std::vector<Units> units = table.units(axes, total);
        unlocked([&] { table.measure_units(units.data(), sized(scales, total), sized(ratios, total)); });
      }, "axes"_a, "scales"_a.noconvert(), "ratios"_a.noconvert())
      .def("scale_units", [](const PyTable& table, const Axes& axes, In factors) {
        size_t total;
        std::vector<Units> units = table.units(axes, total);
        unlocked([&] { table.scale_units(units.data(), sized(factors, total)); });
      });
}
