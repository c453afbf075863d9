#include "sum.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>

#include <algorithm>

namespace gpucomm::transports::host {
namespace {

// Few enough elements for the sums to stay in registers while all the terms stream past.
constexpr int64_t kLanes = 32;

// Integers are added unsigned, where overflow is defined to wrap.
template <typename T>
auto accumulator_for() {
  if constexpr (std::is_same_v<T, bool>) {
    return uint32_t{};
  } else if constexpr (std::is_integral_v<T>) {
    return std::make_unsigned_t<T>{};
  } else {
    return at::opmath_type<T>{};
  }
}

template <typename T, int64_t kCount>
[[gnu::always_inline]] inline void sum_block(char** data, size_t terms, int64_t start) {
  using Accumulator = decltype(accumulator_for<T>());
  Accumulator sums[kCount];
  std::copy_n(reinterpret_cast<const T*>(data[1]) + start, kCount, sums);
  for (size_t term = 2; term <= terms; ++term) {
    const T* values = reinterpret_cast<const T*>(data[term]) + start;
#pragma GCC unroll 32
    for (int64_t i = 0; i < kCount; ++i) {
      sums[i] += static_cast<Accumulator>(values[i]);
    }
  }
  std::copy_n(sums, kCount, reinterpret_cast<T*>(data[0]) + start);
}

// `data[0]` is the total, and the terms follow it.
template <typename T>
void sum_range(char** data, size_t terms, int64_t count) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) {
    sum_block<T, kLanes>(data, terms, start);
  }
  for (; start < count; ++start) {
    sum_block<T, 1>(data, terms, start);
  }
}

}  // namespace

void sum(at::TensorList terms, const at::Tensor& total) {
  at::TensorIteratorConfig config;
  config.resize_outputs(false).add_output(total);
  for (const auto& term : terms) {
    config.add_const_input(term);
  }
  auto iterator = config.build();
  AT_DISPATCH_ALL_TYPES_AND3(
      at::kHalf, at::kBFloat16, at::kBool, total.scalar_type(), "gpucomm_sum", [&] {
        iterator.for_each(
            [&](char** data, const int64_t* /*strides*/, int64_t count, int64_t /*rows*/) {
              sum_range<scalar_t>(data, terms.size(), count);  // flat tensors are one row
            });
      });
}

}  // namespace gpucomm::transports::host
