#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <gpucomm/detail/step.h>

#include <algorithm>
#include <unordered_map>

#include "../checks.h"
#include "../coalesced.h"
#include "../replicas/workers.h"
#include "../streams.h"
#include "../transports/transport.h"
#include "replica_pool.h"
#include "script.h"

namespace gpucomm::detail {
namespace {

const Check& checks() {
  static const Check check("DataParallel");
  return check;
}

std::vector<at::Device> chosen_devices(std::vector<at::Device> devices) {
  if (devices.empty()) {
    for (int index = 0; index < gpu_count(); ++index) {
      devices.emplace_back(at::kCUDA, index);
    }
  }
  return devices.empty() ? std::vector{at::Device(at::kCPU)} : checks().devices(devices);
}

void check_placement(const std::string& name, const at::Tensor& tensor, at::Device device) {
  checks().that(tensor.device() == device, "module.", name, " is on ", tensor.device(),
                ", but the module must have its parameters and buffers on devices[0], which is ",
                device);
}

bool is_split(const Input& input) {
  return !input.is_whole && input.tensor.defined() && input.tensor.dim() > 0;
}

}  // namespace

Step::Step(std::vector<at::Device> devices, const DataParallelOptions& options)
    : devices_(chosen_devices(std::move(devices))),
      output_device_(
          checks().device(options.output_device.value_or(devices_[0]), {"output_device"})),
      dim_(options.dim),
      workers_(std::make_unique<Workers>()),
      pool_(std::make_unique<ReplicaPool>()) {}

Step::~Step() = default;

void Step::prepare(torch::nn::Module& module, std::string_view members) {
  pool_->put_back(pool_->take(Survey(module, members), devices_.size()));
}

void Step::forget_replicas() { pool_->clear(); }

Tensors Step::run(torch::nn::Module& module, std::string_view members, at::ArrayRef<Input> inputs,
                  const Call<torch::nn::Module>& call) {
  const Survey survey(module, members);
  if (std::ranges::count(survey.tensors, devices_[0], &at::Tensor::device) <
      std::ssize(survey.tensors)) {
    for (const auto& table : {module.named_parameters(), module.named_buffers()}) {
      for (const auto& entry : table) {
        check_placement(entry.key(), entry.value(), devices_[0]);
      }
    }
  }
  const auto shares = scatter(inputs);
  if (devices_.size() == 1) {
    return gather(apply(1, [&](size_t) { return call(0, module, shares[0]); }));
  }
  auto replicas = pool_->take(survey, devices_.size());
  const auto copies = send(survey.tensors, shares.size());
  const auto outputs = apply(shares.size(), [&](size_t rank) {
    return call(rank, replicas->bind(rank, survey, copies[rank]), shares[rank]);
  });
  replicas->write_back(survey);
  pool_->put_back(std::move(replicas));  // not after an exception, which may have left them broken
  return gather(outputs);
}

Tensors Step::run(torch::jit::Module& module, at::ArrayRef<Input> inputs,
                  const Call<torch::jit::Module>& call) {
  for (const auto& [name, tensor] : module.named_parameters()) {
    check_placement(name, tensor, devices_[0]);
  }
  for (const auto& [name, tensor] : module.named_buffers()) {
    check_placement(name, tensor, devices_[0]);
  }
  const auto shares = scatter(inputs);
  if (devices_.size() == 1) {
    return gather(apply(1, [&](size_t) { return call(0, module, shares[0]); }));
  }
  Tensors masters;
  std::unordered_map<c10::TensorImpl*, size_t> indices;
  replace_in_ivalue(module._ivalue(), [&](const at::Tensor& tensor, bool) {
    if (tensor.defined() && tensor.device() == devices_[0] &&
        indices.emplace(tensor.unsafeGetTensorImpl(), masters.size()).second) {
      masters.push_back(tensor);
    }
    return tensor;
  });
  const auto copies = send(masters, shares.size());
  std::vector<ScriptObject> replicas(shares.size());
  const auto outputs = apply(shares.size(), [&](size_t rank) {
    const auto copy_of = [&](const at::Tensor& tensor, bool) {
      const auto found = indices.find(tensor.unsafeGetTensorImpl());
      return found == indices.end() ? tensor : copies[rank][found->second];
    };
    replicas[rank] = replace_in_ivalue(module._ivalue(), copy_of).toObject();
    torch::jit::Module replica(replicas[rank]);
    return call(rank, replica, shares[rank]);
  });
  write_back_script(*module._ivalue(), replicas);
  return gather(outputs);
}

// Returns the tensors of each replica that gets any rows.
std::vector<Tensors> Step::scatter(at::ArrayRef<Input> inputs) const {
  const Name name{"the arguments' tensors"};
  std::optional<size_t> first;
  int64_t rows = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& tensor = inputs[i].tensor;
    if (tensor.defined()) {
      checks().tensor(tensor, name[i]);
    }
    if (is_split(inputs[i])) {
      const int64_t own = tensor.size(checks().dim(dim_, tensor, name[i]));
      rows = first ? rows : own;
      first = first.value_or(i);
      checks().that(own == rows, name[*first], " has ", rows, " rows and ", name[i], " has ", own,
                    ", but tensors that are split must have equally many. Pass "
                    "gpucomm::Whole{tensor} to give every replica all of one");
    }
  }
  const auto sizes = chunk_sizes(rows, rows == 0 ? 1 : std::ssize(devices_));
  const auto ranks = Devices(devices_).slice(0, sizes.size());
  const transports::PassingDeviceSet passing(ranks.size() < devices_.size());
  std::vector<Tensors> shares(ranks.size());
  for (const auto& input : inputs) {
    Tensors parts(ranks.size());
    if (input.tensor.defined()) {
      parts = is_split(input) ? gpucomm::scatter(input.tensor, ranks, sizes, dim_)
                              : broadcast(input.tensor, ranks);
    }
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      shares[rank].push_back(std::move(parts[rank]));
    }
  }
  return shares;
}

std::vector<Tensors> Step::send(at::TensorList masters, size_t ranks) const {
  const c10::InferenceMode ordinary_tensors(false);  // the clones outlive this call's mode
  const transports::PassingDeviceSet passing(ranks < devices_.size());
  return broadcast_in_buckets(masters, Devices(devices_).slice(0, ranks), kDefaultBufferSize,
                              Sharing::kReplicas);
}

std::vector<Output> Step::apply(size_t ranks, const std::function<Output(size_t)>& call) {
  const auto devices = Devices(devices_).slice(0, ranks);
  std::vector<Output> outputs(ranks);
  std::vector<std::exception_ptr> errors(ranks);
  const auto run_lane = [&](const Lane& lane) {
    for (const size_t rank : lane) {
      try {
        const c10::DeviceGuard guard(devices[rank]);
        outputs[rank] = call(rank);
        continue;
      } catch (c10::Error& error) {
        error.add_context(c10::str("in replica ", rank, " on device ", devices[rank]));
        errors[rank] = std::current_exception();
      } catch (...) {
        errors[rank] = std::current_exception();
      }
      return;
    }
  };
  const auto lanes = lanes_of(devices);
  {
    std::vector<std::shared_future<void>> jobs;
    const auto wait =
        c10::make_scope_exit([&] { std::ranges::for_each(jobs, &std::shared_future<void>::wait); });
    jobs.reserve(lanes.size());
    for (size_t i = 1; i < lanes.size(); ++i) {
      jobs.push_back(workers_->start([&, i] { run_lane(lanes[i]); }, devices));
    }
    run_lane(lanes[0]);
    std::ranges::for_each(jobs, &std::shared_future<void>::get);
  }
  for (const auto& error : errors) {
    if (error) {
      std::rethrow_exception(error);
    }
  }
  return outputs;
}

Tensors Step::gather(const std::vector<Output>& outputs) const {
  const auto& first = outputs[0];
  for (size_t rank = 1; rank < outputs.size(); ++rank) {
    const auto& [tensors, rest] = outputs[rank];
    checks().that(
        rest == first.rest && std::ranges::equal(tensors, first.tensors, {}, &at::Tensor::defined,
                                                 &at::Tensor::defined),
        "replica ", rank, " returned ", tensors.size(), " tensors ", rest,
        " and replica 0 returned ", first.tensors.size(), " ", first.rest,
        ", but their outputs must match apart from the rows of the tensors");
  }
  Tensors joined = first.tensors;
  for (size_t i = 0; i < joined.size(); ++i) {
    if (!joined[i].defined() || (devices_.size() == 1 && joined[i].device() == output_device_)) {
      continue;
    }
    if (devices_.size() == 1) {
      joined[i] = broadcast(joined[i], output_device_)[0];
      continue;
    }
    const bool is_scalar = joined[i].dim() == 0;
    Tensors parts;
    for (const auto& output : outputs) {
      parts.push_back(is_scalar ? output.tensors[i].unsqueeze(0) : output.tensors[i]);
    }
    joined[i] = gpucomm::gather(parts, is_scalar ? 0 : dim_, output_device_);
  }
  return joined;
}

}  // namespace gpucomm::detail
