// The collectives that any transport gets from its `move` and `broadcast`.
#include "transport.h"

#include <algorithm>
#include <bit>

#include "../layout.h"

namespace gpucomm::transports {
namespace {

// From this size on, sharing a reduction among the ranks saves more than its many copies cost.
constexpr size_t kSharedReductionBytes = size_t{16} << 20;

// Has every rank send to every rank, in rounds of disjoint pairs, so that all links work at once.
template <typename Between>
void exchange(const Transport& transport, Devices ranks, Between between) {
  std::vector<Transfer> transfers;
  transfers.reserve(ranks.size() * ranks.size());
  for (size_t round = 0; round < std::bit_ceil(ranks.size()); ++round) {
    for (size_t from = 0; from < ranks.size(); ++from) {
      if (const size_t to = from ^ round; to < ranks.size()) {
        Transfer transfer = between(from, to);
        if (transfer.source.numel() > 0 && !is_same_view(transfer.source, transfer.target)) {
          transfers.push_back(std::move(transfer));
        }
      }
    }
  }
  transport.move(transfers, ranks);
}

// Where `term` will be once it has been sent to `device`.
at::Tensor inbox_for(const at::Tensor& term, at::Device device) {
  return term.device() == device ? term : empty_like_on(term, device);
}

}  // namespace

void Transport::reduce(at::TensorList terms, const at::Tensor& total, Reduction op) const {
  Tensors arrived;
  std::vector<Transfer> transfers;
  for (const auto& term : terms) {
    if (!arrived.emplace_back(inbox_for(term, total.device())).is_same(term)) {
      transfers.push_back({term, arrived.back()});
    }
  }
  auto ranks = devices_of(terms);
  ranks.push_back(total.device());
  move(transfers, ranks);
  transports::reduce(arrived, total, op);
}

void Transport::all_reduce(at::TensorList terms, at::TensorList totals, Reduction op) const {
  const auto is_elsewhere = [&](const at::Tensor& term) {
    return term.device() != terms[0].device();
  };
  if (terms[0].nbytes() < kSharedReductionBytes || std::ranges::none_of(terms, is_elsewhere)) {
    reduce(terms, totals[0], op);
    return transports::broadcast(totals[0], totals.slice(1));
  }
  const int64_t numel = terms[0].numel();
  const int64_t ranks = std::ssize(terms);
  Tensors shares;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const int64_t start = numel * rank / ranks;
    shares.push_back(alias(totals[rank], {numel * (rank + 1) / ranks - start}, {1}, start));
  }
  reduce_scatter(terms, shares, op);
  all_gather(shares, totals);
}

void Transport::all_gather(at::TensorList pieces, at::TensorList wholes) const {
  const auto parts = split_each(wholes, pieces);
  exchange(*this, devices_of(pieces),
           [&](size_t from, size_t to) { return Transfer{pieces[from], parts[from][to]}; });
}

void Transport::reduce_scatter(at::TensorList terms, at::TensorList totals, Reduction op) const {
  auto parts = split_each(terms, totals);
  exchange(*this, devices_of(terms), [&](size_t from, size_t to) {
    auto& part = parts[to][from];
    auto sent = std::exchange(part, inbox_for(part, totals[to].device()));
    return Transfer{std::move(sent), part};
  });
  for (size_t rank = 0; rank < totals.size(); ++rank) {
    if (totals[rank].numel() > 0) {
      transports::reduce(parts[rank], totals[rank], op);
    }
  }
}

void Transport::all_to_all(at::TensorList sources, at::TensorList targets,
                           const SplitSizes& counts) const {
  const size_t ranks = sources.size();
  std::vector<Transfer> table;
  table.reserve(ranks * ranks);
  std::vector<int64_t> received(ranks);
  for (size_t from = 0; from < ranks; ++from) {
    int64_t sent = 0;
    for (size_t to = 0; to < ranks; ++to) {
      const int64_t count = counts[from][to];
      table.push_back({alias(sources[from], {count}, {1}, sent),
                       alias(targets[to], {count}, {1}, received[to])});
      sent += count;
      received[to] += count;
    }
  }
  exchange(*this, devices_of(sources),
           [&](size_t from, size_t to) { return std::move(table[from * ranks + to]); });
}

}  // namespace gpucomm::transports
