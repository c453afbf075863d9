#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn.h>
#include <torch/optim.h>
#include <torch/serialize.h>

#include <atomic>
#include <set>
#include <thread>

#include "ranks.h"

namespace {

namespace nn = torch::nn;
using at::Tensor;

// Two layers that share a bias, one more that is frozen, and a forward that the test supplies.
struct Calls : nn::Cloneable<Calls> {
  using Function = std::function<Tensor(Calls&, const Tensor&)>;

  explicit Calls(Function function) : function(std::move(function)) { reset(); }

  void reset() override {
    a = register_module("a", nn::Linear(4, 4));
    b = register_module("b", nn::Linear(4, 4));
    bias = register_parameter("bias", a->bias);
    frozen = register_parameter("frozen", torch::rand({4}), /*requires_grad=*/false);
    ++resets;
  }

  Tensor forward(const Tensor& x) { return function(*this, x); }

  static inline std::atomic<int> resets = 0;
  Function function;
  nn::Linear a{nullptr}, b{nullptr};
  Tensor bias, frozen;
  float scale = 1;
};

Tensor two_layers(Calls& self, const Tensor& x) {
  return self.b(self.a(x).tanh() * self.frozen) * self.scale + self.bias;
}

std::shared_ptr<Calls> seeded(at::Device device, Calls::Function function = two_layers) {
  torch::manual_seed(1);
  auto module = std::make_shared<Calls>(std::move(function));
  module->to(device);
  return module;
}

Tensor loss_of(const Tensor& output) {
  return (output.flatten() * torch::linspace(-1, 2, output.numel(), output.options())).sin().sum();
}

TEST_P(OnRanks, TrainingEqualsTheUnwrappedModule) {
  const auto plain = seeded(home);
  gpucomm::DataParallel model(seeded(home), ranks);
  const int resets = Calls::resets;
  torch::optim::AdamW ours(model->parameters()), theirs(plain->parameters());
  for (const int64_t rows : {8, 7, 1, 0, 3, 9}) {
    const auto x = batch(rows);
    const auto output = model(x), expected = plain->forward(x);
    EXPECT_TRUE(are_close(output, expected));
    (loss_of(output) + loss_of(expected)).backward();
    for (auto* optimizer : {&ours, &theirs}) {
      optimizer->step();
    }
    expect_same_state(model->parameters(), plain->parameters());
  }
  EXPECT_EQ(Calls::resets, resets);
}

TEST_P(OnRanks, AnUnusedLayerGetsNoGradient) {
  gpucomm::DataParallel model(seeded(home, [](Calls& self, const Tensor& x) { return self.a(x); }),
                              ranks);
  model(batch(8)).sum().backward();
  EXPECT_TRUE(model->module->a->weight.grad().defined());
  EXPECT_FALSE(model->module->b->weight.grad().defined());
}

TEST_P(OnRanks, SeveralForwardsMayPrecedeADoubleBackward) {
  const auto plain = seeded(home);
  gpucomm::DataParallel model(seeded(home), ranks);
  const auto x = batch(7).requires_grad_();
  const auto run = [&](auto forward) {
    auto y = x;
    for (int call = 0; call < 6; ++call) {
      y = forward(y);
    }
    torch::autograd::grad({loss_of(y)}, {x}, {}, true, /*create_graph=*/true)[0]
        .square()
        .sum()
        .backward();
  };
  run([&](const Tensor& y) { return model(y); });
  run([&](const Tensor& y) { return plain->forward(y); });
  expect_same_state(model->parameters(), plain->parameters());
}

TEST_P(OnRanks, ABackwardAfterTheWeightsChangedThrows) {
  gpucomm::DataParallel model(seeded(home), ranks);
  const auto loss = model(batch(8)).sum();
  model->module->b->weight.detach().add_(1);
  expect_error("modified by an inplace operation", [&] { loss.backward(); });
}

TEST_P(OnRanks, ChangesBetweenStepsAreFollowed) {
  const auto module = seeded(home);
  gpucomm::DataParallel model(module, ranks);
  const std::vector<std::function<void()>> changes = {
      [&] { module->scale = 3; },
      [&] { module->frozen.data().mul_(2); },
      [&] { module->a->weight.set_requires_grad(false); },
      [&] { module->b = module->replace_module("b", nn::Linear(4, 4)); },
      [&] { module->to(torch::kDouble); },
  };
  for (const auto& change : changes) {
    change();
    module->to(home);
    const auto x = batch(7).to(module->bias.dtype());
    EXPECT_TRUE(are_close(model(x), module->forward(x)));
  }
}

TEST_P(OnRanks, OptionsAndModesOfLayersAreFollowed) {
  nn::Dropout dropout(0);
  gpucomm::DataParallel model(nn::Sequential(dropout), ranks);
  const auto x = batch(8);
  EXPECT_TRUE(are_close(model(x), x));
  dropout->options.p(1);
  EXPECT_TRUE(are_close(model(x), 0 * x));
  model->eval();
  EXPECT_TRUE(are_close(model(x), x));
}

TEST_P(OnRanks, RefreshFollowsAnyOtherMember) {
  const auto inner = seeded(home);
  gpucomm::DataParallel model(nn::Sequential(inner), ranks);
  inner->scale = 2;
  model->refresh();
  const auto x = batch(8);
  EXPECT_TRUE(are_close(model(x), inner->forward(x)));
}

TEST_P(OnRanks, BatchNormKeepsTheFirstReplicasStatistics) {
  nn::BatchNorm1d plain(4);
  gpucomm::DataParallel model(nn::BatchNorm1d(4), ranks);
  plain->to(home);
  model->to(home);
  for (int step = 0; step < 2; ++step) {
    const auto x = batch(12);
    model(x);
    plain(x.slice(0, 0, 3));
  }
  expect_same_state(model->buffers(), plain->buffers());
  model->eval();
  plain->eval();
  const auto x = batch(7);
  EXPECT_TRUE(are_close(model(x), plain(x)));
}

struct Several : nn::Cloneable<Several> {
  void reset() override {}

  std::tuple<Tensor, std::vector<Tensor>, std::optional<Tensor>> forward(
      const std::pair<Tensor, Tensor>& both, const Tensor& table, const Tensor& scale, int shift) {
    return {both.first.mm(table) * scale + shift, {both.second, both.first.sum()}, std::nullopt};
  }
};

TEST_P(OnRanks, SeveralInputsAndOutputs) {
  gpucomm::DataParallel model(std::make_shared<Several>(), ranks, {.output_device = at::kCPU});
  const auto x = batch(6), y = batch(6), table = batch(4), scale = torch::tensor(2.0);
  const auto [product, list, nothing] = model(std::pair(x, y), gpucomm::Whole{table}, scale, 1);
  EXPECT_TRUE(product.is_cpu());
  EXPECT_TRUE(are_close(product, x.mm(table) * 2 + 1));
  EXPECT_TRUE(are_close(list[0], y));
  EXPECT_TRUE(are_close(list[1], x.view({3, -1}).sum(1)));
  EXPECT_FALSE(nothing);
  expect_error("[0] has 6 rows and the arguments' tensors[2] has 4",
               [&] { model(std::pair(x, y), table, scale, 1); });
}

TEST_P(OnRanks, ARecurrentLayerWithItsBatchOnDim1) {
  nn::RNN rnn(4, 3);
  rnn->to(home);
  gpucomm::DataParallel model(rnn, ranks, {.dim = 1});
  const auto x = batch(14).view({2, 7, 4});
  const auto [output, state] = model(x);
  EXPECT_TRUE(are_close(output, std::get<0>(rnn(x))));
  EXPECT_TRUE(are_close(state, std::get<1>(rnn(x))));
}

TEST_P(OnRanks, GradModeInferenceModeAndAutocastReachTheReplicas) {
  std::atomic<int> with_grad = 0;
  const auto note = [&](Calls& self, const Tensor& x) {
    with_grad += at::GradMode::is_enabled();
    return self.a(x);
  };
  gpucomm::DataParallel model(seeded(home, note), ranks);
  if (const torch::NoGradGuard no_grad; true) {
    EXPECT_FALSE(model(batch(8)).requires_grad());
  }
  if (const c10::InferenceMode inference; true) {
    EXPECT_TRUE(model(batch(8)).is_inference());
  }
  EXPECT_EQ(with_grad, 0);
  const auto set_autocast = [](bool on) {
    for (const auto type : {at::kCPU, at::kCUDA}) {
      at::autocast::set_autocast_enabled(type, on);
      at::autocast::set_autocast_dtype(type, at::kBFloat16);
    }
  };
  set_autocast(true);
  const auto restore = c10::make_scope_exit([&] { set_autocast(false); });
  const auto x = batch(8), before = model(x);
  EXPECT_EQ(before.dtype(), at::kBFloat16);
  EXPECT_EQ(with_grad, 4);
  model->module->a->weight.detach().zero_();
  EXPECT_FALSE(model(x).equal(before));
}

TEST_P(OnRanks, AReplicasExceptionKeepsItsTypeAndTheNextStepWorks) {
  const auto fail = [](Calls& self, const Tensor& x) {
    TORCH_CHECK_INDEX(x.size(0) != 1, "one row");
    return x.size(0) == 3 ? throw std::domain_error("three rows") : self.a(x);
  };
  gpucomm::DataParallel model(seeded(home, fail), ranks);
  EXPECT_THROW(model(batch(7)), c10::IndexError);
  expect_error(c10::str("in replica 3 on device ", ranks[3]), [&] { model(batch(7)); });
  EXPECT_THROW(model(batch(12)), std::domain_error);
  EXPECT_EQ(model(batch(8)).size(0), 8);
}

TEST_P(OnRanks, TheWrapperDrawsNoRandomNumbers) {
  const auto module = seeded(home);
  const auto x = batch(8);
  torch::manual_seed(2);
  const auto expected = torch::rand({4});
  torch::manual_seed(2);
  gpucomm::DataParallel(module, ranks)(x);
  EXPECT_TRUE(are_close(torch::rand({4}), expected));
}

TEST_P(OnRanks, SavingAndLoading) {
  gpucomm::DataParallel saved(nn::Linear(4, 4), ranks), loaded(nn::Linear(4, 4), ranks);
  saved->to(home);
  std::stringstream file;
  torch::save(saved, file);
  torch::load(loaded, file, home);
  const auto x = batch(7);
  EXPECT_TRUE(are_close(loaded(x), saved->module->forward(x)));
  EXPECT_TRUE(loaded->named_parameters().contains("module.weight"));
}

TEST_P(OnRanks, EachDeviceKeepsOneThread) {
  std::mutex mutex;
  std::set<std::thread::id> threads;
  const auto note = [&](Calls&, const Tensor& x) {
    const std::lock_guard lock(mutex);
    threads.insert(std::this_thread::get_id());
    return x;
  };
  gpucomm::DataParallel model(seeded(home, note), ranks);
  for (int step = 0; step < 20; ++step) {
    model(batch(8));
  }
  EXPECT_LE(threads.size(), std::unordered_set(ranks.begin(), ranks.end()).size());
  EXPECT_EQ(threads.size() > 1, ranks[1] != home);
}

TEST_P(OnRanks, ThreadsMayShareAWrapper) {
  const auto module = seeded(home);
  gpucomm::DataParallel model(module, ranks);
  if (home.is_cuda()) {
    torch::cuda::synchronize(home.index());  // the threads have other streams
  }
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      const torch::NoGradGuard no_grad;
      for (int call = 0; call < 10; ++call) {
        const auto x = batch(7);
        EXPECT_TRUE(are_close(model(x), module->forward(x)));
      }
    });
  }
}

TEST_P(OnRanks, OneRankRunsTheModuleItself) {
  gpucomm::DataParallel model(seeded(home, [](Calls&, const Tensor& x) { return x.sum(); }),
                              {home});
  const auto x = batch(3);
  EXPECT_TRUE(are_close(model(x.cpu()), x.sum()));
}

TEST_P(OnRanks, EventCallsDoNotGrowWithTheLayers) {
  if (!cudasim::is_present()) {
    GTEST_SKIP() << "reads the counters of tests/simulator/run.py";
  }
  const auto event_calls = [&](int layers) {
    nn::Sequential stack;
    for (int layer = 0; layer < layers; ++layer) {
      stack->push_back(nn::Linear(4, 4));
    }
    stack->to(home);
    gpucomm::DataParallel model(stack, ranks);
    cudasim::Report report;
    for (int step = 0; step < 2; ++step) {
      model(batch(8)).sum().backward();
      report = cudasim::take_report();
      EXPECT_TRUE(report.races.empty());
    }
    return report.counts["event_calls"];
  };
  EXPECT_LE(event_calls(40), event_calls(2) + 16);  // the allocator may create a few
}

TEST_P(OnRanks, APretrainedEmbeddingIsTrained) {
  auto embedding =
      nn::Embedding::from_pretrained(batch(3), nn::EmbeddingFromPretrainedOptions().freeze(false));
  gpucomm::DataParallel model(embedding, ranks);
  const auto indices = torch::arange(6).remainder(3).to(home), output = model(indices);
  EXPECT_TRUE(are_close(output, embedding(indices)));
  output.sum().backward();
  EXPECT_TRUE(are_close(embedding->weight.grad(), torch::full({3, 4}, 2.0)));
}

TEST_P(OnRanks, AssigningAMemberAnotherTensorIsRefused) {
  const auto tied = seeded(home);
  tied->b->weight = tied->a->weight;
  expect_error("assigned another tensor", [&] { gpucomm::DataParallel(tied, ranks); });
  const auto assign = [](Calls& self, const Tensor& x) {
    return x + (self.frozen = self.frozen + 1);
  };
  gpucomm::DataParallel model(seeded(home, assign), ranks);
  for (int call = 0; call < 2; ++call) {
    expect_error("in forward, a member", [&] { model(batch(8)); });
  }
}

struct NotCloneable : nn::Module {
  Tensor forward(const Tensor& x) { return x; }
};

struct Sliced : nn::LinearImpl {
  Sliced() : LinearImpl(4, 4) {}
};

struct MadeInConstructor : nn::Cloneable<MadeInConstructor> {
  MadeInConstructor() { register_module("a", nn::Linear(4, 4)); }
  void reset() override {}
};

struct KeepsItsTensor : nn::Cloneable<KeepsItsTensor> {
  KeepsItsTensor() { reset(); }
  void reset() override { register_parameter("weight", weight); }
  Tensor weight = torch::ones({1});
};

TEST_P(OnRanks, ModulesThatCannotBeReplicatedAreRefused) {
  expect_error("NotCloneable, which cannot be cloned",
               [&] { gpucomm::DataParallel(std::make_shared<NotCloneable>(), ranks); });
  expect_error("in reset()",
               [&] { gpucomm::DataParallel(std::make_shared<MadeInConstructor>(), ranks); });
  expect_error("has another type",
               [&] { gpucomm::DataParallel(std::make_shared<Sliced>(), ranks); });
  expect_error("shares a tensor",
               [&] { gpucomm::DataParallel(std::make_shared<KeepsItsTensor>(), ranks); });
  expect_error("module is null", [&] { gpucomm::DataParallel(std::shared_ptr<Sliced>(), ranks); });
  expect_error("devices[0] is cuda:99", [&] { gpucomm::DataParallel(nn::ReLU(), {gpu(99)}); });
  if (home.is_cuda()) {
    expect_error("module.weight is on cpu",
                 [&] { gpucomm::DataParallel(nn::Linear(4, 4), ranks)(batch(4)); });
  }
}

}  // namespace
