#include "nccl/reduction.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <type_traits>

namespace cudasim::nccl {
namespace {

// Converts implicitly, so that arithmetic on it happens in float.
class BFloat16 {
 public:
  BFloat16(float value) : bits_(std::isnan(value) ? kNan : round_to_nearest_even(value)) {}
  operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  static constexpr uint16_t kNan = 0x7FC0;

  static uint16_t round_to_nearest_even(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t is_odd = (bits >> 16) & 1;
    return (bits + 0x7FFF + is_odd) >> 16;
  }

  uint16_t bits_;
};

template <typename T>
T combine(ncclRedOp_t op, T total, T next) {
  switch (op) {
    case ncclProd:
      return T(total * next);
    case ncclMax:
      return std::max(total, next);
    case ncclMin:
      return std::min(total, next);
    default:
      return T(total + next);
  }
}

template <typename T>
std::vector<char> reduce_as(const Calls& calls) {
  const ncclRedOp_t op = calls[0]->op;
  const size_t ranks = calls.size();
  const size_t count = calls[0]->input().bytes / sizeof(T);
  // NCCL averages floats by scaling each input, and integers by dividing the sum.
  const bool scales_inputs = op == ncclAvg && !std::is_integral_v<T>;
  const bool divides_sum = op == ncclAvg && std::is_integral_v<T>;

  std::vector<char> result(count * sizeof(T));
  auto* total = reinterpret_cast<T*>(result.data());
  for (size_t rank = 0; rank < ranks; ++rank) {
    const auto* input = static_cast<const T*>(calls[rank]->send);
    for (size_t i = 0; i < count; ++i) {
      const T next = scales_inputs ? T(input[i] * T(1.0 / ranks)) : input[i];
      total[i] = rank == 0 ? next : combine(op, total[i], next);
    }
  }
  if (divides_sum) {
    for (size_t i = 0; i < count; ++i) {
      total[i] = T(total[i] / T(ranks));
    }
  }
  return result;
}

}  // namespace

std::vector<char> reduce_inputs(const Calls& calls) {
  switch (calls[0]->type) {
    case ncclInt8:
      return reduce_as<int8_t>(calls);
    case ncclUint8:
      return reduce_as<uint8_t>(calls);
    case ncclInt32:
      return reduce_as<int32_t>(calls);
    case ncclUint32:
      return reduce_as<uint32_t>(calls);
    case ncclInt64:
      return reduce_as<int64_t>(calls);
    case ncclUint64:
      return reduce_as<uint64_t>(calls);
    case ncclFloat16:
      return reduce_as<_Float16>(calls);
    case ncclFloat32:
      return reduce_as<float>(calls);
    case ncclFloat64:
      return reduce_as<double>(calls);
    case ncclBfloat16:
      return reduce_as<BFloat16>(calls);
    default:
      std::abort();  // validate() refuses every other type
  }
}

}  // namespace cudasim::nccl
