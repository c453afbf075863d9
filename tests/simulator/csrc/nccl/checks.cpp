#include "nccl/checks.h"

#include <map>
#include <vector>

namespace cudasim::nccl {
namespace {

bool reduces(Kind kind) {
  return kind == Kind::kReduce || kind == Kind::kAllReduce || kind == Kind::kReduceScatter;
}

// In place, the smaller buffer is the rank's own piece of the larger.
bool is_in_place(const Call& call) {
  const auto* send = static_cast<const char*>(call.send);
  const auto* receive = static_cast<const char*>(call.receive);
  const size_t own_piece = call.comm->rank * call.piece_bytes();
  switch (call.kind) {
    case Kind::kAllGather:
      return send == receive + own_piece;
    case Kind::kReduceScatter:
      return receive == send + own_piece;
    default:
      return send == receive;
  }
}

ncclResult_t validate_buffers(Memory& memory, const Call& call) {
  for (Span buffer : {call.input(), call.output()}) {
    if (buffer.empty()) {
      continue;
    }
    const Allocation* allocation = memory.find(buffer.address);
    if (!allocation || allocation->device != call.comm->device) {
      return refuse("a buffer is not on its rank's device");
    }
    if (buffer.end() > allocation->span.end()) {
      return refuse("a buffer runs past the end of an allocation");
    }
  }
  if (overlap(call.input(), call.output()) && !is_in_place(call)) {
    return refuse("the buffers overlap, but not as an in-place call needs");
  }
  return ncclSuccess;
}

bool is_send_to_itself_in_place(const Call& receive, const Call& send) {
  return receive.kind == Kind::kRecv && send.kind == Kind::kSend &&
         receive.peer == receive.comm->rank && send.peer == receive.peer &&
         send.send == receive.receive;
}

bool overwrites(const Call& writer, const Call& other) {
  const Span output = writer.output();
  return !is_send_to_itself_in_place(writer, other) &&
         (overlap(output, other.input()) || overlap(output, other.output()));
}

}  // namespace

ncclResult_t validate(Machine& machine, const Call& call) {
  if (call.comm->is_destroyed) {
    return refuse("the communicator has been destroyed");
  }
  if (call.stream->capture) {
    return refuse("capturing NCCL for several devices of one process can hang");
  }
  if (call.stream->device != call.comm->device) {
    return refuse("a stream is not on its rank's device");
  }
  if (call.peer < 0 || call.peer >= call.comm->clique->size || call.type >= ncclNumTypes) {
    return ncclInvalidArgument;
  }
  if (reduces(call.kind) && (call.type > ncclBfloat16 || call.op > ncclAvg)) {
    return refuse("this reduction is not simulated");
  }
  return validate_buffers(machine.memory, call);
}

void check_independent(Machine& machine, const Calls& group) {
  // Calls on different streams are left to the vector clocks.
  std::map<const Stream*, std::vector<const Call*>> calls_by_stream;
  for (const CallPtr& call : group) {
    calls_by_stream[call->stream].push_back(call.get());
  }
  for (const auto& [stream, calls] : calls_by_stream) {
    for (const Call* writer : calls) {
      for (const Call* other : calls) {
        if (other != writer && overwrites(*writer, *other)) {
          machine.races.report("an NCCL call writes memory that another in its group uses");
        }
      }
    }
  }
}

}  // namespace cudasim::nccl
