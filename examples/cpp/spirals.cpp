// Trains a network to tell three spirals apart, on all GPUs or else on two CPU ranks.
#include <gpucomm/gpucomm.h>
#include <torch/torch.h>

#include <iostream>

namespace nn = torch::nn;

struct NetImpl : nn::Cloneable<NetImpl> {
  NetImpl() { reset(); }

  void reset() override {
    layers = register_module("layers",
                             nn::Sequential(nn::Linear(2, 64), nn::BatchNorm1d(64), nn::ReLU(),
                                            nn::Linear(64, 64), nn::ReLU(), nn::Linear(64, 3)));
  }

  torch::Tensor forward(const torch::Tensor& points) { return layers->forward(points); }

  nn::Sequential layers{nullptr};
};
TORCH_MODULE(Net);

std::pair<torch::Tensor, torch::Tensor> sample_spirals(int64_t count, torch::Device device) {
  const auto arm = torch::randint(3, {count}, torch::kLong);
  const auto radius = 0.1 + torch::rand({count});
  const auto angle = arm * 2.094 + radius * 5 + 0.2 * torch::randn({count});
  return {torch::stack({radius * angle.cos(), radius * angle.sin()}, 1).to(device), arm.to(device)};
}

int main() {
  torch::manual_seed(0);
  std::vector<torch::Device> devices;  // empty stands for all GPUs
  if (!torch::cuda::is_available()) {
    devices = {torch::kCPU, torch::kCPU};
  }
  gpucomm::DataParallel model(Net(), devices);
  const auto home = model->devices()[0];
  model->to(home);
  std::cout << "Training on " << at::ArrayRef(model->devices()) << '\n';

  torch::optim::Adam optimizer(model->parameters(), 0.01);
  for (int step = 0; step < 200; ++step) {
    const auto [points, arms] = sample_spirals(512, home);
    optimizer.zero_grad();
    nn::functional::cross_entropy(model(points), arms).backward();
    optimizer.step();
  }

  model->eval();
  const torch::NoGradGuard no_grad;
  const auto [points, arms] = sample_spirals(2000, home);
  const auto accuracy = model(points).argmax(1).eq(arms).mean(torch::kFloat).item<double>();
  std::cout << "Held-out accuracy: " << 100 * accuracy << "%\n";
  return accuracy >= 0.95 ? 0 : 1;
}
