// What the files of the Python binding share. Vectors come and go as NumPy arrays that the caller
// allocates.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "kernels.h"

namespace gradgate {

namespace nb = nanobind;
using namespace nb::literals;

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using In = Vector<const double>;
using Out = Vector<double>;

template <class T>
T* sized(const Vector<T>& vector, size_t length) {
  if (vector.shape(0) != length) throw nb::value_error("a vector has the wrong length");
  return vector.data();
}

inline const InstructionSet* instruction_set(const char* name) {
  for (auto* isa = supported_instruction_sets(); *isa; ++isa) {
    if (std::strcmp((*isa)->name, name) == 0) return *isa;
  }
  throw nb::value_error("this processor lacks the instruction set");
}

// Run `work` with the GIL released.
template <class Work>
void unlocked(Work work) {
  nb::gil_scoped_release release;
  work();
}

void bind_steps(nb::module_& module);

}  // namespace gradgate
