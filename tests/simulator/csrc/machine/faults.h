// What a test has made go wrong.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "machine/stream.h"

namespace cudasim {

// In the order of cudasim.Fault, which describes them.
enum class Fault {
  kPeerZeros,
  kPeerStall,
  kPeerRefusal,
  kNcclZeros,
  kNcclStall,
  kNcclInitError,
  kNcclInitStall,
  kNcclLaunchError,
  kNcclAsyncError,
};

constexpr int kAnyDevice = -2;

struct Faults {
  bool has(Fault fault, int from = kAnyDevice, int to = kAnyDevice) const {
    return active.contains({fault, kAnyDevice, kAnyDevice}) || active.contains({fault, from, to});
  }

  // Keeps the operation that was enqueued last on `stream` from finishing.
  void stall(const Stream& stream) {
    stalled.push_back(stream.latest_access("a stalled transfer"));
  }

  // Whether the work in `seen` includes, or waits for, a stalled operation.
  bool holds_up(const Clock& seen) const {
    return std::ranges::any_of(stalled,
                               [&](const Access& work) { return work.has_finished(seen); });
  }

  std::set<std::tuple<Fault, int, int>> active;
  std::vector<Access> stalled;
  std::condition_variable_any changed;
  std::map<int, size_t> memory_limits;  // by device, or for kHost
};

}  // namespace cudasim
