// TorchScript values can be taken apart, so a script module's replicas are made anew on each call.
#include "script.h"

#include <algorithm>
#include <unordered_map>

#include "../replicas/write_back.h"

namespace gpucomm::detail {
namespace {

class Replacer {
 public:
  explicit Replacer(const Replace& replace) : replace_(replace) {}

  c10::IValue operator()(const c10::IValue& value) {
    if (value.isTensor()) {
      return replace_(value.toTensor(), false);
    }
    if (value.isTuple()) {
      const auto& tuple = value.toTupleRef();
      std::vector<c10::IValue> items;
      for (const auto& item : tuple.elements()) {
        items.push_back((*this)(item));
      }
      return tuple.type()->name() ? c10::ivalue::Tuple::createNamed(std::move(items), tuple.type())
                                  : c10::ivalue::Tuple::create(std::move(items));
    }
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const auto& item : value.toListRef()) {
        list.push_back((*this)(item));
      }
      return list;
    }
    if (value.isGenericDict()) {
      auto dict = value.toGenericDict().copy();
      for (const auto& entry : dict) {
        entry.setValue((*this)(entry.value()));
      }
      return dict;
    }
    return value.isObject() && !value.isCustomClass() ? copy_of(value.toObjectRef()) : value;
  }

 private:
  c10::IValue copy_of(const c10::ivalue::Object& object) {
    if (const auto found = copies_.find(&object); found != copies_.end()) {
      return found->second;
    }
    const auto copy = copies_[&object] = object.copy();
    for (size_t i = 0; i < object.slots().size(); ++i) {
      copy->setSlot(i, (*this)(object.getSlot(i)));
    }
    return copy;
  }

  const Replace& replace_;
  std::unordered_map<const c10::ivalue::Object*, c10::intrusive_ptr<c10::ivalue::Object>> copies_;
};

}  // namespace

c10::IValue replace_in_ivalue(const c10::IValue& value, const Replace& replace) {
  return Replacer(replace)(value);
}

void write_back_script(c10::ivalue::Object& master, const std::vector<ScriptObject>& replicas) {
  for (size_t i = 0; i < master.slots().size(); ++i) {
    const auto& [old, now] = std::tie(master.getSlot(i), replicas[0]->getSlot(i));
    const auto agrees = [&, i](const ScriptObject& other) {
      return other->getSlot(i) == replicas[0]->getSlot(i);
    };
    if (old.isModule() && now.isModule()) {
      std::vector<ScriptObject> children;
      for (const auto& replica : replicas) {
        children.push_back(replica->getSlot(i).toObject());
      }
      write_back_script(old.toObjectRef(), children);
    } else if (old.isTensor() && now.isTensor()) {
      const auto& [tensor, copy] = std::tie(old.toTensor(), now.toTensor());
      if (tensor.defined() && copy.defined() && !copy.requires_grad() &&
          copy.sizes() == tensor.sizes() && copy.dtype() == tensor.dtype() &&
          copy.is_inference() == tensor.is_inference()) {
        adopt_data(tensor, copy);
      }
    } else if ((now.isInt() || now.isDouble()) && now != old &&
               std::ranges::all_of(replicas, agrees)) {
      master.setSlot(i, now);
    }
  }
}

std::shared_ptr<torch::nn::Module> as_nn_module(const torch::jit::Module& module) {
  auto holder = std::make_shared<torch::nn::Module>("torch::jit::Module");
  for (const auto& [name, tensor] : module.named_parameters(/*recurse=*/false)) {
    holder->register_parameter(name, tensor, tensor.requires_grad());
  }
  for (const auto& [name, tensor] : module.named_buffers(/*recurse=*/false)) {
    holder->register_buffer(name, tensor);
  }
  for (const auto& [name, child] : module.named_children()) {
    holder->register_module(name, as_nn_module(child));
  }
  return holder;
}

}  // namespace gpucomm::detail
