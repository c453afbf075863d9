#include "nccl/execution.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "nccl/reduction.h"

namespace cudasim::nccl {
namespace {

void read_input(Machine& machine, const Call& call) {
  machine.races.touch(*call.stream, call.input(), Use::kRead, "NCCL");
}

void write_output(Machine& machine, const Call& call, const void* values) {
  const Span output = call.output();
  if (output.empty()) {
    return;
  }
  machine.races.touch(*call.stream, output, Use::kWrite, "NCCL");
  if (call.comm->clique->size > 1 &&
      has_fault(machine.faults, Fault::kNcclZeros, Fault::kPeerZeros)) {
    std::memset(output.begin(), 0, output.bytes);
  } else {
    std::memmove(output.begin(), values, output.bytes);
  }
}

bool ranks_agree(const Calls& calls) {
  const Call& first = *calls[0];
  return std::ranges::all_of(calls, [&](const CallPtr& call) {
    return call->kind == first.kind && call->count == first.count && call->type == first.type &&
           call->op == first.op && call->peer == first.peer;
  });
}

std::vector<char> concatenate_inputs(const Calls& calls) {
  std::vector<char> result;
  for (const CallPtr& call : calls) {
    const Span input = call->input();
    result.insert(result.end(), input.begin(), input.end());
  }
  return result;
}

void compute_outputs(Machine& machine, const Calls& calls) {
  for (const CallPtr& call : calls) {
    read_input(machine, *call);
  }
  // A broadcast is a gather in which only the root has an input.
  const Kind kind = calls[0]->kind;
  const bool gathers = kind == Kind::kAllGather || kind == Kind::kBroadcast;
  const std::vector<char> result = gathers ? concatenate_inputs(calls) : reduce_inputs(calls);
  for (const CallPtr& call : calls) {
    const size_t piece = kind == Kind::kReduceScatter ? call->comm->rank : 0;
    write_output(machine, *call, result.data() + piece * call->piece_bytes());
  }
}

// A rank cannot get its result before those that supply it have started.
void order_outputs_after_inputs(const Calls& calls) {
  Clock suppliers_seen;
  for (const CallPtr& call : calls) {
    if (!call->input().empty()) {
      suppliers_seen.join(call->seen_at_start);
    }
  }
  for (const CallPtr& call : calls) {
    if (!call->output().empty()) {
      call->seen_from_peers = suppliers_seen;
    }
  }
}

size_t bytes_per_link(const Call& call) {
  const size_t ranks = call.comm->clique->size;
  switch (call.kind) {
    case Kind::kAllGather:
    case Kind::kReduceScatter:
      return call.piece_bytes() * (ranks - 1);
    case Kind::kAllReduce:
      return static_cast<size_t>(call.piece_bytes() * (2.0 * (ranks - 1) / ranks));
    default:
      return call.piece_bytes();
  }
}

// Models a collective with a root as a chain through the ranks, and any other as a ring.
void schedule_collective(Machine& machine, const Calls& calls) {
  const Call& first = *calls[0];
  const size_t ranks = calls.size();
  const bool is_ring = ranks > 1 && first.kind != Kind::kBroadcast && first.kind != Kind::kReduce;
  const size_t links = is_ring ? ranks : ranks - 1;

  double start_us = 0;
  for (const CallPtr& call : calls) {
    start_us = std::max(start_us, call->stream->free_at_us);
  }
  double finish_us = start_us;
  for (size_t rank = 0; rank < links; ++rank) {
    const int from = calls[rank]->comm->device;
    const int to = calls[(rank + 1) % ranks]->comm->device;
    finish_us = std::max(finish_us, machine.transfer({from, to, bytes_per_link(first)}, start_us));
  }
  for (const CallPtr& call : calls) {
    call->stream->free_at_us = finish_us + cost::kNcclLatencyUs;
  }
}

}  // namespace

void run_collective(Machine& machine, const Calls& calls) {
  const bool agree = ranks_agree(calls);
  for (const CallPtr& call : calls) {
    call->result = agree ? ncclSuccess : refuse("ranks disagree about a collective");
  }
  if (!agree) {
    return;
  }
  compute_outputs(machine, calls);
  order_outputs_after_inputs(calls);
  schedule_collective(machine, calls);
  ++machine.activity.nccl_collectives;
}

void run_pair(Machine& machine, Call& send, Call& receive, std::map<Stream*, double>& finish_us) {
  const size_t bytes = send.piece_bytes();
  const bool agree = bytes == receive.piece_bytes();
  send.result = agree ? ncclSuccess : refuse("a send and its receive differ in size");
  receive.result = send.result;
  if (!agree) {
    return;
  }
  read_input(machine, send);
  write_output(machine, receive, send.send);
  if (bytes > 0) {
    receive.seen_from_peers = send.seen_at_start;
  }

  const double start_us = std::max(send.stream->free_at_us, receive.stream->free_at_us);
  const double arrival_us =
      machine.transfer({send.comm->device, receive.comm->device, bytes}, start_us);
  for (Stream* stream : {send.stream, receive.stream}) {
    finish_us[stream] = std::max(finish_us[stream], arrival_us);
  }
  ++machine.activity.nccl_pairs;
}

}  // namespace cudasim::nccl
