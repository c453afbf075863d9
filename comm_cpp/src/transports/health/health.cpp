#include "health.h"

#include <c10/util/env.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "../../streams.h"
#include "ledger.h"
#include "probes.h"

namespace gpucomm::transports::health {
namespace {

constexpr Seconds kDefaultLimit{30};
// Starting NCCL has been seen to take a minute on a sound machine.
constexpr int kNcclLimitFactor = 5;
constexpr size_t kMostGpus = 128;

constexpr char kLikelyCause[] =
    "This machine advertises peer access that does not work. The usual causes are PCIe ACS, an "
    "IOMMU that is not in passthrough mode, and consumer GPUs";

struct Records {
  Ledger pairs;
  Ledger cliques;
  // Repeats the sound verdicts of `pairs` without a lock, since every call asks about every pair.
  std::array<std::array<std::atomic<bool>, kMostGpus>, kMostGpus> is_sound;
  std::atomic<bool> has_warned_of_pairs;
  std::atomic<bool> has_warned_of_nccl;
};

// Never destroyed: a probe that hangs may outlive static destructors.
Records& records() {
  static auto& all = *new Records();
  return all;
}

Seconds check_limit() { return time_limit("GPUCOMM_CHECK_TIMEOUT", kDefaultLimit); }

// Reading a GPU's current stream does not touch the GPU.
bool is_capturing_on_any_gpu() {
  for (int index = 0; index < gpu_count(); ++index) {
    if (is_capturing(current_stream({at::kCUDA, static_cast<c10::DeviceIndex>(index)}))) {
      return true;
    }
  }
  return false;
}

Verdict first_check(at::Device source, at::Device target) {
  const Ledger::Key key{source.index(), target.index()};
  if (c10::utils::check_env("NCCL_P2P_DISABLE") == true) {
    return records().pairs.note(key, {State::kDisabled, "NCCL_P2P_DISABLE=1 is set"});
  }
  TORCH_CHECK(!is_capturing_on_any_gpu(), "gpucomm: the route from GPU ", key[0], " to GPU ",
              key[1],
              " has not been checked, and cannot be while a CUDA graph is being captured. Make "
              "the same call once before the capture");
  const auto limit = check_limit();
  const auto verdict =
      records().pairs.await(key, limit, [=] { return probe_copies(source, target); });
  TORCH_CHECK(verdict, "gpucomm: a test copy from GPU ", key[0], " to GPU ", key[1],
              " did not finish within ", limit.count(), " s. ", kLikelyCause,
              ". Run again with NCCL_P2P_DISABLE=1 to go through the host, or with a larger "
              "GPUCOMM_CHECK_TIMEOUT if the GPUs were only busy");
  return *verdict;
}

Verdict first_check(const nccl::GpuSet& gpus) {
  auto& cliques = records().cliques;
  if (c10::utils::check_env("GPUCOMM_NCCL_DISABLE") == true) {
    return cliques.note(gpus.indices(), {State::kDisabled, "GPUCOMM_NCCL_DISABLE=1 is set"});
  }
  if (is_capturing_on_any_gpu()) {
    return {State::kDisabled, "a CUDA graph is being captured"};
  }
  const auto limit = kNcclLimitFactor * check_limit();
  const auto verdict = cliques.await(gpus.indices(), limit, [=] { return probe_nccl(gpus); });
  TORCH_CHECK(verdict, "gpucomm: starting NCCL and a test sum on GPUs ", gpus,
              " did not finish within ", limit.count(),
              " s. Run again with NCCL_P2P_DISABLE=1 to keep NCCL from peer access, with "
              "GPUCOMM_NCCL_DISABLE=1 to do without NCCL, or with a larger GPUCOMM_CHECK_TIMEOUT "
              "if the GPUs were only busy");
  return *verdict;
}

Verdict verdict_on(const nccl::GpuSet& gpus) {
  if (const char* obstacle = nccl::obstacle()) {
    return {State::kUnavailable, obstacle};
  }
  auto& cliques = records().cliques;
  // A start that hangs holds the lock that every launch needs.
  if (cliques.has_overdue_besides(gpus.indices())) {
    return {State::kFailed, "NCCL is stuck on other GPUs"};
  }
  const auto known = cliques.find(gpus.indices());
  if (known && (known->state != State::kSound || nccl::is_connected(gpus))) {
    return *known;
  }
  if (known) {
    cliques.erase(gpus.indices());  // an error has ended the communicators that it was about
  }
  return first_check(gpus);
}

void (*warning_sink)(const std::string&) = [](const std::string& text) { TORCH_WARN(text); };

template <typename... Parts>
void warn(const Parts&... parts) {
  warning_sink(c10::str("gpucomm: ", parts...));
}

bool is_first_fault(const Verdict& verdict, std::atomic<bool>& has_warned) {
  return verdict.state > State::kDisabled && !has_warned.exchange(true);
}

}  // namespace

Verdict check_pair(at::Device source, at::Device target) {
  auto& is_sound = records().is_sound[source.index()][target.index()];
  if (is_sound.load(std::memory_order_relaxed)) {
    return kSoundPair;
  }
  const auto known = records().pairs.find({source.index(), target.index()});
  const auto verdict = known ? *known : first_check(source, target);
  is_sound = verdict.state == State::kSound;
  return verdict;
}

bool is_direct(at::Device source, at::Device target) {
  return !source.is_cuda() || !target.is_cuda() || source == target ||
         check_pair(source, target).state == State::kSound;
}

Verdict check_pairs(const nccl::GpuSet& gpus) {
  Verdict worst = kSoundPair;
  for (size_t from = 0; from < gpus.size(); ++from) {
    for (size_t to = 0; to < gpus.size(); ++to) {
      if (from != to) {
        const auto verdict = check_pair(gpus.device(from), gpus.device(to));
        worst = verdict.state > worst.state ? verdict : worst;
      }
    }
  }
  if (is_first_fault(worst, records().has_warned_of_pairs)) {
    warn(worst.reason,
         ", so transfers between such GPUs go through the host, which is right but slower. ",
         kLikelyCause,
         ". PyTorch's own copies between them are still affected. Run `gpucomm doctor` to "
         "see what to change");
  }
  return worst;
}

Verdict check_nccl(const nccl::GpuSet& gpus) {
  const auto verdict = verdict_on(gpus);
  if (is_first_fault(verdict, records().has_warned_of_nccl)) {
    warn("using copies in place of NCCL, which is right but may be slower, because ",
         verdict.reason);
  }
  return verdict;
}

void redirect_warnings(void (*sink)(const std::string&)) { warning_sink = sink; }

void forget() {
  auto& [pairs, cliques, is_sound, has_warned_of_pairs, has_warned_of_nccl] = records();
  pairs.clear();
  cliques.clear();
  nccl::disconnect_all();
  for (auto& row : is_sound) {
    std::ranges::fill(row, false);
  }
  has_warned_of_pairs = has_warned_of_nccl = false;
}

}  // namespace gpucomm::transports::health
