#include <gpucomm/collectives.h>

#include <algorithm>

#include "../src/checks.h"
#include "../src/reduction.h"
#include "../src/transports/transport.h"
#include "bindings.h"

namespace gpucomm::python {
namespace {

using DeviceVector = std::vector<at::Device>;
using StreamVector = std::vector<std::optional<c10::Stream>>;

// Python's "the current GPU, or the CPU if all inputs are there" arrives as None.
at::Device or_default(const std::optional<at::Device>& destination, at::TensorList inputs) {
  return destination ? *destination : default_destination(inputs);
}

// Whether `values` is a list or tuple that the bindings can take as it is.
bool are_tensors(py::handle values) {
  PyObject* list = values.ptr();
  return (PyList_CheckExact(list) || PyTuple_CheckExact(list)) &&
         std::all_of(PySequence_Fast_ITEMS(list),
                     PySequence_Fast_ITEMS(list) + PySequence_Fast_GET_SIZE(list),
                     [](PyObject* item) { return THPVariable_CheckExact(item); });
}

struct PassingContext {
  explicit PassingContext(bool is_passing) : is_passing(is_passing) {}

  bool is_passing;
  std::optional<transports::PassingDeviceSet> scope;
};

}  // namespace

void bind_primitives(py::module_& module) {
  const auto def = [&](const char* name, auto function) {
    module.def(name, torch::wrap_pybind_function_no_gil(std::move(function)));
  };
  module.attr("DEFAULT_BUFFER_SIZE") = kDefaultBufferSize;

  def("broadcast", [](const at::Tensor& tensor, const DeviceVector& devices) {
    return broadcast(tensor, devices);
  });
  def("broadcast_out",
      [](const at::Tensor& tensor, const Tensors& out) { broadcast_out(tensor, out); });
  def("scatter", [](const at::Tensor& tensor, const DeviceVector& devices,
                    const std::optional<std::vector<int64_t>>& sizes, int64_t dim,
                    const StreamVector& streams) {
    return scatter(tensor, devices, sizes ? at::OptionalIntArrayRef(*sizes) : std::nullopt, dim,
                   streams);
  });
  def("scatter_out", [](const at::Tensor& tensor, const Tensors& out, int64_t dim,
                        const StreamVector& streams) { scatter_out(tensor, out, dim, streams); });
  def("gather", [](const Tensors& tensors, int64_t dim, std::optional<at::Device> destination) {
    return gather(tensors, dim, or_default(destination, tensors));
  });
  def("gather_out", [](const Tensors& tensors, const at::Tensor& out, int64_t dim) {
    gather_out(tensors, out, dim);
  });
  def("reduce_add", [](const Tensors& inputs, std::optional<at::Device> destination) {
    return reduce_add(inputs, or_default(destination, inputs));
  });
  def("reduce_add_out",
      [](const Tensors& inputs, const at::Tensor& out) { reduce_add_out(inputs, out); });
  def("broadcast_coalesced",
      [](const Tensors& tensors, const DeviceVector& devices, int64_t buffer_size) {
        return broadcast_coalesced(tensors, devices, buffer_size);
      });
  def("reduce_add_coalesced", [](const std::vector<Tensors>& inputs,
                                 std::optional<at::Device> destination, int64_t buffer_size) {
    Tensors one_of_each_rank;
    for (const auto& rank : inputs) {
      if (!rank.empty()) {
        one_of_each_rank.push_back(rank[0]);
      }
    }
    return reduce_add_coalesced(inputs, or_default(destination, one_of_each_rank), buffer_size);
  });

  module.def("all_reduce",
             torch::wrap_pybind_function_no_gil([](const Tensors& tensors, std::string_view op) {
               return all_reduce(tensors, reduction_named(op));
             }),
             py::arg("tensors"), py::arg("op") = "sum");
  def("all_reduce_out", [](const Tensors& tensors, const Tensors& out, std::string_view op) {
    all_reduce_out(tensors, out, reduction_named(op));
  });
  def("all_gather_into_tensor",
      [](const Tensors& tensors) { return all_gather_into_tensor(tensors); });
  def("all_gather_into_tensor_out",
      [](const Tensors& tensors, const Tensors& out) { all_gather_into_tensor_out(tensors, out); });
  def("reduce_scatter", [](const Tensors& tensors, std::string_view op) {
    return reduce_scatter(tensors, reduction_named(op));
  });
  def("reduce_scatter_out", [](const Tensors& tensors, const Tensors& out, std::string_view op) {
    reduce_scatter_out(tensors, out, reduction_named(op));
  });
  def("all_to_all_single", [](const Tensors& tensors, const std::optional<SplitSizes>& splits) {
    return all_to_all_single(tensors, splits);
  });
  def("all_to_all_single_out",
      [](const Tensors& tensors, const Tensors& out, const std::optional<SplitSizes>& splits) {
        all_to_all_single_out(tensors, out, splits);
      });

  module.def("are_tensors", are_tensors);
  module.def("chunk_sizes", chunk_sizes);
  module.def("check_device", [](at::Device device, const char* name) {
    return Check("DataParallel").device(device, {name});
  });
  module.def("check_devices", [](const DeviceVector& devices, const char* name) {
    return Check("DataParallel").devices(devices, {name});
  });
  def("explain_route", [](const DeviceVector& requested) {
    const auto ranks = Check("explain_route").devices(requested);
    const auto route = transports::choose_route(transports::Pattern::kSum, ranks, ranks[0]);
    return std::pair<std::string, std::string>(route.transport.name(), route.reason);
  });
  py::class_<PassingContext>(module, "PassingDeviceSet")
      .def(py::init<bool>())
      .def("__enter__", [](PassingContext& self) { self.scope.emplace(self.is_passing); })
      .def("__exit__", [](PassingContext& self, const py::args&) { self.scope.reset(); });
}

}  // namespace gpucomm::python
