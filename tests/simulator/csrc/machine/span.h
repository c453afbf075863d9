#pragma once

#include <algorithm>
#include <cstddef>

namespace cudasim {

enum class Use { kRead, kWrite };

// A run of bytes. Simulated device memory is host memory, so any span can be used directly.
struct Span {
  const void* address = nullptr;
  size_t bytes = 0;

  char* begin() const { return static_cast<char*>(const_cast<void*>(address)); }
  char* end() const { return begin() + bytes; }
  bool empty() const { return bytes == 0; }
};

inline bool overlap(Span a, Span b) {
  return std::max(a.begin(), b.begin()) < std::min(a.end(), b.end());
}

}  // namespace cudasim
