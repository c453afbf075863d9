#include "staging.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <deque>
#include <numeric>

#include "../../layout.h"
#include "../../streams.h"

namespace gpucomm::transports::host {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr size_t kPiecesInFlight = 16;
// An upload this small is left to finish by itself, which saves the side stream and the wait.
constexpr size_t kSmallBytes = size_t{64} << 10;

void cut(const Transfer& transfer, std::vector<Transfer>& pieces) {
  const auto& [source, target] = transfer;
  if (source.nbytes() <= kPieceBytes) {
    return pieces.push_back(transfer);
  }
  const int64_t rows = source.size(0);
  const auto rows_in_piece = static_cast<int64_t>(kPieceBytes / (source.nbytes() / rows));
  for (int64_t row = 0; row < rows; row += std::max<int64_t>(rows_in_piece, 1)) {
    if (rows_in_piece == 0) {
      cut({source[row], target[row]}, pieces);
    } else {
      const int64_t end = row + rows_in_piece;
      pieces.push_back({source.slice(0, row, end), target.slice(0, row, end)});
    }
  }
}

// Pieces follow the GPU tensor's order in memory, so that each is one plain copy for the GPU.
std::vector<Transfer> pieces_of(const Transfer& transfer) {
  const auto& on_gpu = transfer.source.is_cuda() ? transfer.source : transfer.target;
  std::vector<Transfer> pieces;
  if (on_gpu.is_contiguous()) {
    cut(transfer, pieces);
    return pieces;
  }
  at::DimVector order(on_gpu.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return on_gpu.stride(dim); });
  cut({transfer.source.permute(order), transfer.target.permute(order)}, pieces);
  return pieces;
}

at::Tensor pinned_like(const at::Tensor& on_cpu) {
  return at::empty(on_cpu.sizes(), on_cpu.options().pinned_memory(true));
}

bool needs_staging(const at::Tensor& on_cpu) {
  return !on_cpu.is_contiguous() || !on_cpu.is_pinned();
}

class Pipeline {
 public:
  void push(const Transfer& piece) {
    if (in_flight_.size() == kPiecesInFlight) {
      retire_oldest();
    }
    piece.source.is_cpu() ? upload(piece) : download(piece);
  }

  void drain() {
    while (!in_flight_.empty()) {
      retire_oldest();
    }
  }

 private:
  struct InFlight {
    c10::Event done;
    at::Tensor pinned;
    at::Tensor target;  // where a staged download has yet to be copied
  };

  // The target's memory may be in use by work that is queued on the current stream. Uploading to
  // memory of the side stream means that the CPU waits for the copy alone, not for that work.
  void upload(const Transfer& piece) {
    const auto& [source, target] = piece;
    if (source.nbytes() <= kSmallBytes) {
      // The allocator keeps pinned memory from reuse until the copy has finished.
      target.copy_(pinned_like(source).copy_(source), /*non_blocking=*/true);
      return;
    }
    const auto pinned = needs_staging(source) ? pinned_like(source).copy_(source) : source;
    const auto side = side_stream(target.device(), SideJob::kUpload);
    at::Tensor arrived;
    {
      const c10::StreamGuard guard(side);
      arrived = at::empty(target.sizes(), target.options()).copy_(pinned, /*non_blocking=*/true);
    }
    in_flight_.push_back({record_event(side), pinned, {}});
    wait_for(in_flight_.back().done, current_stream(target.device()));
    hold_for_current_stream(arrived);
    target.copy_(arrived);
  }

  void download(const Transfer& piece) {
    const auto& [source, target] = piece;
    const c10::DeviceGuard guard(source.device());
    const bool is_staged = needs_staging(target);
    const auto pinned = is_staged ? pinned_like(target) : target;
    pinned.copy_(source, /*non_blocking=*/true);
    in_flight_.push_back(
        {record_event(current_stream(source.device())), pinned, is_staged ? target : at::Tensor()});
  }

  void retire_oldest() {
    const auto& [done, pinned, target] = in_flight_.front();
    done.synchronize();
    if (target.defined()) {
      target.copy_(pinned);
    }
    in_flight_.pop_front();
  }

  std::deque<InFlight> in_flight_;
};

}  // namespace

void stage(Transfers transfers) {
  std::vector<std::vector<Transfer>> pieces;
  size_t rounds = 0;
  for (const auto& transfer : transfers) {
    rounds = std::max(rounds, pieces.emplace_back(pieces_of(transfer)).size());
  }
  Pipeline pipeline;
  for (size_t round = 0; round < rounds; ++round) {
    for (const auto& of_transfer : pieces) {
      if (round < of_transfer.size()) {
        pipeline.push(of_transfer[round]);
      }
    }
  }
  pipeline.drain();
}

}  // namespace gpucomm::transports::host
