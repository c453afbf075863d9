#include "splits.h"

namespace gpucomm {

std::vector<int64_t> equal_split(const Check& check, at::TensorList tensors, size_t rank) {
  const int64_t rows = tensors[rank].size(0);
  const int64_t ranks = std::ssize(tensors);
  check.that(rows % ranks == 0, Name{"tensors"}[rank], " has ", rows,
             " rows, but must split equally among the ", ranks, " ranks");
  return std::vector<int64_t>(ranks, rows / ranks);
}

SplitSizes checked_splits(const Check& check, at::TensorList tensors,
                          const std::optional<SplitSizes>& given) {
  const size_t ranks = tensors.size();
  if (!given) {
    SplitSizes splits;
    for (size_t rank = 0; rank < ranks; ++rank) {
      splits.push_back(equal_split(check, tensors, rank));
    }
    return splits;
  }
  check.that(given->size() == ranks, "split_sizes has ", given->size(),
             " lists, but must have one for each of the ", ranks, " ranks");
  for (size_t rank = 0; rank < ranks; ++rank) {
    check.split((*given)[rank], Name{"split_sizes"}[rank], ranks, tensors[rank],
                Name{"tensors"}[rank], 0);
  }
  return *given;
}

SplitSizes transposed(const SplitSizes& splits) {
  SplitSizes columns(splits.size(), std::vector<int64_t>(splits.size()));
  for (size_t i = 0; i < splits.size(); ++i) {
    for (size_t j = 0; j < splits.size(); ++j) {
      columns[j][i] = splits[i][j];
    }
  }
  return columns;
}

std::vector<int64_t> flattened(const SplitSizes& splits) {
  std::vector<int64_t> sizes;
  for (const auto& row : splits) {
    sizes.insert(sizes.end(), row.begin(), row.end());
  }
  return sizes;
}

std::optional<SplitSizes> unflattened(at::OptionalIntArrayRef sizes, size_t ranks) {
  if (!sizes || ranks == 0) {
    return std::nullopt;
  }
  SplitSizes splits;
  for (size_t start = 0; start < sizes->size(); start += ranks) {
    splits.push_back(sizes->slice(start, std::min(ranks, sizes->size() - start)).vec());
  }
  return splits;
}

}  // namespace gpucomm
