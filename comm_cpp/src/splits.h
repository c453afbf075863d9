// Cutting a tensor's rows into one piece for each rank.
#pragma once

#include <gpucomm/collectives.h>

#include "checks.h"

namespace gpucomm {

// The pieces of `tensors[rank]`, when there is an equal one for each of `tensors`.
std::vector<int64_t> equal_split(const Check& check, at::TensorList tensors, size_t rank);

// The pieces of an all-to-all: `given` once it is checked, or else equal ones.
SplitSizes checked_splits(const Check& check, at::TensorList tensors,
                          const std::optional<SplitSizes>& given);

SplitSizes transposed(const SplitSizes& splits);

// An op's schema has no list of lists, so there the table goes row after row.
std::vector<int64_t> flattened(const SplitSizes& splits);
std::optional<SplitSizes> unflattened(at::OptionalIntArrayRef sizes, size_t ranks);

}  // namespace gpucomm
