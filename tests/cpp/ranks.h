// Runs a test on every kind of rank that this machine has, and fails it on a stream race.
#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gpucomm/gpucomm.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/cuda.h>
#include <torch/utils.h>

#include "simulator.h"

inline at::Device gpu(int index) { return {at::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

// A GPU's current stream is a side stream, so any use of a default stream would race.
class OnRanks : public testing::TestWithParam<std::vector<at::Device>> {
 protected:
  void SetUp() override {
    torch::manual_seed(0);
    std::vector<c10::Stream> streams;
    for (const auto device : ranks) {
      if (device.is_cuda()) {
        if (device.index() >= static_cast<int>(torch::cuda::device_count())) {
          GTEST_SKIP() << "needs " << device << ", real or from tests/simulator/run.py";
        }
        streams.push_back(c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(device));
      }
    }
    guard_.emplace(streams);
  }

  void TearDown() override { EXPECT_EQ(cudasim::take_report().races, std::vector<std::string>()); }

  at::Tensor batch(int64_t rows) const { return torch::randn({rows, 4}).to(home); }

  const std::vector<at::Device> ranks = GetParam();
  const at::Device home = ranks[0];

 private:
  std::optional<c10::MultiStreamGuard> guard_;
};

inline testing::AssertionResult are_close(const at::Tensor& actual, const at::Tensor& expected) {
  const bool close = actual.defined() && expected.defined()
                         ? actual.sizes() == expected.sizes() &&
                               actual.dtype() == expected.dtype() &&
                               actual.cpu().allclose(expected.cpu(), 1e-4, 1e-5)
                         : actual.defined() == expected.defined();
  return close ? testing::AssertionSuccess()
               : testing::AssertionFailure() << c10::str(actual, "\nis not\n", expected);
}

inline void expect_same_state(const gpucomm::Tensors& actual, const gpucomm::Tensors& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(are_close(actual[i], expected[i])) << "tensor " << i;
    EXPECT_TRUE(are_close(actual[i].grad(), expected[i].grad())) << "gradient " << i;
  }
}

template <typename Action>
void expect_error(const std::string& part, Action action) {
  try {
    action();
    ADD_FAILURE() << "no error with: " << part;
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    EXPECT_NE(message.find(part), std::string::npos) << message;
  }
}
