#include "nccl/group.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <set>
#include <utility>

#include "machine/machine.h"
#include "nccl/checks.h"
#include "nccl/execution.h"

namespace cudasim::nccl {
namespace {

constexpr int kDefaultTimeoutSeconds = 20;

struct Group {
  int depth = 0;
  Calls calls;
  ncclResult_t error = ncclSuccess;  // one bad call fails them all
};

thread_local Group open_group;
std::condition_variable_any calls_matched;

Clique::Queue& queue_of(const Call& call) {
  Clique& clique = *call.comm->clique;
  switch (call.kind) {
    case Kind::kSend:
      return clique.sends[{call.comm->rank, call.peer}];
    case Kind::kRecv:
      return clique.receives[{call.peer, call.comm->rank}];
    default:
      return clique.collectives[call.comm->rank];
  }
}

CallPtr take_first(Clique::Queue& queue) {
  CallPtr call = std::move(queue.front());
  queue.pop_front();
  return call;
}

void run_matched_collectives(Machine& machine, Clique& clique) {
  while (std::ranges::none_of(clique.collectives, &Clique::Queue::empty)) {
    Calls calls;
    for (Clique::Queue& queue : clique.collectives) {
      calls.push_back(take_first(queue));
    }
    run_collective(machine, calls);
  }
}

void run_matched_pairs(Machine& machine, Clique& clique) {
  std::map<Stream*, double> finish_us;
  for (auto& [route, sends] : clique.sends) {
    Clique::Queue& receives = clique.receives[route];
    while (!sends.empty() && !receives.empty()) {
      run_pair(machine, *take_first(sends), *take_first(receives), finish_us);
    }
  }
  for (const auto& [stream, last_arrival_us] : finish_us) {
    stream->free_at_us = last_arrival_us + cost::kNcclLatencyUs;
  }
}

// Queues the calls, and runs all that now have a match, whichever thread made them.
void post(Machine& machine, const Calls& calls) {
  std::set<ncclComm*> comms;
  for (const CallPtr& call : calls) {
    comms.insert(call->comm);
    call->seen_at_start = call->stream->seen;
  }
  machine.host_us += cost::kNcclLaunchUs * comms.size();
  machine.activity.nccl_launches += comms.size();
  for (const CallPtr& call : calls) {
    machine.begin_operation(*call->stream);
    if (has_fault(machine.faults, Fault::kNcclStall, Fault::kPeerStall)) {
      machine.faults.stall(*call->stream);
    }
    queue_of(*call).push_back(call);
  }
  for (ncclComm* comm : comms) {
    run_matched_collectives(machine, *comm->clique);
    run_matched_pairs(machine, *comm->clique);
  }
  calls_matched.notify_all();
}

// Releases the machine while it waits, so that other threads can post their ranks' calls.
bool wait_until_matched(Machine& machine, const Calls& calls) {
  const std::chrono::seconds timeout(
      integer_setting("CUDASIM_NCCL_TIMEOUT", kDefaultTimeoutSeconds));
  return calls_matched.wait_for(machine.mutex, timeout, [&] {
    return std::ranges::none_of(calls,
                                [](const CallPtr& call) { return call->result == ncclInProgress; });
  });
}

// The caller must not hold the machine's lock, or waiting would not release it.
ncclResult_t launch_open_group() {
  LockedMachine machine;
  const Group group = std::exchange(open_group, {});
  if (group.error != ncclSuccess) {
    return group.error;
  }
  if (machine->faults.has(Fault::kNcclLaunchError)) {
    return ncclUnhandledCudaError;
  }
  check_independent(*machine, group.calls);
  post(*machine, group.calls);
  if (!wait_until_matched(*machine, group.calls)) {
    for (const CallPtr& call : group.calls) {
      std::erase(queue_of(*call), call);
    }
    return refuse("a call is never matched by the other ranks: a real node would hang");
  }
  for (const CallPtr& call : group.calls) {
    if (call->result != ncclSuccess) {
      return call->result;
    }
    call->stream->seen.join(call->seen_from_peers);
  }
  return ncclSuccess;
}

ncclResult_t add_to_open_group(Call call, cudaStream_t stream) {
  LockedMachine machine;
  call.stream = &machine->resolve(stream, call.comm->device);
  const ncclResult_t result = validate(*machine, call);
  if (result == ncclSuccess) {
    open_group.calls.push_back(std::make_shared<Call>(std::move(call)));
  } else if (open_group.depth > 0) {
    open_group.error = result;
  }
  return result;
}

}  // namespace

ncclResult_t enqueue(Call call, cudaStream_t stream) {
  if (!call.comm) {
    return ncclInvalidArgument;
  }
  const ncclResult_t result = add_to_open_group(std::move(call), stream);
  if (result != ncclSuccess || open_group.depth > 0) {
    return result;
  }
  return launch_open_group();
}

extern "C" {

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_group.depth == 0) {
    return refuse("ncclGroupEnd without ncclGroupStart");
  }
  --open_group.depth;
  return open_group.depth > 0 ? ncclSuccess : launch_open_group();
}

}  // extern "C"
}  // namespace cudasim::nccl
