#include "ledger.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <thread>

namespace gpucomm::transports::health {

std::optional<Verdict> Ledger::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto found = finished_.find(key);
  return found == finished_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Verdict> Ledger::await(const Key& key, Seconds limit,
                                     std::function<Verdict()> probe) {
  std::unique_lock lock(mutex_);
  if (finished_.contains(key)) {
    return finished_.at(key);
  }
  if (!running_.contains(key)) {
    std::packaged_task<Verdict()> task([this, key, probe] { return run(key, probe); });
    Running started{task.get_future(), std::chrono::steady_clock::now()};
    started.deadline += std::chrono::duration_cast<std::chrono::nanoseconds>(limit);
    std::thread(std::move(task)).detach();
    running_.emplace(key, std::move(started));
  }
  const auto [verdict, deadline] = running_.at(key);
  lock.unlock();
  if (verdict.wait_until(deadline) == std::future_status::timeout) {
    return std::nullopt;
  }
  return verdict.get();
}

Verdict Ledger::note(const Key& key, Verdict verdict) {
  const std::lock_guard lock(mutex_);
  return finished_.emplace(key, verdict).first->second;
}

bool Ledger::has_overdue_besides(const Key& key) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(running_, [&](const auto& entry) {
    return entry.first != key && entry.second.deadline < std::chrono::steady_clock::now();
  });
}

void Ledger::erase(const Key& key) {
  const std::lock_guard lock(mutex_);
  finished_.erase(key);
}

void Ledger::clear() {
  std::unique_lock lock(mutex_);
  const auto running = running_;
  lock.unlock();
  for (const auto& [key, probe] : running) {
    probe.verdict.wait();
  }
  lock.lock();
  finished_.clear();
}

Verdict Ledger::run(const Key& key, const std::function<Verdict()>& probe) {
  std::optional<Verdict> verdict;
  const auto note = c10::make_scope_exit([&] {
    const std::lock_guard lock(mutex_);
    running_.erase(key);
    if (verdict) {
      finished_.emplace(key, *verdict);
    }
  });
  return verdict.emplace(probe());
}

}  // namespace gpucomm::transports::health
