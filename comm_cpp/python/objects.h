// Python's C interface, with errors as exceptions. pybind11's own accessors are too slow for work
// that is done for every module of every replica.
#pragma once

#include "bindings.h"

namespace gpucomm::python {

inline py::object owned(PyObject* result) {
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

inline py::object borrowed(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

inline bool is_instance(py::handle value, py::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

inline bool is_tensor(py::handle value) { return is_instance(value, THPVariableClass); }

inline const at::Tensor& tensor_of(py::handle value) { return THPVariable_Unpack(value.ptr()); }

inline void set_item(py::handle dict, py::handle key, py::handle value) {
  if (PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()) != 0) {
    throw py::error_already_set();
  }
}

// Null if the key is missing.
inline py::handle find_item(py::handle dict, py::handle key) {
  return PyDict_GetItem(dict.ptr(), key.ptr());
}

// An object's `__dict__`, without calling any `__getattr__` or `__setattr__` of its class.
inline py::dict attributes_of(py::handle object) {
  return owned(PyObject_GenericGetDict(object.ptr(), nullptr));
}

// In Python 3.13, lookups do not see a dictionary that `PyObject_GenericSetDict` has set.
inline void set_attributes(py::handle object, py::handle dict) {
  static PyObject* const name = PyUnicode_InternFromString("__dict__");
  if (PyObject_GenericSetAttr(object.ptr(), name, dict.ptr()) != 0) {
    throw py::error_already_set();
  }
}

}  // namespace gpucomm::python
