// One walk over a module tree, from which all replicas of a step are built. This is in C++ because
// it runs for every module and rank of every step; parallel/replicas.py handles what is unusual.
#pragma once

#include <array>
#include <unordered_map>

#include "objects.h"

namespace gpucomm::python {

class Blueprint {
 public:
  // How the replica of a module comes to be.
  enum class Kind {
    kPlain,   // as a copy of its `__dict__`
    kCustom,  // by `make_shell`, and then filled in as a plain one is
    kOpaque,  // by `make_shell` alone; its contents are not visited
  };

  Blueprint(py::handle root, py::function kind_of_class);

  // Each once. Children come before their parents, so the root is last.
  py::list modules;
  // Parameters and buffers, each once. More tensors may be added before they are sent.
  py::list tensors;
  // (module index, name, value) for the attributes that may lead to a module or a tensor.
  py::list references;
  // The indices of the opaque modules.
  py::list opaque;
  // The tensors that have gradient hooks.
  py::list hooked;

  // The index of the first of `tensors` that is not on `device`.
  std::optional<size_t> find_misplaced(at::Device device) const;

  // One rank's versions of `modules`, given its versions of `tensors`.
  py::list build(const py::list& copies, const py::function& make_shell,
                 const py::function& register_parameter) const;

  // The indices of the `shells` on which a number or a buffer has been replaced.
  std::vector<size_t> find_assigned(const py::list& shells, const py::list& copies) const;

  // Where one of `copies` has been given other memory through `.data`, gives it to the master too.
  void adopt_data(const py::list& copies) const;

 private:
  // The contents of `_parameters`, `_buffers` or `_modules`: names, and indices that are -1 for
  // None.
  using Registry = std::vector<std::pair<py::object, int64_t>>;

  struct Record {
    Kind kind;
    py::dict attributes = {};  // as they were during the walk
    Registry parameters = {};
    Registry buffers = {};
    Registry children = {};
    std::vector<std::pair<py::handle, py::handle>> hook_tables = {};
  };

  Kind kind_of(py::handle module);
  int64_t visit_module(py::handle module);
  int64_t visit_tensor(py::handle tensor);
  bool may_refer(py::handle value, int depth = 0) const;

  py::function kind_of_class_;
  py::object module_class_ = py::module_::import("torch.nn").attr("Module");
  py::object partial_class_ = py::module_::import("functools").attr("partial");
  std::array<py::object, 3> hook_flags_;
  std::vector<Record> records_;
  std::unordered_map<PyObject*, int64_t> indices_;
  std::unordered_map<PyTypeObject*, Kind> kinds_;
};

}  // namespace gpucomm::python
