// From a Python object to an address, a length and a dtype, through DLPack or the buffer protocol.
#pragma once

#include <Python.h>

#include <cstring>
#include <optional>

#include "table.h"

namespace gradgate {

struct Description {
  Buffer buffer;
  // Tensors of one size with equal keys have one shape, and hold their elements in the same order.
  uint64_t layout = 0;
  Units units{0, 0};

  bool like(const Description& other) const {
    return buffer.dtype == other.buffer.dtype && buffer.length == other.buffer.length &&
           layout == other.layout;
  }
};

// Values of `axis` besides those of the tensor.
constexpr int64_t kNoUnits = INT64_MIN;
constexpr int64_t kOneUnit = INT64_MAX;

class Describer {
 public:
  // `types` is a tuple of the exact types whose memory may be used. A subclass may mean something
  // else by its memory, or have none.
  explicit Describer(PyObject* types) : types_(types) {}

  // Nothing, unless `object` is None (an empty buffer) or a dense float tensor in CPU memory.
  std::optional<Description> operator()(PyObject* object, int64_t axis = kNoUnits);

  // Ask the cache for what describing a later item of `tuple` will read, which saves a quarter of
  // the time when none of it is there, as after a backward pass. An extension type's first field
  // tends to point at its native object, and a wrong guess is harmless.
  static void prefetch_after(PyObject* tuple, Py_ssize_t index) {
    constexpr int kItemsAhead = 4, kCacheLines = 4;
    if (index + kItemsAhead >= PyTuple_GET_SIZE(tuple)) return;
    if (index + 2 * kItemsAhead < PyTuple_GET_SIZE(tuple)) {
      __builtin_prefetch(PyTuple_GET_ITEM(tuple, index + 2 * kItemsAhead));
    }
    PyObject* object = PyTuple_GET_ITEM(tuple, index + kItemsAhead);
    uintptr_t native;
    if (size_t(Py_TYPE(object)->tp_basicsize) < sizeof(PyObject) + sizeof native) return;
    std::memcpy(&native, object + 1, sizeof native);
    for (int line = 0; line < kCacheLines; ++line) {
      __builtin_prefetch(reinterpret_cast<void*>(native + 64 * line));
    }
  }

 private:
  PyObject* types_;
  PyTypeObject* last_type_ = nullptr;
  bool trusted_ = false;
  const struct ExchangeApi* exchange_ = nullptr;
};

}  // namespace gradgate
