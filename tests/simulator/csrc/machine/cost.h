// The cost model: when work would finish on a real node.
#pragma once

#include <cstddef>
#include <map>
#include <utility>

namespace cudasim {

// Round figures for an 8xH100 NVSwitch node.
namespace cost {

constexpr double kHbmBytesPerUs = 3.0e6;
constexpr double kPeerBytesPerUs = 3.7e5;
constexpr double kPinnedBytesPerUs = 5.0e4;
constexpr double kPageableBytesPerUs = 1.2e4;
constexpr double kFlopsPerUs = 4.0e8;

// Spent by the host.
constexpr double kLaunchUs = 4;
constexpr double kEventCallUs = 1;
constexpr double kNcclLaunchUs = 4;  // for each rank

// Spent by a stream.
constexpr double kLatencyUs = 2;
constexpr double kNcclLatencyUs = 10;

}  // namespace cost

struct Transfer {
  int from;  // a device, or kHost
  int to;
  size_t bytes;
  bool is_pageable = false;
};

// The links between the devices and the host. Each port carries one transfer at a time.
class Interconnect {
 public:
  explicit Interconnect(bool peer_access) : peer_access_(peer_access) {}

  // Occupies the transfer's ports from `ready_us` or as soon after as they are free, and returns
  // the time at which its last byte arrives.
  double schedule(const Transfer& transfer, double ready_us);

 private:
  enum class Direction { kPeerOut, kPeerIn, kToHost, kFromHost };
  using Port = std::pair<int, Direction>;

  const bool peer_access_;
  std::map<Port, double> free_at_us_;
};

}  // namespace cudasim
