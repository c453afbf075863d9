// Argument checks. Each error names the call, the argument, its value and the rule.
#pragma once

#include <gpucomm/collectives.h>

#include <ostream>

namespace gpucomm {

// An argument as the caller would write it, such as `inputs[2][0]`.
struct Name {
  const char* argument;
  int64_t index = -1;
  int64_t inner_index = -1;

  Name operator[](size_t i) const;
};
std::ostream& operator<<(std::ostream& stream, const Name& name);

class Check {
 public:
  explicit Check(const char* call) : call_(call) {}

  template <typename... Message>
  void that(bool holds, const Message&... message) const {
    TORCH_CHECK_VALUE(holds, "gpucomm.", call_, ": ", message...);
  }

  // These return devices in one spelling: the CPU with no index, and a GPU with one.
  at::Device device(at::Device device, Name name) const;
  std::vector<at::Device> devices(Devices devices, Name name = {"devices"}) const;
  // Where results that come from `source` go. Those of a meta tensor stay on the meta device.
  std::vector<at::Device> targets(Devices devices, const at::Tensor& source) const;
  at::Device destination(Destination destination, const at::Tensor& source) const;

  // A tensor of a device type and layout that can be sent.
  void tensor(const at::Tensor& tensor, Name name) const;
  // At least one such tensor.
  void tensors(at::TensorList tensors, Name name) const;
  // Any number of such tensors, on one device.
  void on_one_device(at::TensorList tensors, Name name) const;

  // Whether there are values to send, as opposed to meta tensors only. A mixture is refused.
  bool have_values(at::TensorList inputs, at::TensorList out) const;

  // Returns `dim`, counted from the front.
  int64_t dim(int64_t dim, const at::Tensor& tensor, Name name) const;
  // The argument `tensors` can be concatenated along `dim`, which is returned as above.
  int64_t pieces(at::TensorList tensors, int64_t dim) const;
  // These can be combined element by element.
  void terms(at::TensorList terms, Name name, Reduction op = Reduction::kSum) const;
  // `sizes` cut `whole` along `dim` into one piece for each rank.
  void split(at::IntArrayRef sizes, Name name, size_t ranks, const at::Tensor& whole,
             Name whole_name, int64_t dim) const;

  // Equal dtypes, and equal shapes apart from `free_dim`.
  void alike(const at::Tensor& tensor, Name name, const at::Tensor& model, Name model_name,
             std::optional<int64_t> free_dim = std::nullopt) const;
  void all_alike(at::TensorList tensors, Name name, const at::Tensor& model, Name model_name,
                 std::optional<int64_t> free_dim = std::nullopt) const;
  // `pieces` concatenate along `dim` to the shape of `whole`. Returns their sizes along it.
  std::vector<int64_t> pieces_of(at::TensorList pieces, Name name, const at::Tensor& whole,
                                 Name whole_name, int64_t dim) const;
  // The sparse tensors among these have equally many sparse dimensions.
  void sparse_dims_agree(at::TensorList tensors, Name name) const;
  void reducible(const at::Tensor& tensor, Name name, Reduction op = Reduction::kSum) const;
  void same_layout(const at::Tensor& tensor, Name name, bool sparse) const;

  // Each element of `out` can be written, once.
  void writable(const at::Tensor& out, Name name) const;
  // A tensor that already is its entry of `sources`, or their only entry, is not written.
  void all_writable(at::TensorList out, Name name, at::TensorList sources = {}) const;
  // Writing `out` is not known to change `input`.
  void apart(const at::Tensor& out, Name name, const at::Tensor& input, Name input_name) const;
  void no_gradient(at::TensorList tensors) const;
  // The `out` list of a call, which is sparse if all its inputs are.
  void out_list(at::TensorList out, at::TensorList inputs) const;
  // `out[i]` is on the device of `tensors[i]`.
  void one_for_each_rank(at::TensorList out, at::TensorList tensors) const;

  void buffer_size(int64_t bytes) const;

 private:
  at::Device target(at::Device device, Name name, const at::Tensor& source) const;

  const char* call_;
};

}  // namespace gpucomm
