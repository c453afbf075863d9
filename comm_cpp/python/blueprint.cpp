#include "blueprint.h"

#include <algorithm>

#include "../src/replicas/write_back.h"

namespace gpucomm::python {
namespace {

struct Names {
  static py::handle intern(const char* text) { return PyUnicode_InternFromString(text); }

  py::handle parameters = intern("_parameters");
  py::handle buffers = intern("_buffers");
  py::handle modules = intern("_modules");
  py::handle is_replica = intern("_is_replica");
  py::handle register_parameter = intern("register_parameter");
  // The tables that calling a module reads.
  std::array<py::handle, 4> hook_tables = {
      intern("_forward_pre_hooks"),
      intern("_forward_hooks"),
      intern("_backward_pre_hooks"),
      intern("_backward_hooks"),
  };
  // These only mark hooks by their unique ids, so the replicas of a step share one of each.
  std::array<py::handle, 3> hook_flags = {
      intern("_forward_pre_hooks_with_kwargs"),
      intern("_forward_hooks_with_kwargs"),
      intern("_forward_hooks_always_called"),
  };
};

const Names& names() {
  static const Names all;
  return all;
}

// Containers nested deeper than this, or inside themselves, are left to the search in Python.
constexpr int kSearchDepth = 4;

py::handle item_or_none(const py::list& items, int64_t index) {
  return index < 0 ? Py_None : PyList_GET_ITEM(items.ptr(), index);
}

py::object copy_of_table(py::handle table) {
  if (PyODict_CheckExact(table.ptr()) && PyDict_GET_SIZE(table.ptr()) == 0) {
    auto empty = owned(PyODict_New());
    if constexpr (PY_VERSION_HEX < 0x030E0000) {
      // These are most of a replica's objects. Until 3.14, a dict tracks itself once it is filled.
      PyObject_GC_UnTrack(empty.ptr());
    }
    return empty;
  }
  return table.attr("copy")();
}

// A replica's `__del__` would release what it shares with the model, such as a hook or a file.
// Python finalises an object only once, so this has it done now, by a function that does nothing.
void forgo_finalizer(py::handle shell) {
  auto& finalizer = Py_TYPE(shell.ptr())->tp_finalize;
  if (finalizer) {
    const auto own = std::exchange(finalizer, [](PyObject*) {});
    PyObject_CallFinalizer(shell.ptr());
    finalizer = own;
  }
}

}  // namespace

Blueprint::Blueprint(py::handle root, py::function kind_of_class)
    : kind_of_class_(std::move(kind_of_class)) {
  std::ranges::generate(hook_flags_, [] { return owned(PyODict_New()); });
  visit_module(root);
}

Blueprint::Kind Blueprint::kind_of(py::handle module) {
  PyTypeObject* type = Py_TYPE(module.ptr());
  if (!kinds_.contains(type)) {
    kinds_.emplace(type, kind_of_class_(py::type::handle_of(module)).cast<Kind>());
  }
  return kinds_.at(type);
}

int64_t Blueprint::visit_tensor(py::handle tensor) {
  if (tensor.is_none()) {
    return -1;
  }
  TORCH_CHECK_TYPE(is_tensor(tensor), "gpucomm.DataParallel: a parameter or buffer is a ",
                   Py_TYPE(tensor.ptr())->tp_name, ", but must be a tensor or None");
  const auto [entry, is_new] = indices_.emplace(tensor.ptr(), tensors.size());
  if (is_new) {
    tensors.append(tensor);
    if (reinterpret_cast<THPVariable*>(tensor.ptr())->backward_hooks) {
      hooked.append(tensor);
    }
  }
  return entry->second;
}

int64_t Blueprint::visit_module(py::handle module) {
  if (module.is_none()) {
    return -1;
  }
  if (const auto [entry, is_new] = indices_.emplace(module.ptr(), -1); !is_new) {
    TORCH_CHECK_VALUE(entry->second >= 0, "gpucomm.DataParallel: a ",
                      Py_TYPE(module.ptr())->tp_name,
                      " is among its own submodules, but modules must not form a loop");
    return entry->second;
  }
  Record record{kind_of(module)};
  std::vector<py::handle> registries;
  const auto visit_all = [&](py::handle name, auto visit) {
    Registry registry;
    const py::object table = record.attributes[name];
    registries.push_back(table);
    for (const auto [key, value] : py::dict(table)) {
      registry.emplace_back(borrowed(key), (this->*visit)(value));
    }
    return registry;
  };
  if (record.kind == Kind::kOpaque) {
    opaque.append(modules.size());
  } else {
    record.attributes = owned(PyDict_Copy(attributes_of(module).ptr()));
    record.parameters = visit_all(names().parameters, &Blueprint::visit_tensor);
    record.buffers = visit_all(names().buffers, &Blueprint::visit_tensor);
    record.children = visit_all(names().modules, &Blueprint::visit_module);
    for (const auto name : names().hook_tables) {
      if (const auto table = find_item(record.attributes, name)) {
        record.hook_tables.emplace_back(name, table);
      }
    }
    for (size_t i = 0; i < hook_flags_.size(); ++i) {
      const auto name = names().hook_flags[i];
      if (const auto flags = find_item(record.attributes, name); flags && py::len(flags) > 0) {
        hook_flags_[i].attr("update")(flags);
      }
      set_item(record.attributes, name, hook_flags_[i]);
    }
    // Present only if the module is itself a replica, inside another DataParallel.
    if (find_item(record.attributes, names().is_replica)) {
      record.attributes.attr("pop")(names().register_parameter, py::none());
    }
    for (const auto [name, value] : record.attributes) {
      const auto is_value = [&](py::handle registry) { return registry.is(value); };
      if (std::ranges::none_of(registries, is_value) && may_refer(value)) {
        references.append(py::make_tuple(modules.size(), name, value));
      }
    }
    // Adding these here sizes the dictionary once, so that no replica's copy has to grow.
    set_item(record.attributes, names().is_replica, Py_True);
    set_item(record.attributes, names().register_parameter, Py_None);
  }
  records_.push_back(std::move(record));
  modules.append(module);
  return indices_[module.ptr()] = std::ssize(records_) - 1;
}

// A quick filter, which may say yes wrongly but never no.
bool Blueprint::may_refer(py::handle value, int depth) const {
  PyObject* object = value.ptr();
  if (value.is_none() || PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object)) {
    return false;
  }
  const auto inside = [&](py::handle item) {
    return depth == kSearchDepth || may_refer(item, depth + 1);
  };
  if (PyDict_Check(object)) {
    for (const auto [key, item] : py::reinterpret_borrow<py::dict>(value)) {
      if (inside(key) || inside(item)) {
        return true;
      }
    }
    return false;
  }
  if (PyList_Check(object) || PyTuple_Check(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::any_of(items, items + PySequence_Fast_GET_SIZE(object), inside);
  }
  if (PyAnySet_Check(object)) {
    return PySet_GET_SIZE(object) > 0 && std::any_of(value.begin(), value.end(), inside);
  }
  return is_tensor(value) || is_instance(value, module_class_) ||
         is_instance(value, partial_class_) || PyMethod_Check(object) || PyFunction_Check(object) ||
         PyWeakref_Check(object);
}

std::optional<size_t> Blueprint::find_misplaced(at::Device device) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensor_of(item_or_none(tensors, static_cast<int64_t>(i))).device() != device) {
      return i;
    }
  }
  return std::nullopt;
}

py::list Blueprint::build(const py::list& copies, const py::function& make_shell,
                          const py::function& register_parameter) const {
  TORCH_CHECK(copies.size() == tensors.size(), "there must be one copy for each tensor");
  const auto resolve = [](const Registry& registry, const py::list& items) {
    py::dict resolved;
    for (const auto& [name, index] : registry) {
      set_item(resolved, name, item_or_none(items, index));
    }
    return resolved;
  };
  py::list shells;
  for (int64_t i = 0; const auto& record : records_) {
    const auto module = item_or_none(modules, i++);
    py::object shell;
    if (record.kind == Kind::kPlain) {
      shell = owned(PyType_GenericAlloc(Py_TYPE(module.ptr()), 0));
      set_attributes(shell, owned(PyDict_Copy(record.attributes.ptr())));
    } else {
      shell = make_shell(module);
    }
    forgo_finalizer(shell);
    shells.append(shell);
    if (record.kind == Kind::kOpaque) {
      continue;
    }
    const auto attributes = attributes_of(shell);
    const auto parameters = resolve(record.parameters, copies);
    set_item(attributes, names().parameters, parameters);
    set_item(attributes, names().buffers, resolve(record.buffers, copies));
    set_item(attributes, names().modules, resolve(record.children, shells));
    set_item(attributes, names().register_parameter,
             owned(PyMethod_New(register_parameter.ptr(), parameters.ptr())));
    for (const auto& [name, table] : record.hook_tables) {
      set_item(attributes, name, copy_of_table(table));
    }
  }
  return shells;
}

std::vector<size_t> Blueprint::find_assigned(const py::list& shells, const py::list& copies) const {
  std::vector<size_t> assigned;
  for (size_t i = 0; i < records_.size(); ++i) {
    const auto& record = records_[i];
    if (record.kind == Kind::kOpaque) {
      continue;
    }
    const auto now = attributes_of(shells[i]);
    const py::dict buffers = now[names().buffers];
    bool differs = std::ranges::any_of(record.buffers, [&](const auto& entry) {
      return !find_item(buffers, entry.first).is(item_or_none(copies, entry.second));
    });
    for (const auto [name, value] : record.attributes) {
      const bool is_number = PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr());
      differs |= is_number && !find_item(now, name).is(value);
    }
    if (differs) {
      assigned.push_back(i);
    }
  }
  return assigned;
}

void Blueprint::adopt_data(const py::list& copies) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    gpucomm::adopt_data(tensor_of(tensors[i]), tensor_of(copies[i]));
  }
}

void bind_blueprint(py::module_& module) {
  py::class_<Blueprint> blueprint(module, "Blueprint");
  py::enum_<Blueprint::Kind>(module, "Kind")
      .value("PLAIN", Blueprint::Kind::kPlain)
      .value("CUSTOM", Blueprint::Kind::kCustom)
      .value("OPAQUE", Blueprint::Kind::kOpaque);
  blueprint.def(py::init<py::handle, py::function>())
      .def_readonly("modules", &Blueprint::modules)
      .def_readonly("tensors", &Blueprint::tensors)
      .def_readonly("references", &Blueprint::references)
      .def_readonly("opaque", &Blueprint::opaque)
      .def_readonly("hooked", &Blueprint::hooked)
      .def("find_misplaced", &Blueprint::find_misplaced)
      .def("build", &Blueprint::build)
      .def("find_assigned", &Blueprint::find_assigned)
      .def("adopt_data", &Blueprint::adopt_data);
}

}  // namespace gpucomm::python
