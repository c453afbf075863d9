// The replicas' versions of a model's tensors, and the memory behind them.
#include "../src/buckets.h"
#include "../src/coalesced.h"
#include "../src/replicas/streamed_broadcast.h"
#include "objects.h"

namespace gpucomm::python {
namespace {

using DeviceVector = std::vector<at::Device>;

// A parameter's copy is a parameter too, and has the attributes that were set on it.
py::object wrap_like(const at::Tensor& copy, py::handle master) {
  if (copy.is_same(tensor_of(master)) || copy.key_set().has(c10::DispatchKey::Python)) {
    return owned(THPVariable_Wrap(copy));
  }
  auto wrapped = owned(THPVariable_Wrap(copy, Py_TYPE(master.ptr())));
  if (const auto attributes = attributes_of(master); !attributes.empty()) {
    set_attributes(wrapped, owned(PyDict_Copy(attributes.ptr())));
  }
  return wrapped;
}

py::list wrap_ranks(const std::vector<Tensors>& copies, const py::list& masters) {
  py::list by_rank;
  for (const auto& rank : copies) {
    py::list wrapped;
    for (size_t i = 0; i < rank.size(); ++i) {
      wrapped.append(wrap_like(rank[i], PyList_GET_ITEM(masters.ptr(), i)));
    }
    by_rank.append(wrapped);
  }
  return by_rank;
}

Tensors unwrap(const py::list& tensors) {
  Tensors unwrapped;
  for (const auto tensor : tensors) {
    unwrapped.push_back(tensor.is_none() ? at::Tensor() : tensor_of(tensor));
  }
  return unwrapped;
}

template <typename Work>
auto without_gil(Work work) {
  const py::gil_scoped_release no_gil;
  return work();
}

py::list send(const py::list& masters, const DeviceVector& devices, int64_t buffer_size) {
  const auto tensors = unwrap(masters);
  const auto copies = without_gil(
      [&] { return broadcast_in_buckets(tensors, devices, buffer_size, Sharing::kReplicas); });
  return wrap_ranks(copies, masters);
}

py::tuple stream(const py::list& masters, const DeviceVector& devices, int64_t buffer_size,
                 const std::unordered_set<size_t>& urgent) {
  const auto tensors = unwrap(masters);
  auto [copies, turns, arrivals] =
      without_gil([&] { return broadcast_streamed(tensors, devices, buffer_size, urgent); });
  return py::make_tuple(wrap_ranks(copies, masters), turns, std::move(arrivals));
}

py::list leaves_like(const Tensors& values, const py::list& masters) {
  Tensors leaves;
  for (size_t i = 0; i < values.size(); ++i) {
    leaves.push_back(values[i].detach());
    if (!leaves[i].is_inference()) {
      leaves[i].set_requires_grad(tensor_of(masters[i]).requires_grad());
    }
  }
  return wrap_ranks({leaves}, masters)[0];
}

// The same memory, which the result does not keep from being reused.
at::Tensor borrow(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || !fits_in_bucket(tensor) || tensor._is_zerotensor()) {
    return tensor.detach();
  }
  auto borrowed = tensor.variable_data();
  const auto& storage = tensor.storage();
  borrowed.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
  borrowed.unsafeGetTensorImpl()->set_storage_keep_dtype(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                   at::DataPtr(const_cast<void*>(storage.data()), tensor.device())));
  return borrowed;
}

// Undefined if the bucket has none of the tensors.
at::Tensor flatten(const Bucket& bucket, const py::list& tensors) {
  Tensors selected;
  for (const auto& slot : bucket.slots) {
    const py::object tensor = tensors[slot.index];
    selected.push_back(tensor.is_none() ? at::Tensor() : tensor_of(tensor));
  }
  if (std::ranges::none_of(selected, &at::Tensor::defined)) {
    return {};
  }
  return without_gil([&] { return bucket.flatten(selected); });
}

py::dict views(const Bucket& bucket, const at::Tensor& flat) {
  py::dict by_index;
  for (const auto& slot : bucket.slots) {
    set_item(by_index, py::int_(slot.index), owned(THPVariable_Wrap(slot.view_in(flat))));
  }
  return by_index;
}

}  // namespace

void bind_copies(py::module_& module) {
  module.def("send_to_replicas", send);
  module.def("stream_to_replicas", stream);
  module.def("suits_streaming", [](const py::list& tensors, const DeviceVector& devices) {
    return suits_streaming(unwrap(tensors), devices);
  });
  py::class_<Arrivals>(module, "Arrivals").def("wait", &Arrivals::await);
  module.def("leaves_like", leaves_like);
  module.def("borrow", borrow);
  module.def("fits_in_bucket", fits_in_bucket);
  module.def("plan_buckets", [](const py::list& tensors, int64_t limit) {
    return plan_buckets(unwrap(tensors), limit);
  });
  py::class_<Bucket>(module, "Bucket")
      .def("flatten", flatten)
      .def("views", views)
      .def("empty", &Bucket::empty);
  module.def("order_after",
             [](c10::Stream stream, const Streams& waiters) { order_after(stream, waiters); });
}

}  // namespace gpucomm::python
