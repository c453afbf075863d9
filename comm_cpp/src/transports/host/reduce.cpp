#include "reduce.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "vectors.h"

namespace gpucomm::transports::host {
namespace {

// Few enough vectors for the results to stay in registers while all the terms stream past.
constexpr size_t kVectors = 8;
// A thread's share is a multiple of this, and less is not worth waking it for.
constexpr size_t kChunkBytes = size_t{64} << 10;
// Results this large would only push each other out of the cache.
constexpr size_t kStreamingBytes = size_t{4} << 20;

struct Operands {
  c10::SmallVector<const void*, 8> terms;
  c10::SmallVector<void*, 8> totals;
  bool is_mean = false;
  bool streams = false;
};

// Works on the bytes from `begin` to `end` of each operand.
using Loop = void (*)(const Operands&, size_t begin, size_t end);

template <typename T, typename Void>
T* at_byte(Void* start, size_t offset) {
  return static_cast<T*>(start) + offset / sizeof(T);
}

// Takes vectors or numbers. A NaN wins a comparison.
template <Reduction kOp, typename V>
void combine(V& result, const V& next) {
  if constexpr (kOp == Reduction::kMin) {
    result = ((next < result) | (next != next)) ? next : result;
  } else if constexpr (kOp == Reduction::kMax) {
    result = ((next > result) | (next != next)) ? next : result;
  } else if constexpr (kOp == Reduction::kProd) {
    result *= next;
  } else {
    result += next;
  }
}

// Reduces `kCount` vectors of type `V` at `offset`.
template <typename Cpu, Reduction kOp, typename T, typename V, size_t kCount>
void reduce_block(const Operands& operands, size_t offset) {
  using Lane = at::opmath_type<T>;
  constexpr size_t kLanes = sizeof(V) / sizeof(Lane);
  V results[kCount]{};
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) {
    Cpu::load(results[i], at_byte<const T>(operands.terms[0], offset) + i * kLanes);
  }
  for (size_t term = 1; term < operands.terms.size(); ++term) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) {
      V next{};
      Cpu::load(next, at_byte<const T>(operands.terms[term], offset) + i * kLanes);
      combine<kOp>(results[i], next);
    }
  }
  if constexpr (kOp == Reduction::kSum && std::is_floating_point_v<Lane>) {
    if (operands.is_mean) {
#pragma GCC unroll 8
      for (auto& result : results) {
        result /= static_cast<Lane>(operands.terms.size());
      }
    }
  }
  const bool streams = operands.streams;
  for (void* total : operands.totals) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) {
      T* to = at_byte<T>(total, offset) + i * kLanes;
      streams ? Cpu::stream(results[i], to) : Cpu::store(results[i], to);
    }
  }
}

template <typename Cpu, Reduction kOp, typename T>
void reduce_range(const Operands& operands, size_t begin, size_t end) {
  using Lane = at::opmath_type<T>;
  constexpr size_t kBlockBytes = kVectors * Cpu::kBytes / sizeof(Lane) * sizeof(T);
  for (; begin + kBlockBytes <= end; begin += kBlockBytes) {
    reduce_block<Cpu, kOp, T, Vector<Lane, Cpu::kBytes>, kVectors>(operands, begin);
  }
  for (; begin < end; begin += sizeof(T)) {
    reduce_block<AnyCpu, kOp, T, Vector<Lane, sizeof(Lane)>, 1>(operands, begin);
  }
  if (operands.streams) {
    Cpu::fence();
  }
}

#ifdef GPUCOMM_AVX2
template <Reduction kOp, typename T>
[[GPUCOMM_AVX2, gnu::flatten]] void reduce_with_avx2(const Operands& operands, size_t begin,
                                                     size_t end) {
  reduce_range<Avx2, kOp, T>(operands, begin, end);
}
#endif

template <Reduction kOp, typename T>
Loop best_loop() {
#ifdef GPUCOMM_AVX2
  // PyTorch's own choice, which ATEN_CPU_CAPABILITY can lower.
  static const bool has_avx2 = at::get_cpu_capability().starts_with("AVX");
  if (has_avx2) {
    return reduce_with_avx2<kOp, T>;
  }
#endif
  return reduce_range<AnyCpu, kOp, T>;
}

template <typename T>
void multiply_complex(const Operands& operands, size_t begin, size_t end) {
  for (; begin < end; begin += sizeof(T)) {
    T product = *at_byte<const T>(operands.terms[0], begin);
    for (size_t term = 1; term < operands.terms.size(); ++term) {
      product *= *at_byte<const T>(operands.terms[term], begin);
    }
    for (void* total : operands.totals) {
      *at_byte<T>(total, begin) = product;
    }
  }
}

template <typename T>
Loop loop_for(Reduction op) {
  using enum Reduction;
  if constexpr (c10::is_complex<T>::value) {
    return multiply_complex<T>;
  } else if (op == kMin || op == kMax) {
    return op == kMin ? best_loop<kMin, T>() : best_loop<kMax, T>();
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return loop_for<std::make_unsigned_t<T>>(op);  // where overflow is defined to wrap
  } else {
    return op == kProd ? best_loop<kProd, T>() : best_loop<kSum, T>();
  }
}

void run(Loop loop, at::TensorList terms, at::TensorList totals, bool is_mean) {
  const size_t bytes = terms[0].nbytes();
  Operands operands{.is_mean = is_mean, .streams = bytes * totals.size() >= kStreamingBytes};
  for (const auto& term : terms) {
    operands.terms.push_back(term.const_data_ptr());
  }
  for (const auto& total : totals) {
    void* start = operands.totals.emplace_back(total.mutable_data_ptr());
    // Memory that has just been read as a term is in the cache anyway.
    operands.streams &= reinterpret_cast<uintptr_t>(start) % 64 == 0 &&
                        std::ranges::count(operands.terms, start) == 0;
  }
  if (bytes <= kChunkBytes) {
    return loop(operands, 0, bytes);
  }
  // `at::parallel_for` is serial in code built without OpenMP, but an iterator's loop is PyTorch's.
  // It walks one byte for each chunk.
  const auto chunks = at::empty({static_cast<int64_t>((bytes - 1) / kChunkBytes + 1)}, at::kByte);
  const auto* first = static_cast<const char*>(chunks.const_data_ptr());
  at::TensorIterator::borrowing_nullary_op(chunks).for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t count, int64_t /*rows*/) {
        const size_t begin = (data[0] - first) * kChunkBytes;
        loop(operands, begin, std::min(bytes, begin + count * kChunkBytes));
      },
      /*grain_size=*/1);
}

void copy_bytes(const Operands& operands, size_t begin, size_t end) {
  if (operands.streams) {
    return best_loop<Reduction::kSum, uint8_t>()(operands, begin, end);  // the sum of one term
  }
  for (void* total : operands.totals) {
    std::memcpy(at_byte<char>(total, begin), at_byte<const char>(operands.terms[0], begin),
                end - begin);
  }
}

}  // namespace

void reduce(at::TensorList terms, at::TensorList totals, Reduction op) {
  const Loop loop = AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND2(at::kHalf, at::kBFloat16,
                                                           terms[0].scalar_type(), "gpucomm_reduce",
                                                           [&] { return loop_for<scalar_t>(op); });
  run(loop, terms, totals, op == Reduction::kMean);
}

void copy(const at::Tensor& source, at::TensorList targets) {
  if (!targets.empty()) {
    run(copy_bytes, source, targets, /*is_mean=*/false);
  }
}

}  // namespace gpucomm::transports::host
