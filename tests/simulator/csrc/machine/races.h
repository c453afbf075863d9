#pragma once

#include <string>
#include <utility>
#include <vector>

#include "machine/memory.h"

namespace cudasim {

// Finds pairs of accesses, at least one a write, that a real node could run in either order.
class RaceDetector {
 public:
  explicit RaceDetector(Memory& memory) : memory_(memory) {}

  // Checks a use by the operation enqueued last on `stream`, and remembers it.
  void touch(const Stream& stream, Span span, Use use, const char* operation);
  // Checks a use by the host. It precedes all later work, so it needs no remembering.
  void touch_from_host(const Clock& host_seen, Span span, Use use);

  void report(const std::string& race);
  void report_unordered(const char* operation, const Access& earlier, int memory_device);
  std::vector<std::string> take() { return std::exchange(races_, {}); }

 private:
  void check(const History& range, const Clock& seen, Use use, const char* operation,
             int memory_device);

  Memory& memory_;
  std::vector<std::string> races_;
};

}  // namespace cudasim
