#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace cudasim {

// A vector clock: for each stream, how many of its operations are known to have finished.
class Clock {
 public:
  uint64_t ticks_of(size_t stream_id) const {
    return stream_id < ticks_.size() ? ticks_[stream_id] : 0;
  }

  void tick(size_t stream_id) {
    grow_to(stream_id + 1);
    ++ticks_[stream_id];
  }

  // Learns all that `other` knows.
  void join(const Clock& other) {
    grow_to(other.ticks_.size());
    for (size_t id = 0; id < other.ticks_.size(); ++id) {
      ticks_[id] = std::max(ticks_[id], other.ticks_[id]);
    }
  }

  // Whether it already knows all that `other` knows.
  bool covers(const Clock& other) const {
    for (size_t id = 0; id < other.ticks_.size(); ++id) {
      if (ticks_of(id) < other.ticks_[id]) {
        return false;
      }
    }
    return true;
  }

 private:
  void grow_to(size_t stream_count) {
    if (ticks_.size() < stream_count) {
      ticks_.resize(stream_count);
    }
  }

  std::vector<uint64_t> ticks_;
};

}  // namespace cudasim
