#include "replica_pool.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "../replicas/write_back.h"

namespace gpucomm::detail {
namespace {

using torch::nn::Module;
namespace variable = torch::autograd::impl;

// Enough for training and evaluation, with two forwards before each backward.
constexpr size_t kKeptSets = 4;

constexpr const char* kRule =
    "Each module must derive from torch::nn::Cloneable of its own type, and must make and register "
    "its parameters, buffers and submodules in reset()";

constexpr const char* kAssigned =
    " has been assigned another tensor than the one that it registered, which replicas cannot "
    "follow. Change parameters and buffers in place, with copy_ or set_data";

// Parents come before their children.
struct Contents {
  explicit Contents(Module& root) { add(root); }

  void add(Module& module) {
    modules.push_back(&module);
    first_tensors.push_back(tensors.size());
    std::ranges::move(module.parameters(/*recurse=*/false), std::back_inserter(tensors));
    std::ranges::move(module.buffers(/*recurse=*/false), std::back_inserter(tensors));
    for (const auto& child : module.children()) {
      add(*child);
    }
  }

  std::vector<Module*> modules;
  Tensors tensors;
  std::vector<size_t> first_tensors;  // where each module's begin
};

// `reset()` draws initial weights, which nothing will read.
std::shared_ptr<Module> clone_without_drawing(const Module& master, at::Device device) {
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  for (const auto place : {at::Device(at::kCPU), device}) {
    auto generator = at::globalContext().defaultGenerator(place);
    const std::lock_guard lock(generator.mutex());
    states.emplace_back(generator, generator.get_state());
  }
  const auto rewind = c10::make_scope_exit([&] {
    for (auto& [generator, state] : states) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    }
  });
  try {
    return master.clone();
  } catch (const c10::Error& error) {
    TORCH_CHECK_VALUE(false, "gpucomm.DataParallel: module is a ", master.name(),
                      ", which cannot be cloned. ", kRule, ". ", error.what_without_backtrace());
  }
}

// The clone of a pretrained embedding registers the very tensor that the original has.
template <typename Embedding>
void separate_pretrained(Contents& clone) {
  for (size_t i = 0; i < clone.modules.size(); ++i) {
    auto* embedding = dynamic_cast<Embedding*>(clone.modules[i]);
    if (embedding && embedding->options._weight().defined()) {
      embedding->options._weight({});
      embedding->weight = clone.tensors[clone.first_tensors[i]] = embedding->weight.variable_data();
      embedding->weight.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
    }
  }
}

void check_clone(const Contents& clone, const Contents& master) {
  const auto check = [&](bool holds, const Module& module, const char* fault) {
    TORCH_CHECK_VALUE(holds, "gpucomm.DataParallel: the clone of a ", module.name(), " ", fault,
                      ". ", kRule);
  };
  const auto& root = *master.modules[0];
  check(clone.modules.size() == master.modules.size() &&
            clone.tensors.size() == master.tensors.size(),
        root, "has other contents");
  for (size_t i = 0; i < master.modules.size(); ++i) {
    const auto& [own, original] = std::tie(*clone.modules[i], *master.modules[i]);
    check(typeid(own) == typeid(original), original, "has another type");
    check(&own != &original, original, "is the module itself");
  }
  for (size_t i = 0; i < master.tensors.size(); ++i) {
    check(!clone.tensors[i].is_same(master.tensors[i]), root, "shares a tensor with it");
    // The survey is one more owner of the master's. With fewer, no member refers to it.
    TORCH_CHECK_VALUE(master.tensors[i].use_count() > clone.tensors[i].use_count(),
                      "gpucomm.DataParallel: a member of ", root.name(), kAssigned);
  }
}

}  // namespace

Survey::Survey(Module& root, std::string_view members) : root(root) {
  Contents contents(root);
  std::ostringstream text;
  text << std::setprecision(17);
  for (const Module* module : contents.modules) {
    module->pretty_print(text);
    text.put(module->is_training());
  }
  std::unordered_map<c10::TensorImpl*, size_t> indices;
  for (auto& tensor : contents.tensors) {
    const auto [entry, is_new] = indices.emplace(tensor.unsafeGetTensorImpl(), tensors.size());
    slots.push_back(entry->second);
    if (is_new) {
      tensors.push_back(std::move(tensor));
    }
  }
  text << slots.size() << members;
  text.write(reinterpret_cast<const char*>(contents.modules.data()),
             std::ssize(contents.modules) * sizeof(Module*));
  outline = std::move(text).str();
}

ReplicaSet::ReplicaSet(const Survey& survey, size_t ranks) : outline(survey.outline) {
  const c10::InferenceMode ordinary_tensors(false);
  const Contents master(survey.root);
  const auto device = master.tensors.empty() ? at::kCPU : master.tensors[0].device();
  for (size_t rank = 0; rank < ranks; ++rank) {
    auto root = clone_without_drawing(survey.root, device);
    Contents clone(*root);
    separate_pretrained<torch::nn::EmbeddingImpl>(clone);
    separate_pretrained<torch::nn::EmbeddingBagImpl>(clone);
    check_clone(clone, master);
    for (size_t i = 0; i < master.modules.size(); ++i) {
      if (clone.modules[i]->is_training() != master.modules[i]->is_training()) {
        clone.modules[i]->train(master.modules[i]->is_training());
      }
    }
    auto& replica = replicas_.emplace_back(Replica{std::move(root), std::move(clone.tensors), {}});
    for (const auto& slot : replica.slots) {
      slot.set_requires_grad(false);
      replica.owners.push_back(slot.use_count());
    }
    try_unbind();
  }
}

Module& ReplicaSet::bind(size_t rank, const Survey& survey, const Tensors& copies) {
  const c10::InferenceMode ordinary_tensors(false);
  auto& replica = replicas_[rank];
  replica.is_bound = true;
  for (size_t i = 0; i < replica.slots.size(); ++i) {
    const auto& [slot, copy] = std::tie(replica.slots[i], copies[survey.slots[i]]);
    if (fits_in_bucket(copy)) {  // as `set_data` does, without its checks
      slot.unsafeGetTensorImpl()->shallow_copy_from(copy.getIntrusivePtr());
    } else {
      slot.set_data(copy);
    }
    slot.unsafeGetTensorImpl()->set_version_counter(variable::version_counter(copy));
    if (copy.requires_grad()) {
      variable::set_gradient_edge(slot, variable::gradient_edge(copy));
    }
  }
  return *replica.root;
}

void ReplicaSet::write_back(const Survey& survey) const {
  for (size_t i = 0; i < survey.slots.size(); ++i) {
    TORCH_CHECK_VALUE(replicas_[0].slots[i].use_count() >= replicas_[0].owners[i],
                      "gpucomm.DataParallel: in forward, a member of ", survey.root.name(),
                      kAssigned);
    adopt_data(survey.tensors[survey.slots[i]], replicas_[0].slots[i]);
  }
}

bool ReplicaSet::try_unbind() {
  const auto is_needed = [](const Replica& replica) {
    return replica.is_bound &&
           !std::ranges::equal(replica.slots, replica.owners, {}, &at::Tensor::use_count);
  };
  if (std::ranges::any_of(replicas_, is_needed)) {
    return false;
  }
  const c10::InferenceMode ordinary_tensors(false);
  const auto nothing = at::empty({0});
  for (auto& replica : replicas_) {
    if (std::exchange(replica.is_bound, false)) {
      for (const auto& slot : replica.slots) {
        variable::set_gradient_edge(slot, {});
        if (fits_in_bucket(slot)) {
          slot.unsafeGetTensorImpl()->shallow_copy_from(nothing.getIntrusivePtr());
        }
      }
    }
  }
  return true;
}

std::unique_ptr<ReplicaSet> ReplicaPool::take(const Survey& survey, size_t ranks) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<ReplicaSet> found;
  for (auto& set : sets_) {
    if (set->try_unbind() && !found && set->outline == survey.outline) {
      found = std::move(set);
    }
  }
  sets_.remove(nullptr);
  return found ? std::move(found) : std::make_unique<ReplicaSet>(survey, ranks);
}

void ReplicaPool::put_back(std::unique_ptr<ReplicaSet> set) {
  const std::lock_guard lock(mutex_);
  sets_.push_front(std::move(set));
  sets_.resize(std::min(sets_.size(), kKeptSets));
}

void ReplicaPool::clear() {
  const std::lock_guard lock(mutex_);
  sets_.clear();
}

}  // namespace gpucomm::detail
