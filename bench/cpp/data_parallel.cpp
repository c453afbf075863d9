// A training step of gpucomm::DataParallel beside libtorch's data_parallel. Run by bench/cpp.py.
#include <gpucomm/gpucomm.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn.h>
#include <torch/nn/parallel/data_parallel.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>

#include "../../tests/cpp/simulator.h"

namespace nn = torch::nn;

namespace {

constexpr int kWarmUp = 3;
constexpr int kRepeats = 20;

// Gives every parameter a gradient, and computes nothing.
struct Hollow : torch::autograd::Function<Hollow> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& x, at::TensorList parameters) {
    context->save_for_backward(parameters.vec());
    return x.clone();
  }

  static gpucomm::Tensors backward(Context* context, const gpucomm::Tensors&) {
    gpucomm::Tensors gradients(1);
    for (const auto& parameter : context->get_saved_variables()) {
      gradients.push_back(at::empty_like(parameter));
    }
    return gradients;
  }
};

struct StackImpl : nn::Cloneable<StackImpl> {
  StackImpl(int layers, int width) : layers(layers), width(width) { reset(); }

  void reset() override {
    linears.clear();
    activations.clear();
    for (int i = 0; i < layers; ++i) {
      linears.push_back(register_module(c10::str("linear", i), nn::Linear(width, width)));
      activations.push_back(register_module(c10::str("relu", i), nn::ReLU()));
    }
  }

  at::Tensor forward(at::Tensor x) {
    if (is_hollow) {
      gpucomm::Tensors parameters;
      for (const auto& linear : linears) {
        parameters.insert(parameters.end(), {linear->weight, linear->bias});
      }
      return Hollow::apply(x, at::TensorList(parameters));
    }
    for (int i = 0; i < layers; ++i) {
      x = activations[i](linears[i](x));
    }
    return x;
  }

  int layers, width;
  bool is_hollow = false;
  std::vector<nn::Linear> linears;
  std::vector<nn::ReLU> activations;
};
TORCH_MODULE(Stack);

// The simulator's GPUs work on the host, so there the processor time of all threads is taken.
double now_ms(gpucomm::Devices devices) {
  if (cudasim::is_present()) {
    return 1e3 * std::clock() / CLOCKS_PER_SEC;
  }
  for (const auto device : devices) {
    torch::cuda::synchronize(device.index());
  }
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

// The rivals alternate, so that a noisy spell hits all of them.
std::vector<double> median_ms(const std::vector<std::function<void()>>& rivals,
                              gpucomm::Devices devices) {
  std::vector<std::vector<double>> times(rivals.size());
  for (int repeat = 0; repeat < kWarmUp + kRepeats; ++repeat) {
    for (size_t i = 0; i < rivals.size(); ++i) {
      const double start = now_ms(devices);
      rivals[i]();
      times[i].push_back(now_ms(devices) - start);
    }
  }
  std::vector<double> medians;
  for (auto& own : times) {
    std::sort(own.begin() + kWarmUp, own.end());
    medians.push_back(own[kWarmUp + kRepeats / 2]);
  }
  return medians;
}

void compare(const std::vector<at::Device>& devices, int layers, int width) {
  const auto print = [&](const char* figure, double theirs, double ours) {
    std::printf("| %d modules, %d wide | %zu | %s | %g | %g | %.2fx |\n", 2 * layers, width,
                devices.size(), figure, theirs, ours, theirs / ours);
  };
  Stack stack(layers, width);
  stack->to(devices[0]);
  gpucomm::DataParallel model(stack, devices);
  const auto batch = torch::randn({2 * std::ssize(devices), width}, devices[0]);
  const auto step = [&](auto forward) {
    return [&, forward] {
      stack->zero_grad();
      forward().square().mean().backward();
    };
  };
  const auto theirs = step([&] { return nn::parallel::data_parallel(stack, batch, devices); });
  const auto ours = step([&] { return model(batch); });
  // The model's own forward and backward, once for each rank.
  const auto alone = [&, parameters = stack->parameters()] {
    for (const auto& share : batch.chunk(std::ssize(devices))) {
      torch::autograd::grad({stack(share).square().mean()}, parameters);
    }
  };

  const auto times = median_ms({theirs, ours}, devices);
  print(cudasim::is_present() ? "Step, processor ms" : "Step, wall ms", times[0], times[1]);
  if (cudasim::is_present()) {
    const auto report_of = [](const auto& rival) {
      cudasim::take_report();
      rival();
      return cudasim::take_report();
    };
    auto their_report = report_of(theirs), our_report = report_of(ours);
    TORCH_CHECK(our_report.races.empty(), our_report.races);
    print("Event calls", their_report.counts["event_calls"], our_report.counts["event_calls"]);
    print("Device calls", their_report.device_calls(), our_report.device_calls());
    // The simulated kernels would drown the difference in noise.
    stack->is_hollow = true;
    const auto bare = median_ms({theirs, ours, alone}, devices);
    print("Processor ms outside the model", bare[0] - bare[2], bare[1] - bare[2]);
  }
}

}  // namespace

// The arguments are the number of layers, their width, and then the ranks' GPUs.
int main(int argc, char** argv) {
  cudasim::install_if_present();
  std::vector<at::Device> devices;
  for (int i = 3; i < argc; ++i) {
    devices.emplace_back(at::kCUDA, std::stoi(argv[i]));
  }
  compare(devices, std::stoi(argv[1]), std::stoi(argv[2]));
}
