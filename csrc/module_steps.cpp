// The Python binding of the optimizers' steps.
#include "binding.h"
#include "describe.h"
#include "steps.h"

namespace gradgate {
namespace {

using Columns = std::vector<nb::handle>;

// A parameter is rejected, and counts as empty, unless its tensors are real, dense and alike.
struct PySteps : Steps {
  std::vector<nb::tuple> kept;  // keeps the memory alive
  std::vector<int64_t> rejected;
  size_t moments;

  PySteps(nb::handle tensors, nb::handle grads, const Columns& moment_columns,
          nb::handle compensations, nb::handle counts, nb::tuple types, const char* isa,
          int threads, uintptr_t openmp)
      : Steps{{{}, instruction_set(isa), {threads, openmp}}, {}}, moments(moment_columns.size()) {
    if (moments > kMaxMoments) throw nb::value_error("too many moments");
    rows.resize(nb::len(tensors));
    std::vector<Description> described(rows.size());
    std::vector<char> usable(rows.size(), true);
    Describer describe(types.ptr());

    // Column by column, since a Describer is quickest while the type stays the same.
    auto read = [&](nb::handle column, bool optional, auto take) {
      if (optional && column.is_none()) return;
      const nb::tuple& objects = kept.emplace_back(column);
      if (objects.size() != rows.size()) throw nb::value_error("a column has the wrong length");
      for (size_t i = 0; i < rows.size(); ++i) {
        Describer::prefetch_after(objects.ptr(), i);
        PyObject* object = PyTuple_GET_ITEM(objects.ptr(), i);
        if (!usable[i] || (optional && object == Py_None)) continue;
        auto found = describe(object);
        usable[i] = found && object != Py_None && !found->buffer.complex && take(i, *found);
      }
    };
    auto read_like_weights = [&](nb::handle column, bool optional, auto place) {
      read(column, optional, [&](size_t i, const Description& found) {
        place(rows[i]) = found.buffer.data;
        return found.like(described[i]);
      });
    };
    read(tensors, false, [&](size_t i, const Description& found) {
      described[i] = found;
      return true;
    });
    read_like_weights(grads, false, [](Row& row) -> char*& { return row.grad; });
    for (size_t k = 0; k < moments; ++k) {
      read_like_weights(moment_columns[k], false,
                        [k](Row& row) -> char*& { return row.moments[k]; });
    }
    read_like_weights(compensations, true, [](Row& row) -> char*& { return row.compensation; });
    read(counts, true, [&](size_t i, const Description& found) {
      rows[i].count = reinterpret_cast<float*>(found.buffer.data);
      return found.buffer.dtype == kFloat32 && found.buffer.length == 1;
    });

    weights.buffers.reserve(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      weights.buffers.push_back(usable[i] ? described[i].buffer : Buffer{});
      if (usable[i]) continue;
      rows[i] = {};
      rejected.push_back(i);
    }
  }

  template <class Formula>
  const Formula& checked(const Formula& formula) const {
    if (moments_of(formula) != moments) throw nb::value_error("the formula needs other moments");
    return formula;
  }
};

template <class Formula>
void bind_formula(nb::class_<PySteps>& steps) {
  steps.def("measure", [](const PySteps& self, const Formula& formula, In factors, Out scales,
                          Out ratios) {
    const size_t count = self.rows.size();
    unlocked([&] {
      self.measure(self.checked(formula), sized(factors, count), sized(scales, 2 * count),
                   sized(ratios, 2 * count));
    });
  }, "formula"_a, "factors"_a, "scales"_a.noconvert(), "ratios"_a.noconvert());
  steps.def("step", [](const PySteps& self, const Formula& formula, In factors, In rates) {
    const size_t count = self.rows.size();
    unlocked([&] { self.step(self.checked(formula), sized(factors, count), sized(rates, count)); });
  });
}

}  // namespace

void bind_steps(nb::module_& module) {
  nb::class_<Momentum>(module, "Momentum").def(nb::init<double, double, double, bool>());
  nb::class_<Adaptive>(module, "Adaptive")
      .def(nb::init<double, double, double, double, bool, bool>());

  nb::class_<PySteps> steps(module, "Steps");
  steps.def(nb::init<nb::handle, nb::handle, const Columns&, nb::handle, nb::handle, nb::tuple,
                     const char*, int, uintptr_t>(),
            "weights"_a, "grads"_a, "moments"_a, "compensations"_a.none(), "counts"_a.none(),
            "types"_a, "isa"_a, "threads"_a, "openmp"_a);
  steps.def_ro("rejected", &PySteps::rejected);
  bind_formula<Momentum>(steps);
  bind_formula<Adaptive>(steps);
}

}  // namespace gradgate
