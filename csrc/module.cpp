// The Python binding.
#include "binding.h"
#include "describe.h"
#include "table.h"

namespace gradgate {
namespace {

using Axes = std::vector<std::optional<int64_t>>;

struct PyTable : Table {
  nb::tuple objects;  // keeps the memory alive
  nb::tuple types;
  std::vector<int64_t> rejected;

  PyTable(nb::handle tensors, nb::tuple trusted, const char* name, int threads, uintptr_t openmp)
      : Table{{}, instruction_set(name), {threads, openmp}}, objects(tensors), types(trusted) {
    Describer describe(types.ptr());
    buffers.reserve(objects.size());
    for (nb::handle object : objects) {
      Describer::prefetch_after(objects.ptr(), buffers.size());
      add(describe(object.ptr()));
    }
  }

  // The table of each owner's `attribute`, which is described while it is still in the cache.
  PyTable(nb::handle owners, nb::str attribute, nb::tuple trusted, const char* name, int threads,
          uintptr_t openmp)
      : Table{{}, instruction_set(name), {threads, openmp}}, types(trusted) {
    const nb::tuple listed(owners);
    const Py_ssize_t count = listed.size();
    objects = nb::steal<nb::tuple>(PyTuple_New(count));
    if (!objects.is_valid()) throw nb::python_error();
    Describer describe(types.ptr());
    buffers.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      Describer::prefetch_after(listed.ptr(), i);
      PyObject* object = PyObject_GetAttr(PyTuple_GET_ITEM(listed.ptr(), i), attribute.ptr());
      if (!object) throw nb::python_error();
      PyTuple_SET_ITEM(objects.ptr(), i, object);
      add(describe(object));
    }
  }

  void add(const std::optional<Description>& description) {
    if (!description) rejected.push_back(buffers.size());
    buffers.push_back(description ? description->buffer : Buffer{});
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
      PyObject* object = buffers[i].length ? objects[i].ptr() : Py_None;  // a rejected one is empty
      auto description = describe(object, !axes[i] ? kNoUnits : *axes[i] < 0 ? kOneUnit : *axes[i]);
      if (!description || description->buffer.length != buffers[i].length) {
        throw nb::value_error("a tensor has no such axis");
      }
      result.push_back(description->units);
      total += description->units.count;
    }
    return result;
  }
};

}  // namespace
}  // namespace gradgate

NB_MODULE(_native, module) {
  using namespace gradgate;
  nb::set_leak_warnings(false);  // a table may outlive the module

  bind_steps(module);

  module.def("instruction_sets", [] {
    nb::list names;
    for (auto* isa = supported_instruction_sets(); *isa; ++isa) names.append((*isa)->name);
    return names;
  });

  nb::class_<PyTable>(module, "Table")
      .def(nb::init<nb::handle, nb::tuple, const char*, int, uintptr_t>())
      .def(nb::init<nb::handle, nb::str, nb::tuple, const char*, int, uintptr_t>())
      .def("nonempty", [](const PyTable& table) {
        nb::list tensors;
        for (size_t i = 0; i < table.buffers.size(); ++i) {
          if (table.buffers[i].length) tensors.append(table.objects[i]);
        }
        return tensors;
      })
      .def_ro("rejected", &PyTable::rejected)
      .def("disjoint", &PyTable::disjoint)
      .def("has_float64", [](const PyTable& table) {
        return std::any_of(table.buffers.begin(), table.buffers.end(),
                           [](const Buffer& buffer) { return buffer.dtype == kFloat64; });
      })
      .def("joint", [](const PyTable& table, double ord) {
        Norm norm;
        unlocked([&] { norm = table.joint(ord); });
        return nb::make_tuple(norm.scale, norm.ratio);
      })
      .def("scale_all", [](const PyTable& table, double factor) {
        unlocked([&] { table.scale(std::vector<double>(table.buffers.size(), factor).data()); });
      })
      .def("measure", [](const PyTable& table, double ord, Out scales, Out ratios) {
        unlocked([&] { table.measure(ord, table.each_tensor(scales), table.each_tensor(ratios)); });
      }, "ord"_a, "scales"_a.noconvert(), "ratios"_a.noconvert())
      .def("scale", [](const PyTable& table, In factors) {
        unlocked([&] { table.scale(table.each_tensor(factors)); });
      })
      .def("exceeds", [](const PyTable& table, In lower, In upper, Vector<bool> result) {
        unlocked([&] {
          table.exceeds(table.each_tensor(lower), table.each_tensor(upper),
                        table.each_tensor(result));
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
        unlocked([&] {
          table.measure_units(units.data(), sized(scales, total), sized(ratios, total));
        });
      }, "axes"_a, "scales"_a.noconvert(), "ratios"_a.noconvert())
      .def("scale_units", [](const PyTable& table, const Axes& axes, In factors) {
        size_t total;
        std::vector<Units> units = table.units(axes, total);
        unlocked([&] { table.scale_units(units.data(), sized(factors, total)); });
      });
}
