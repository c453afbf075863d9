#include "reduction.h"

#include <algorithm>
#include <array>

namespace gpucomm {
namespace {

constexpr std::array<std::string_view, 5> kReductionNames{"sum", "mean", "prod", "min", "max"};

// Types that NCCL lacks are reduced in a wider one, and rounded once.
at::ScalarType accumulation_type(at::ScalarType dtype, Reduction op) {
  if (at::isFloat8Type(dtype)) {
    return at::kFloat;
  }
  if (at::isComplexType(dtype) && dtype != at::kComplexDouble && op == Reduction::kProd) {
    return at::kComplexFloat;
  }
  return dtype == at::kShort || dtype == at::kUInt16 ? at::kInt : dtype;
}

// A basic type whose arithmetic gives the same bits.
at::ScalarType basic_type(at::ScalarType dtype, Reduction op) {
  switch (dtype) {
    case at::kBool:
      return at::kByte;
    case at::kUInt32:
      return at::kInt;
    case at::kUInt64:
      return at::kLong;
    default:
      return op == Reduction::kProd ? dtype : c10::toRealValueType(dtype);
  }
}

}  // namespace

const char* name_of(Reduction op) { return kReductionNames.at(static_cast<size_t>(op)).data(); }

Reduction reduction_named(std::string_view name) {
  const auto found = std::ranges::find(kReductionNames, name);
  TORCH_CHECK_VALUE(found != kReductionNames.end(), "gpucomm: op is '", name,
                    "', but must be one of ", c10::Join(", ", kReductionNames));
  return static_cast<Reduction>(found - kReductionNames.begin());
}

DenseReduction::DenseReduction(at::TensorList inputs, at::TensorList out, Reduction requested,
                               at::IntArrayRef strides)
    : op(requested) {
  const auto dtype = inputs[0].scalar_type();
  const auto wide = accumulation_type(dtype, op);
  const auto basic = basic_type(wide, op);
  if (dtype == at::kBool) {  // a sum would leave bytes above 1
    op = op == Reduction::kSum || op == Reduction::kMax ? Reduction::kMax : Reduction::kMin;
  }
  if ((op == Reduction::kMin || op == Reduction::kMax) &&
      (dtype == at::kUInt32 || dtype == at::kUInt64)) {
    top_bit_ = dtype == at::kUInt32 ? INT32_MIN : INT64_MIN;
  }
  const auto in_basic_type = [&](at::Tensor dense) {
    return basic == wide ? dense : as_flat(dense, basic);
  };
  terms.reserve(inputs.size());
  for (const auto& input : inputs) {
    auto term =
        in_basic_type(stored_as(wide == dtype ? safe_from(input, out) : input.to(wide), strides));
    terms.push_back(top_bit_ ? term.bitwise_xor(*top_bit_) : std::move(term));
  }
  totals.reserve(out.size());
  for (const auto& target : out) {
    totals.push_back(in_basic_type(landings_.add(target, strides, wide)));
  }
}

void DenseReduction::finish() const {
  if (top_bit_) {
    for (const auto& total : totals) {
      total.bitwise_xor_(*top_bit_);
    }
  }
  landings_.finish();
}

}  // namespace gpucomm
