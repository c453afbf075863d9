// Which device owns an address, and who used it last.
#pragma once

#include <iterator>
#include <map>
#include <optional>
#include <vector>

#include "machine/span.h"
#include "machine/stream.h"

namespace cudasim {

constexpr int kHost = -1;  // in place of a device index
constexpr size_t kDeviceBytes = size_t{16} << 30;
constexpr int kUnwrittenByte = 0xFF;  // reads as NaN or -1

// The last write of a byte range, and every stream's last read of it since.
struct History {
  std::optional<Access> write;
  std::vector<Access> reads;
};

struct Allocation {
  Span span;
  int device;                              // kHost for pinned memory
  std::map<const char*, History> history;  // keyed by the start of each range
  bool is_for_graphs = false;              // taken by a thread that was capturing
};

class Memory {
 public:
  void add(Span span, int device) {
    allocations_[span.begin()] = {span, device, {{span.begin(), History{}}}};
    bytes_by_device_[device] += span.bytes;
  }

  // Forgets the allocation that starts at `address`, if there is one, and returns its extent.
  std::optional<Span> remove(const void* address) {
    const auto entry = allocations_.extract(static_cast<const char*>(address));
    if (!entry) {
      return std::nullopt;
    }
    bytes_by_device_[entry.mapped().device] -= entry.mapped().span.bytes;
    return entry.mapped().span;
  }

  size_t bytes_on(int device) { return bytes_by_device_[device]; }

  // The allocation that contains `address`, or null for pageable host memory.
  Allocation* find(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const auto next = allocations_.upper_bound(byte);
    if (next == allocations_.begin()) {
      return nullptr;
    }
    Allocation& candidate = std::prev(next)->second;
    return byte < candidate.span.end() ? &candidate : nullptr;
  }

  int device_of(const void* address) {
    const Allocation* allocation = find(address);
    return allocation ? allocation->device : kHost;
  }

 private:
  std::map<const char*, Allocation> allocations_;
  std::map<int, size_t> bytes_by_device_;
};

}  // namespace cudasim
