// Clones of a `torch::nn` module, kept between steps.
//
// A C++ module's members are handles that cannot be pointed at other tensors. So each step gives
// the clones' own tensors the memory and the history of that step's copies.
#pragma once

#include <gpucomm/detail/step.h>

#include <list>
#include <mutex>

namespace gpucomm::detail {

// A module as it is now.
struct Survey {
  Survey(torch::nn::Module& root, std::string_view members);

  torch::nn::Module& root;
  Tensors tensors;            // each once
  std::vector<size_t> slots;  // for each registered tensor, its index in `tensors`
  std::string outline;        // differs if the clones of an earlier survey are out of date
};

// One clone for each rank.
class ReplicaSet {
 public:
  ReplicaSet(const Survey& survey, size_t ranks);

  // `copies` are the rank's versions of `survey.tensors`.
  torch::nn::Module& bind(size_t rank, const Survey& survey, const Tensors& copies);
  // Gives the masters any other memory that the first replica has given its tensors.
  void write_back(const Survey& survey) const;

  // Lets go of the last step's memory and history, unless its backward still needs them.
  bool try_unbind();

  const std::string outline;

 private:
  struct Replica {
    std::shared_ptr<torch::nn::Module> root;
    Tensors slots;
    std::vector<size_t> owners;  // of each slot's tensor, when no autograd node is among them
    bool is_bound = true;
  };

  std::vector<Replica> replicas_;
};

class ReplicaPool {
 public:
  // A set that no other step is using.
  std::unique_ptr<ReplicaSet> take(const Survey& survey, size_t ranks);
  void put_back(std::unique_ptr<ReplicaSet> set);
  void clear();

 private:
  std::mutex mutex_;
  std::list<std::unique_ptr<ReplicaSet>> sets_;  // the last used comes first
};

}  // namespace gpucomm::detail
