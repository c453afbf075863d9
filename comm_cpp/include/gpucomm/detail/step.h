// The part of DataParallel that does not depend on the type of a module's `forward`.
#pragma once

#include <gpucomm/detail/values.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <memory>
#include <string_view>

namespace gpucomm {

struct DataParallelOptions {
  /// Where outputs are joined. By default the first of the devices.
  std::optional<at::Device> output_device = {};
  /// The batch dimension of inputs and outputs.
  int64_t dim = 0;
};

class Workers;

namespace detail {

struct Input {
  at::Tensor tensor;
  bool is_whole;
};

struct Output {
  Tensors tensors;
  std::string rest;  // a description of all else in it, on which the replicas must agree
};

// Runs one rank's replica on its share of the inputs.
template <typename Module>
using Call = std::function<Output(size_t rank, Module& replica, const Tensors& inputs)>;

class ReplicaPool;

class Step {
 public:
  Step(std::vector<at::Device> devices, const DataParallelOptions& options);
  ~Step();

  const std::vector<at::Device>& devices() const { return devices_; }

  // Builds the replicas, or says why the module cannot have any. `members` is the module's memory.
  void prepare(torch::nn::Module& module, std::string_view members);
  void forget_replicas();

  // Each returns the replicas' output tensors, joined.
  Tensors run(torch::nn::Module& module, std::string_view members, at::ArrayRef<Input> inputs,
              const Call<torch::nn::Module>& call);
  Tensors run(torch::jit::Module& module, at::ArrayRef<Input> inputs,
              const Call<torch::jit::Module>& call);

 private:
  std::vector<Tensors> scatter(at::ArrayRef<Input> inputs) const;
  std::vector<Tensors> send(at::TensorList masters, size_t ranks) const;
  std::vector<Output> apply(size_t ranks, const std::function<Output(size_t rank)>& call);
  Tensors gather(const std::vector<Output>& outputs) const;

  const std::vector<at::Device> devices_;
  const at::Device output_device_;
  const int64_t dim_;
  const std::unique_ptr<Workers> workers_;
  const std::unique_ptr<ReplicaPool> pool_;
};

// A `torch::nn` module that holds the same parameters and buffers, under the same names.
std::shared_ptr<torch::nn::Module> as_nn_module(const torch::jit::Module& module);

}  // namespace detail
}  // namespace gpucomm
