#include "describe.h"

#include <cstring>

namespace gradgate {

// The parts of DLPack's ABI (version 1) that are read here.
struct DlTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null for row-major
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  void* earlier_version;
  void* unused[3];
  int (*view)(void* object, DlTensor* out);
};

namespace {

// DLPack's codes for a device and for the kinds of number.
constexpr int kCpu = 1;
constexpr int kFloat = 2, kBFloat = 4, kComplex = 5;
constexpr int kMaxAxes = 64;
// Multipliers of the layout's hash: 2^64 over the golden ratio, and a prime above kMaxAxes.
constexpr uint64_t kShapeHash = 0x9e3779b97f4a7c15, kOrderHash = 67;

std::optional<Description> from_dlpack(const DlTensor& tensor, int64_t axis) {
  if (tensor.device_type != kCpu || tensor.lanes != 1 || tensor.ndim > kMaxAxes) return {};
  Description result;
  Buffer& buffer = result.buffer;
  buffer.complex = tensor.code == kComplex;
  const int parts = buffer.complex ? 2 : 1, bits = tensor.bits / parts;
  if (tensor.code == kBFloat && bits == 16) {
    buffer.dtype = kBFloat16;
  } else if ((tensor.code == kFloat || buffer.complex) &&
             (bits == 16 || bits == 32 || bits == 64)) {
    buffer.dtype = bits == 16 ? kFloat16 : bits == 32 ? kFloat32 : kFloat64;
  } else {
    return {};
  }

  int64_t strides[kMaxAxes], size = 1;
  bool row_major = true;
  for (int i = tensor.ndim - 1; i >= 0; --i) {
    strides[i] = tensor.strides ? tensor.strides[i] : size;
    row_major &= tensor.shape[i] == 1 || strides[i] == size;
    size *= tensor.shape[i];
    result.layout = (result.layout + tensor.shape[i]) * kShapeHash;
  }
  if (!row_major && size > 0) {
    // Dense in another order, if some axis starts where all the faster ones end, and so on.
    for (int64_t covered = 1; covered < size;) {
      int i = 0;
      while (i < tensor.ndim && (tensor.shape[i] == 1 || strides[i] != covered)) ++i;
      if (i == tensor.ndim) return {};
      covered *= tensor.shape[i];
      result.layout = result.layout * kOrderHash + i + 1;
    }
  }
  if (size > 0 && !tensor.data) return {};
  buffer.data = size > 0 ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  buffer.length = size * parts;

  if (axis == kNoUnits || size == 0) return result;
  if (axis != kOneUnit && (axis < 0 || axis >= tensor.ndim)) return {};
  bool whole = axis == kOneUnit || tensor.shape[axis] == 1;
  result.units = whole ? Units{1, buffer.length} : Units{tensor.shape[axis], strides[axis] * parts};
  return result;
}

std::optional<Description> from_buffer(PyObject* object, int64_t axis) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS) != 0) return {};
  // "=" marks an unaligned array; any other mark is a foreign byte order.
  const char* format = view.format + (view.format[0] == '=');
  const bool complex = format[0] == 'Z';
  format += complex;
  bool usable = format[0] && !format[1] && std::strchr("efd", format[0]) && view.ndim <= kMaxAxes;
  int64_t shape[kMaxAxes], strides[kMaxAxes];
  for (int i = 0; usable && i < view.ndim; ++i) {
    shape[i] = view.shape[i];
    strides[i] = view.strides[i] / view.itemsize;
    usable = view.strides[i] % view.itemsize == 0;
  }
  DlTensor tensor{view.buf, kCpu, 0, view.ndim, uint8_t(complex ? kComplex : kFloat),
                  uint8_t(view.itemsize * 8), 1, shape, strides, 0};
  PyBuffer_Release(&view);
  return usable ? from_dlpack(tensor, axis) : std::nullopt;
}

const ExchangeApi* exchange_api(PyTypeObject* type) {
  PyObject* capsule = PyObject_GetAttrString((PyObject*)type, "__dlpack_c_exchange_api__");
  void* pointer = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr;
  Py_XDECREF(capsule);
  PyErr_Clear();
  auto* api = static_cast<const ExchangeApi*>(pointer);
  return api && api->major == 1 && api->view ? api : nullptr;
}

}  // namespace

std::optional<Description> Describer::operator()(PyObject* object, int64_t axis) {
  if (object == Py_None) return Description{};
  if (Py_TYPE(object) != last_type_) {
    last_type_ = Py_TYPE(object);
    trusted_ = PySequence_Contains(types_, (PyObject*)last_type_) == 1;
    exchange_ = trusted_ ? exchange_api(last_type_) : nullptr;
  }
  std::optional<Description> result;
  if (exchange_) {
    DlTensor tensor;
    if (exchange_->view(object, &tensor) == 0) result = from_dlpack(tensor, axis);
  } else if (PyCapsule_CheckExact(object)) {
    // The capsule stays unconsumed, so it keeps its memory alive and frees it in the end.
    auto* tensor = static_cast<const DlTensor*>(PyCapsule_GetPointer(object, "dltensor"));
    if (tensor) result = from_dlpack(*tensor, axis);
  } else if (trusted_) {
    result = from_buffer(object, axis);
  }
  if (!result) PyErr_Clear();
  return result;
}

}  // namespace gradgate
