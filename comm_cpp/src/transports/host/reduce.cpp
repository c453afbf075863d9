#include "reduce.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>

#include <algorithm>

namespace gpucomm::transports::host {
namespace {

// Few enough elements for the results to stay in registers while all the terms stream past.
constexpr int64_t kLanes = 32;

template <Reduction kOp, typename T>
[[gnu::always_inline]] inline T combine(T a, T b) {
  if constexpr (kOp == Reduction::kMin) {
    return b < a || b != b ? b : a;
  } else if constexpr (kOp == Reduction::kMax) {
    return b > a || b != b ? b : a;
  } else if constexpr (std::is_integral_v<T>) {  // unsigned overflow is defined to wrap
    using Unsigned = std::make_unsigned_t<T>;
    return kOp == Reduction::kProd ? Unsigned(a) * Unsigned(b) : Unsigned(a) + Unsigned(b);
  } else {
    return kOp == Reduction::kProd ? a * b : a + b;
  }
}

template <Reduction kOp, typename T, int64_t kCount>
[[gnu::always_inline]] inline void reduce_block(char** data, size_t totals, size_t terms,
                                                int64_t start) {
  using Accumulator = at::opmath_type<T>;
  Accumulator results[kCount];
  std::copy_n(reinterpret_cast<const T*>(data[totals]) + start, kCount, results);
  for (size_t term = 1; term < terms; ++term) {
    const T* values = reinterpret_cast<const T*>(data[totals + term]) + start;
    for (int64_t i = 0; i < kCount; ++i) {
      results[i] = combine<kOp, Accumulator>(results[i], values[i]);
    }
  }
  if constexpr (kOp == Reduction::kMean) {
    for (auto& result : results) {
      result /= terms;
    }
  }
  for (size_t total = 0; total < totals; ++total) {
    std::copy_n(results, kCount, reinterpret_cast<T*>(data[total]) + start);
  }
}

// `data` holds the totals, and then the terms.
template <Reduction kOp, typename T>
void reduce_range(char** data, size_t totals, size_t terms, int64_t count) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) {
    reduce_block<kOp, T, kLanes>(data, totals, terms, start);
  }
  for (; start < count; ++start) {
    reduce_block<kOp, T, 1>(data, totals, terms, start);
  }
}

template <typename T>
auto loop_for(Reduction op) {
  using enum Reduction;
  if constexpr (c10::is_complex<T>::value) {
    return reduce_range<kProd, T>;
  } else {
    const std::array loops{reduce_range<kSum, T>, reduce_range<kMean, T>, reduce_range<kProd, T>,
                           reduce_range<kMin, T>, reduce_range<kMax, T>};
    return loops[static_cast<size_t>(op)];
  }
}

}  // namespace

void reduce(at::TensorList terms, at::TensorList totals, Reduction op) {
  at::TensorIteratorConfig config;
  config.resize_outputs(false).set_check_mem_overlap(false);
  for (const auto& total : totals) {
    config.add_output(total);
  }
  for (const auto& term : terms) {
    config.add_const_input(term);
  }
  auto iterator = config.build();
  const auto loop = AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND2(at::kHalf, at::kBFloat16,
                                                           terms[0].scalar_type(), "gpucomm_reduce",
                                                           [&] { return loop_for<scalar_t>(op); });
  iterator.for_each([&](char** data, const int64_t* /*strides*/, int64_t count, int64_t /*rows*/) {
    loop(data, totals.size(), terms.size(), count);  // flat tensors are one row
  });
}

}  // namespace gpucomm::transports::host
