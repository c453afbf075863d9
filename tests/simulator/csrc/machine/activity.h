#pragma once

#include <cstdint>
#include <set>

#include "machine/cost.h"
#include "machine/memory.h"

namespace cudasim {

// What has happened since the last report. The names are those of cudasim.Report.
struct Activity {
  int64_t kernels = 0;
  int64_t copies = 0;
  int64_t graph_launches = 0;
  int64_t event_calls = 0;
  int64_t nccl_launches = 0;
  int64_t nccl_collectives = 0;
  int64_t nccl_pairs = 0;
  int64_t nccl_inits = 0;
  int64_t host_waits = 0;
  int64_t allocations = 0;
  int64_t bytes_local = 0;
  int64_t bytes_peer = 0;
  int64_t bytes_from_host = 0;
  int64_t bytes_to_host = 0;
  std::set<int> devices;

  void note_device(int device) {
    if (device != kHost) {
      devices.insert(device);
    }
  }

  void note_transfer(const Transfer& transfer) {
    note_device(transfer.from);
    note_device(transfer.to);
    if (transfer.from == transfer.to) {
      bytes_local += transfer.bytes;
    } else if (transfer.from == kHost) {
      bytes_from_host += transfer.bytes;
    } else if (transfer.to == kHost) {
      bytes_to_host += transfer.bytes;
    } else {
      bytes_peer += transfer.bytes;
    }
  }
};

}  // namespace cudasim
