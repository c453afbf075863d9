// The Python tests cover dtypes and layouts through the same functions.
#include <thread>

#include "ranks.h"

TEST_P(OnRanks, ScatterAndGatherUndoEachOther) {
  const auto x = batch(7).requires_grad_();
  const auto joined = gpucomm::gather(gpucomm::scatter(x, ranks), 0, std::nullopt);
  EXPECT_TRUE(joined.is_cpu());
  EXPECT_TRUE(are_close(joined, x));
  joined.square().sum().backward();
  EXPECT_TRUE(are_close(x.grad(), 2 * x));
}

TEST_P(OnRanks, BroadcastAndReduceAddMultiplyByTheRanks) {
  const auto x = batch(3).requires_grad_();
  const auto total = gpucomm::reduce_add(gpucomm::broadcast(x, ranks), std::nullopt);
  const auto totals = gpucomm::reduce_add_coalesced(gpucomm::broadcast_coalesced({x}, ranks), home);
  EXPECT_TRUE(are_close(total, 4 * x));
  EXPECT_TRUE(are_close(totals[0], 4 * x));
  (total.sum() + totals[0].sum().cpu()).backward();
  EXPECT_TRUE(are_close(x.grad(), torch::full_like(x, 8)));
}

TEST_P(OnRanks, CollectivesAreDifferentiable) {
  const auto x = batch(16).requires_grad_();
  const auto pieces = gpucomm::scatter(x, ranks);
  const auto blocks = x.view({4, 4, 4});
  const auto check = [&](const gpucomm::Tensors& results, const at::Tensor& expected) {
    const auto joined = gpucomm::gather(results, 0, home);
    EXPECT_TRUE(are_close(joined, expected));
    const auto gradient = [&](const at::Tensor& y) {
      return torch::autograd::grad({y.sin().sum()}, {x}, {}, /*retain_graph=*/true)[0];
    };
    EXPECT_TRUE(are_close(gradient(joined), gradient(expected)));
  };
  check(gpucomm::all_reduce(pieces, gpucomm::Reduction::kMean), blocks.mean(0).repeat({4, 1}));
  check(gpucomm::all_gather_into_tensor(pieces), x.repeat({4, 1}));
  check(gpucomm::reduce_scatter(pieces), blocks.sum(0));
  check(gpucomm::all_to_all_single(pieces), blocks.transpose(0, 1).flatten(0, 1));
}

TEST_P(OnRanks, BadArgumentsAreRefusedAndTheNextCallWorks) {
  expect_error("chunk_sizes is [1, 1, 1, 1]",
               [&] { gpucomm::scatter(batch(7), ranks, {{1, 1, 1, 1}}); });
  expect_error("tensor is undefined", [&] { gpucomm::broadcast({}, ranks); });
  EXPECT_EQ(gpucomm::scatter(batch(5), ranks).size(), 3);
}

TEST_P(OnRanks, ThreadsMayCallAtOnce) {
  std::vector<std::jthread> threads;
  for (int value = 0; value < 4; ++value) {
    threads.emplace_back([&, value] {
      for (int call = 0; call < 10; ++call) {
        const auto x = torch::full({1 << 16}, value).to(home);
        EXPECT_TRUE(are_close(gpucomm::all_reduce(gpucomm::broadcast(x, ranks))[3], 4 * x));
      }
    });
  }
}
