#include "clique.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "../../streams.h"

namespace gpucomm::nccl {
namespace {

using Table = std::map<std::vector<int>, std::vector<Communicator>>;

struct Cliques {
  // Held for a whole launch, which gives all collectives one order on every GPU.
  std::mutex mutex;
  // Held as well to change `by_gpus`, so that asking about it never waits for a launch or a start.
  std::mutex table_mutex;
  Table by_gpus;
  bool is_inherited = false;  // by a forked child
};

// Never destroyed: CUDA may have shut down by the time static destructors run.
Cliques& cliques() {
  static auto& all = *[] {
    pthread_atfork(nullptr, nullptr, [] { cliques().is_inherited = true; });
    return new Cliques;
  }();
  return all;
}

void check_result(Result result, const char* action, const GpuSet& gpus) {
  TORCH_CHECK(result == 0, "gpucomm: NCCL failed to ", action, " GPUs ", gpus, ": ",
              library()->error_string(result), ". Set NCCL_DEBUG=WARN to see why");
}

Table::iterator connect(const GpuSet& gpus) {
  std::vector<Communicator> communicators(gpus.size());
  check_result(library()->init_all(communicators.data(), static_cast<int>(gpus.size()),
                                   gpus.indices().data()),
               "connect", gpus);
  const std::lock_guard lock(cliques().table_mutex);
  return cliques().by_gpus.emplace(gpus.indices(), std::move(communicators)).first;
}

void abort_clique(Table::iterator clique) {
  std::ranges::for_each(clique->second, library()->abort);
  const std::lock_guard lock(cliques().table_mutex);
  cliques().by_gpus.erase(clique);
}

// An error that NCCL has met since an earlier launch returned.
Result pending_error(const std::vector<Communicator>& communicators) {
  Result error = 0;
  for (size_t rank = 0; rank < communicators.size() && error == 0; ++rank) {
    library()->async_error(communicators[rank], &error);
  }
  return error == kInProgress ? 0 : error;
}

}  // namespace

GpuSet::GpuSet(Devices gpus) {
  indices_.reserve(gpus.size());
  std::ranges::transform(gpus, std::back_inserter(indices_), &at::Device::index);
  std::ranges::sort(indices_);
  indices_.erase(std::unique(indices_.begin(), indices_.end()), indices_.end());
}

int GpuSet::rank_of(at::Device gpu) const {
  return static_cast<int>(std::ranges::find(indices_, gpu.index()) - indices_.begin());
}

std::ostream& operator<<(std::ostream& text, const GpuSet& gpus) {
  return text << at::ArrayRef<int>(gpus.indices());
}

const char* obstacle() {
  static const bool launches_block = c10::utils::get_env("CUDA_LAUNCH_BLOCKING") == "1";
  if (!library()) {
    return "this PyTorch has no NCCL library";
  }
  if (launches_block) {
    return "CUDA_LAUNCH_BLOCKING=1 would make NCCL hang";
  }
  return cliques().is_inherited ? "NCCL cannot be used after a fork" : nullptr;
}

bool is_connected(const GpuSet& gpus) {
  const std::lock_guard lock(cliques().table_mutex);
  return cliques().by_gpus.contains(gpus.indices());
}

void disconnect(const GpuSet& gpus) {
  const std::lock_guard lock(cliques().mutex);
  auto& by_gpus = cliques().by_gpus;
  if (const auto clique = by_gpus.find(gpus.indices()); clique != by_gpus.end()) {
    abort_clique(clique);
  }
}

void disconnect_all() {
  const std::lock_guard lock(cliques().mutex);
  while (!cliques().by_gpus.empty()) {
    abort_clique(cliques().by_gpus.begin());
  }
}

StreamHandle Group::stream_of(at::Device gpu) { return current_stream(gpu).native_handle(); }

void launch(const GpuSet& gpus, const std::function<void(Group&)>& fill) {
  auto& by_gpus = cliques().by_gpus;
  // NCCL selects the current device again when it is done, which would create a context on it.
  const c10::DeviceGuard guard(gpus.device(0));
  const std::lock_guard lock(cliques().mutex);
  auto clique = by_gpus.find(gpus.indices());
  if (clique == by_gpus.end()) {
    clique = connect(gpus);
  }
  // Either error leaves the communicators unusable. The next call connects anew.
  if (const Result error = pending_error(clique->second)) {
    abort_clique(clique);
    TORCH_CHECK(false, "gpucomm: NCCL failed during an earlier call on GPUs ", gpus, ": ",
                library()->error_string(error),
                ". Recent results on them cannot be trusted. Set NCCL_DEBUG=WARN to see why");
  }
  Group group(gpus, clique->second);
  {
    group.note(library()->group_start());
    const auto close = c10::make_scope_exit([&] { group.note(library()->group_end()); });
    fill(group);
  }
  const Result result = group.result();
  if (result != 0) {
    abort_clique(clique);
  }
  check_result(result, "launch on", gpus);
}

}  // namespace gpucomm::nccl
