#include <torch/optim.h>

#include "ranks.h"

namespace {

torch::jit::Module script_module(at::Device device) {
  torch::manual_seed(3);
  torch::jit::Module layer("Layer");
  const auto weight = torch::randn({4, 4}).to(device).requires_grad_();
  layer.register_parameter("weight", weight, /*is_buffer=*/false);
  layer.register_attribute("listed", c10::ListType::ofTensors(), gpucomm::Tensors{weight});
  layer.define("def forward(self, x):\n  return x.mm(self.weight).tanh().mm(self.listed[0])\n");
  torch::jit::Module module("Net");
  module.register_module("layer", layer);
  module.register_attribute("training", c10::BoolType::get(), true);
  layer.register_attribute("training", c10::BoolType::get(), true);
  module.register_buffer("calls", torch::zeros({1}).to(device));
  module.register_buffer("assigned", torch::zeros({1}).to(device));
  module.register_attribute("count", c10::IntType::get(), 0);
  module.define(R"(
    def forward(self, x, shift, count_rows: bool):
        self.calls.add_(1)
        self.assigned = self.assigned + 1
        self.count += 1
        rows = x.size(0) if count_rows else 0
        return {"y": self.layer.forward(x) + shift}, self.training, rows
  )");
  return module;
}

at::Tensor y_of(const c10::IValue& output) {
  return output.toTupleRef().elements()[0].toGenericDict().at("y").toTensor();
}

TEST_P(OnRanks, AScriptModuleTrainsAsItDoesUnwrapped) {
  auto plain = script_module(home);
  gpucomm::DataParallel model(script_module(home), ranks);
  const gpucomm::Tensors weights{plain.attr("layer").toModule().attr("weight").toTensor()};
  torch::optim::SGD ours(model->parameters(), 0.01), theirs(weights, 0.01);
  for (const int64_t rows : {8, 7, 1, 9}) {
    const auto x = batch(rows), shift = batch(1);
    const auto output = y_of(model(x, gpucomm::Whole{shift}, false));
    const auto expected = y_of(plain.forward({x, shift, false}));
    EXPECT_TRUE(are_close(output, expected));
    (output.sin().sum() + expected.sin().sum()).backward();
    ours.step();
    theirs.step();
    expect_same_state(model->parameters(), weights);
  }
  EXPECT_EQ(model->named_buffers()["module.calls"].item<float>(), 4);
  EXPECT_EQ(model->named_buffers()["module.assigned"].item<float>(), 4);
  EXPECT_EQ(model->module->attr("count").toInt(), 4);
}

TEST_P(OnRanks, AScriptModulesOtherOutputsMustAgree) {
  gpucomm::DataParallel model(script_module(home), ranks);
  model->eval();
  const auto output = model(std::vector<c10::IValue>{batch(8), batch(8), true});
  EXPECT_FALSE(output.toTupleRef().elements()[1].toBool());
  EXPECT_EQ(output.toTupleRef().elements()[2].toInt(), 2);
  expect_error("their outputs must match", [&] { model(batch(7), batch(7), true); });
}

}  // namespace
