#include "machine/cost.h"

#include <algorithm>
#include <vector>

#include "machine/memory.h"

namespace cudasim {

double Interconnect::schedule(const Transfer& transfer, double ready_us) {
  const auto [from, to, bytes, is_pageable] = transfer;
  if (from == to) {  // each byte is read once and written once
    return ready_us + cost::kLatencyUs + 2.0 * bytes / cost::kHbmBytesPerUs;
  }

  std::vector<Port> ports;
  double bytes_per_us = is_pageable ? cost::kPageableBytesPerUs : cost::kPinnedBytesPerUs;
  if (from != kHost && to != kHost && peer_access_) {
    ports = {{from, Direction::kPeerOut}, {to, Direction::kPeerIn}};
    bytes_per_us = cost::kPeerBytesPerUs;
  } else {
    if (from != kHost) {
      ports.emplace_back(from, Direction::kToHost);
    }
    if (to != kHost) {
      ports.emplace_back(to, Direction::kFromHost);
    }
  }

  double start_us = ready_us;
  for (const Port& port : ports) {
    start_us = std::max(start_us, free_at_us_[port]);
  }
  const double end_us = start_us + bytes / bytes_per_us;
  for (const Port& port : ports) {
    free_at_us_[port] = end_us;
  }
  return end_us + cost::kLatencyUs;
}

}  // namespace cudasim
