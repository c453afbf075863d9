// Training one module on several devices, from the C++ frontend.
//
//   gpucomm::DataParallel model(network, devices);
//   torch::optim::SGD optimizer(model->parameters(), 0.1);
//   torch::mse_loss(model(inputs), targets).backward();
#pragma once

#include <gpucomm/detail/step.h>

namespace gpucomm {

/// Splits each batch among replicas of a module, on threads of its own, and joins their outputs.
///
/// `Wrapped` is a `torch::jit::Module`, or a `torch::nn` module. The latter, and each module in it,
/// must derive from `torch::nn::Cloneable` of its own type, and must make and register its
/// parameters, buffers and submodules in `reset()`. The constructor refuses any other.
///
/// The module's parameters and buffers must be on the first device. Their values are sent on every
/// call, and the first replica's in-place updates, such as BatchNorm's statistics, reach them.
template <typename Wrapped>
class DataParallelImpl : public torch::nn::Module {
  static constexpr bool kIsScript = std::is_same_v<Wrapped, torch::jit::Module>;

 public:
  /// `devices` are the ranks; the CPU and repeats are allowed. By default all GPUs, or else the
  /// CPU.
  explicit DataParallelImpl(std::shared_ptr<Wrapped> wrapped, std::vector<at::Device> devices = {},
                            const DataParallelOptions& options = {})
      : torch::nn::Module("gpucomm::DataParallel"),
        module(std::move(wrapped)),
        step_(std::move(devices), options) {
    TORCH_CHECK_VALUE(module, "gpucomm.DataParallel: module is null, but must be a module");
    if constexpr (kIsScript) {
      register_module("module", detail::as_nn_module(*module));
      torch::nn::Module::train(module->is_training());
    } else {
      register_module("module", module);
      step_.prepare(*module, members());
    }
  }

  /// Calls the module's `forward`. May be called from several threads at once.
  ///
  /// Tensors are split and joined wherever they stand in tuples, pairs, vectors, optionals and
  /// `IValue`s. 0-dim and `Whole` arguments are copied, and 0-dim outputs become a vector. The
  /// replicas run with the caller's grad mode, autocast state and streams. If any throws, the
  /// exception of the first that did is thrown here.
  template <typename... Arguments>
  auto forward(Arguments... arguments) {
    const std::tuple<Arguments...> all(std::move(arguments)...);
    std::vector<detail::Input> inputs;
    auto whole_batch = detail::replace_tensors<true>(all, [&](const auto& tensor, bool is_whole) {
      return inputs.emplace_back(detail::Input{tensor, is_whole}).tensor;
    });
    std::optional<decltype(invoke(*module, whole_batch))> first;

    const auto call = [&](size_t rank, auto& replica, const Tensors& own) {
      auto share = detail::replace_tensors<true>(all, taking_from(own));
      auto result = invoke(dynamic_cast<Wrapped&>(replica), share);
      auto output = take_apart(result);
      if (rank == 0) {
        first.emplace(std::move(result));
      }
      return output;
    };
    Tensors joined;
    if constexpr (kIsScript) {
      joined = step_.run(*module, inputs, call);
    } else {
      joined = step_.run(*module, members(), inputs, call);
    }
    return detail::replace_tensors<false>(*first, taking_from(joined));
  }

  void train(bool on = true) override {
    torch::nn::Module::train(on);
    if constexpr (kIsScript) {
      module->train(on);
    }
  }

  /// Makes the next call clone a `torch::nn` module again.
  ///
  /// That happens by itself when a submodule is replaced, when a member of the outermost module
  /// changes, and when any module's `pretty_print` does, which covers the options of libtorch's
  /// layers. Call this after changing any other member.
  void refresh() { step_.forget_replicas(); }

  const std::vector<at::Device>& devices() const { return step_.devices(); }

  const std::shared_ptr<Wrapped> module;

 private:
  std::string_view members() const {
    return {reinterpret_cast<const char*>(module.get()), sizeof(Wrapped)};
  }

  template <typename... Arguments>
  static auto invoke(Wrapped& replica, std::tuple<Arguments...>& arguments) {
    const auto call = [&](Arguments&... each) {
      if constexpr (kIsScript && !(sizeof...(each) == 1 &&
                                   (std::is_same_v<Arguments, std::vector<c10::IValue>> && ...))) {
        return replica.forward({c10::IValue(each)...});
      } else {
        return replica.forward(each...);
      }
    };
    return std::apply(call, arguments);
  }

  template <typename Result>
  static detail::Output take_apart(const Result& result) {
    detail::Output output;
    const auto rest = detail::replace_tensors<false>(result, [&](const auto& tensor, bool) {
      output.tensors.push_back(tensor);
      return at::Tensor();
    });
    if constexpr (std::is_same_v<Result, c10::IValue>) {
      output.rest = c10::str(rest);
    }
    return output;
  }

  static detail::Replace taking_from(const Tensors& tensors) {
    return [next = tensors.begin()](const at::Tensor&, bool) mutable { return *next++; };
  }

  detail::Step step_;
};

/// The holder of a `DataParallelImpl`, as `torch::nn::Linear` is of a `LinearImpl`.
template <typename Wrapped>
class DataParallel : public torch::nn::ModuleHolder<DataParallelImpl<Wrapped>> {
  using Impl = DataParallelImpl<Wrapped>;

 public:
  explicit DataParallel(std::shared_ptr<Wrapped> module, std::vector<at::Device> devices = {},
                        const DataParallelOptions& options = {})
      : torch::nn::ModuleHolder<Impl>(
            std::make_shared<Impl>(std::move(module), std::move(devices), options)) {}

  explicit DataParallel(const torch::nn::ModuleHolder<Wrapped>& module,
                        std::vector<at::Device> devices = {},
                        const DataParallelOptions& options = {})
      : DataParallel(module.ptr(), std::move(devices), options) {}

  /// A `torch::jit::Module` is a handle, so the wrapper shares the caller's.
  explicit DataParallel(const torch::jit::Module& module, std::vector<at::Device> devices = {},
                        const DataParallelOptions& options = {})
      : DataParallel(std::make_shared<Wrapped>(module), std::move(devices), options) {}

  template <typename... Arguments>
  auto operator()(Arguments... arguments) {
    return (*this)->forward(std::move(arguments)...);
  }
};

DataParallel(const torch::jit::Module&, std::vector<at::Device> = {},
             const DataParallelOptions& = {}) -> DataParallel<torch::jit::Module>;

}  // namespace gpucomm
