// Bytes that change whenever a value changes in a way that a captured graph would not follow. This
// is in C++ because it reads every attribute of every module, on every step.
#include <string>
#include <string_view>
#include <unordered_map>

#include "../src/buckets.h"
#include "objects.h"

namespace gpucomm::python {
namespace {

// How many objects deep to look, from a module and from a function's globals. Those beyond count
// by identity.
constexpr int kReachOfModules = 4;
constexpr int kReachOfGlobals = 1;

class Fingerprint {
 public:
  Fingerprint(py::function reader_of, py::function globals_of)
      : reader_of_(std::move(reader_of)), globals_of_(std::move(globals_of)) {}

  void visit(py::handle value, int reach) {
    PyObject* object = value.ptr();
    add(Py_TYPE(object));
    if (value.is_none() || PyBool_Check(object)) {
      add(object);
    } else if (PyUnicode_Check(object)) {
      add(py::hash(value));
    } else if (PyFloat_Check(object)) {
      add(PyFloat_AS_DOUBLE(object));
    } else if (PyLong_Check(object)) {
      add(PyLong_AsUnsignedLongLongMask(object));
    } else if (PyTuple_Check(object)) {
      visit_items(value, reach);
    } else if (PyDict_Check(object) && PyDict_GET_SIZE(object) == 0) {
      add(0);  // most of a module's attributes
    } else if (const auto [entry, is_new] = seen_.emplace(object, seen_.size()); is_new) {
      alive_.append(value);
      visit_new(value, reach);
    } else {
      add(entry->second);
    }
  }

  std::string bytes;
  // Whatever counts by its address. The bytes mean something only while these exist.
  py::list identities;

 private:
  template <typename T>
  void add(const T& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void add_contents(const void* data, size_t size) {
    add(std::hash<std::string_view>()({static_cast<const char*>(data), size}));
  }

  void add_identity(py::handle value) {
    add(value.ptr());
    identities.append(value);
  }

  void visit_items(py::handle iterable, int reach) {
    add(py::len(iterable));
    for (const auto item : iterable) {
      visit(item, reach);
    }
  }

  void visit_dict(py::handle dict, int reach) {
    add(PyDict_GET_SIZE(dict.ptr()));
    for (const auto [key, item] : py::reinterpret_borrow<py::dict>(dict)) {
      visit(key, reach);
      visit(item, reach);
    }
  }

  void visit_new(py::handle value, int reach) {
    PyObject* object = value.ptr();
    if (PyDict_Check(object)) {
      visit_dict(value, reach);
    } else if (is_tensor(value)) {
      visit_tensor(value, reach);
    } else if (is_instance(value, module_class_)) {
      visit_module(value, reach);
    } else if (PyList_Check(object) || PyAnySet_Check(object) || is_instance(value, deque_class_)) {
      visit_items(value, reach);
    } else if (PyMethod_Check(object)) {
      visit(PyMethod_GET_FUNCTION(object), reach);
      visit(PyMethod_GET_SELF(object), reach);
    } else if (is_instance(value, partial_class_)) {
      visit_fields(value, {"func", "args", "keywords"}, reach);
    } else if (PySlice_Check(object)) {
      visit_fields(value, {"start", "stop", "step"}, reach);
    } else if (PyObject_CheckBuffer(object)) {
      visit_buffer(value);
    } else if (PyType_Check(object)) {
      visit_class(value, reach);
    } else if (reach == 0 || PyModule_Check(object)) {
      add_identity(value);
    } else if (PyFunction_Check(object)) {
      visit_function(value, reach);
    } else {
      visit_object(value, reach);
    }
  }

  void visit_fields(py::handle value, std::initializer_list<const char*> names, int reach) {
    for (const char* name : names) {
      visit(py::getattr(value, name, py::none()), reach);
    }
  }

  void visit_buffer(py::handle value) {
    if (const auto contents = py::reinterpret_steal<py::object>(PyBytes_FromObject(value.ptr()))) {
      add(py::hash(contents));
    } else {
      PyErr_Clear();
      add_identity(value);
    }
  }

  // Its numbers and tensors, such as a schedule may set.
  void visit_class(py::handle type, int reach) {
    add_identity(type);
    for (const auto base : py::tuple(type.attr("__mro__"))) {
      auto* object = reinterpret_cast<PyTypeObject*>(base.ptr());
      if (!PyType_HasFeature(object, Py_TPFLAGS_HEAPTYPE) || base.is(module_class_)) {
        continue;
      }
      for (const auto [name, item] : py::reinterpret_borrow<py::dict>(object->tp_dict)) {
        if (PyLong_Check(item.ptr()) || PyFloat_Check(item.ptr()) || is_tensor(item)) {
          visit(item, reach);
        }
      }
    }
  }

  void visit_module(py::handle module, int reach) {
    const auto type = py::type::handle_of(module);
    if (seen_.emplace(type.ptr(), seen_.size()).second) {
      visit_class(type, reach);
      visit(py::getattr(type, "forward", py::none()), reach);
    }
    visit_dict(attributes_of(module), reach);
  }

  void visit_tensor(py::handle value, int reach) {
    const auto& tensor = tensor_of(value);
    if (!fits_in_bucket(tensor)) {
      return add_identity(value);
    }
    add(tensor.scalar_type());
    add(tensor.requires_grad());
    add_contents(tensor.sizes().data(), tensor.sizes().size() * sizeof(int64_t));
    add_contents(tensor.strides().data(), tensor.strides().size() * sizeof(int64_t));
    if (tensor.is_cpu()) {  // a capture takes its values as constants
      const auto dense = tensor.contiguous();
      return add_contents(dense.const_data_ptr(), dense.nbytes());
    }
    add_identity(value);
    add(tensor.const_data_ptr());
    // Replicas share a tensor that is inside another object, so a warm-up must not write to it.
    if (reach < kReachOfModules && !tensor.requires_grad() && !tensor.is_inference()) {
      add(tensor._version());
    }
  }

  void visit_function(py::handle function, int reach) {
    const py::handle code = PyFunction_GET_CODE(function.ptr());
    add_identity(code);
    visit_fields(function, {"__defaults__", "__kwdefaults__"}, reach);
    if (const py::handle cells = PyFunction_GET_CLOSURE(function.ptr())) {
      for (const auto cell : cells) {
        visit_fields(cell, {"cell_contents"}, reach);
      }
    }
    for (const auto name : py::tuple(globals_of_(code))) {
      if (const auto global = find_item(PyFunction_GET_GLOBALS(function.ptr()), name)) {
        PyFunction_Check(global.ptr()) ? add_identity(global)
                                       : visit(global, std::min(reach - 1, kReachOfGlobals));
      }
    }
  }

  void visit_object(py::handle value, int reach) {
    const PyTypeObject* type = Py_TYPE(value.ptr());
    if (const py::object read = reader_of_(py::type::handle_of(value)); !read.is_none()) {
      visit(read(value), reach - 1);
    } else if (type->tp_dictoffset != 0) {
      identities.append(py::type::handle_of(value));
      visit_dict(attributes_of(value), reach - 1);
    } else if (py::hasattr(value, "__slots__")) {
      for (const auto name : py::tuple(value.attr("__slots__"))) {
        visit(py::getattr(value, name, py::none()), reach - 1);
      }
    } else if (THPDevice_Check(value.ptr()) || PyComplex_Check(value.ptr()) ||
               PyRange_Check(value.ptr())) {
      add(py::hash(py::repr(value)));
    } else {
      add_identity(value);
    }
  }

  py::function reader_of_;   // for a class, a function that gives an object's state, or None
  py::function globals_of_;  // the names of the globals that some code reads
  py::object module_class_ = py::module_::import("torch.nn").attr("Module");
  py::object partial_class_ = py::module_::import("functools").attr("partial");
  py::object deque_class_ = py::module_::import("collections").attr("deque");
  std::unordered_map<PyObject*, size_t> seen_;
  py::list alive_;  // so that no address in `seen_` is reused during the walk
};

}  // namespace

void bind_fingerprint(py::module_& module) {
  module.def("fingerprint", [](py::handle value, py::function reader_of, py::function globals_of) {
    Fingerprint fingerprint(std::move(reader_of), std::move(globals_of));
    fingerprint.visit(value, kReachOfModules);
    return py::make_tuple(py::bytes(fingerprint.bytes), fingerprint.identities);
  });
}

}  // namespace gpucomm::python
