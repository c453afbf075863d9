// Runs each probe once, however many threads ask, and within a time limit.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <map>
#include <mutex>

#include "../time_limits.h"
#include "health.h"

namespace gpucomm::transports::health {

class Ledger {
 public:
  using Key = std::vector<int>;

  // The verdict, if the probe has given one.
  std::optional<Verdict> find(const Key& key);

  // Starts `probe` unless that has been done, and waits for it. Empty once it is overdue; it keeps
  // running, so a later call may still get its verdict. One that raises is started anew next time.
  //
  // It runs on a thread of its own, since a hang may be inside a call to CUDA or NCCL. That also
  // keeps it from the caller's streams, modes and profiler.
  std::optional<Verdict> await(const Key& key, Seconds limit, std::function<Verdict()> probe);

  // Enters a verdict that needed no probe.
  Verdict note(const Key& key, Verdict verdict);

  bool has_overdue_besides(const Key& key);
  void erase(const Key& key);
  // Waits for the probes that are running, however long they take.
  void clear();

 private:
  struct Running {
    std::shared_future<Verdict> verdict;
    std::chrono::steady_clock::time_point deadline;
  };

  Verdict run(const Key& key, const std::function<Verdict()>& probe);

  std::mutex mutex_;
  std::map<Key, Running> running_;
  std::map<Key, Verdict> finished_;
};

}  // namespace gpucomm::transports::health
