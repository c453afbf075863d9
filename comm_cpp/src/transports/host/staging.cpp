#include "staging.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <numeric>

#include "../../layout.h"
#include "../../streams.h"
#include "../copy.h"
#include "../time_limits.h"

namespace gpucomm::transports::host {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr size_t kPiecesInFlight = 16;
// The most that a call uploads to one GPU ahead of the work that is queued there.
constexpr size_t kBytesAhead = size_t{256} << 20;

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

bool needs_staging(const at::Tensor& on_cpu) {
  return !on_cpu.is_contiguous() || !on_cpu.is_pinned();
}

class Pipeline {
 public:
  explicit Pipeline(size_t largest_piece) : buffer_bytes_(static_cast<int64_t>(largest_piece)) {}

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

  // The buffers take turns, so the piece that last used one has been retired. Freeing them instead
  // would double their number, since the allocator waits for the copies queued meanwhile.
  at::Tensor buffer_for(const at::Tensor& on_cpu) {
    auto& buffer = buffers_[staged_++ % kPiecesInFlight];
    if (!buffer.defined()) {
      buffer = at::empty({buffer_bytes_}, at::TensorOptions(at::kByte).pinned_memory(true));
    }
    return buffer.narrow(0, 0, on_cpu.nbytes()).view(on_cpu.scalar_type()).view(on_cpu.sizes());
  }

  // The target's memory may be in use by work that is queued on the current stream. Uploading to
  // memory of the side stream means that the CPU waits for the copy alone, not for that work.
  void upload(const Transfer& piece) {
    const auto& [source, target] = piece;
    auto pinned = source;
    if (needs_staging(source)) {
      pinned = buffer_for(source);
      copy_on_one_stream({source, pinned});
    }
    if ((bytes_ahead_[target.get_device()] += source.nbytes()) > kBytesAhead) {
      target.copy_(pinned, /*non_blocking=*/true);
      in_flight_.push_back({record_event(current_stream(target.device())), pinned, {}});
      return;
    }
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
    const auto pinned = is_staged ? buffer_for(target) : target;
    pinned.copy_(source, /*non_blocking=*/true);
    in_flight_.push_back(
        {record_event(current_stream(source.device())), pinned, is_staged ? target : at::Tensor()});
  }

  void retire_oldest() {
    const auto& [done, pinned, target] = in_flight_.front();
    finish(done);
    if (target.defined()) {
      copy_on_one_stream({pinned, target});
    }
    in_flight_.pop_front();
  }

  const int64_t buffer_bytes_;
  std::array<at::Tensor, kPiecesInFlight> buffers_;
  size_t staged_ = 0;
  std::deque<InFlight> in_flight_;
  std::map<c10::DeviceIndex, size_t> bytes_ahead_;
};

// These are left to finish by themselves, which saves the side stream and the wait.
void upload_small(Transfers uploads) {
  const at::Tensor* known = nullptr;  // the sources usually share a storage
  bool is_pinned = false;
  for (const auto& upload : uploads) {
    const auto& [source, target] = upload;
    if (!known || !known->is_alias_of(source)) {
      known = &source;
      is_pinned = source.is_pinned();
    }
    if (is_pinned) {  // the GPU would read it later. The allocator keeps a copy until then.
      const auto copy = at::empty(source.sizes(), source.options().pinned_memory(true));
      target.copy_(copy.copy_(source), /*non_blocking=*/true);
    } else {
      copy_on_one_stream(upload);
    }
  }
}

// These share one pinned buffer, and need no events.
void download_small(Transfers downloads) {
  int64_t numel = 0;
  for (const auto& download : downloads) {
    numel += download.source.numel();
  }
  const auto pinned = at::empty({numel}, downloads[0].target.options().pinned_memory(true));
  Tensors arrived;
  arrived.reserve(downloads.size());
  int64_t start = 0;
  for (const auto& [source, target] : downloads) {
    arrived.push_back(alias(pinned, source.sizes(), dense_strides(source), start));
    copy_on_one_stream({source, arrived.back()});
    start += source.numel();
  }
  for (size_t i = 0; i < downloads.size(); ++i) {
    try {
      finish(current_stream(downloads[i].source.device()));
    } catch (const c10::Error&) {
      // The copies may yet write the buffer, and its allocator does not know of them.
      const auto& memory = pinned.storage().data_ptr();
      for (const auto& download : downloads) {
        at::getHostAllocator(at::kCUDA)->record_event(memory.get(), memory.get_context(),
                                                      current_stream(download.source.device()));
      }
      throw;
    }
    copy_on_one_stream({arrived[i], downloads[i].target});
  }
}

}  // namespace

void stage(Transfers transfers) {
  const auto all_are_small_from = [&](at::DeviceType side) {
    return transfers.size() * kSmallBytes <= kPieceBytes &&
           std::ranges::all_of(transfers, [&](const Transfer& transfer) {
             return transfer.source.device().type() == side &&
                    transfer.source.nbytes() <= kSmallBytes;
           });
  };
  if (all_are_small_from(at::kCPU)) {
    return upload_small(transfers);
  }
  if (all_are_small_from(at::kCUDA)) {
    return download_small(transfers);
  }
  std::vector<std::vector<Transfer>> pieces;
  size_t rounds = 0;
  size_t largest = 0;
  for (const auto& transfer : transfers) {
    rounds = std::max(rounds, pieces.emplace_back(pieces_of(transfer)).size());
    largest = std::max(largest, pieces.back()[0].source.nbytes());
  }
  Pipeline pipeline(largest);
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
