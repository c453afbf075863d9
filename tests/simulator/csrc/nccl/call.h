// This folder defines NCCL inside one process. Where the real library would hang (a rank is
// missing, or ranks disagree about the call), this one says why and returns an error.
#pragma once

#include <nccl.h>

#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "machine/faults.h"
#include "machine/stream.h"

namespace cudasim::nccl {

enum class Kind { kBroadcast, kReduce, kAllReduce, kAllGather, kReduceScatter, kSend, kRecv };

// One rank's part in a collective, or one end of a send.
struct Call {
  Kind kind;
  const void* send;
  void* receive;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;  // the root, for a collective that has one
  ncclComm* comm;

  Stream* stream = nullptr;
  ncclResult_t result = ncclInProgress;
  Clock seen_at_start = {};    // what has finished when it starts
  Clock seen_from_peers = {};  // what has finished on other ranks when it ends

  // The size of `count` elements, which is one rank's piece of a gathered or scattered buffer.
  size_t piece_bytes() const;
  // The memory that this rank reads, and that it writes. Either may be empty.
  Span input() const;
  Span output() const;
};

using CallPtr = std::shared_ptr<Call>;
using Calls = std::vector<CallPtr>;

// The ranks of a communicator, and their calls that are waiting for a match.
struct Clique {
  using Queue = std::deque<CallPtr>;
  using Route = std::pair<int, int>;  // the sending rank and the receiving rank

  explicit Clique(int size) : size(size), collectives(size) {}

  const int size;
  std::vector<Queue> collectives;  // by rank
  std::map<Route, Queue> sends;
  std::map<Route, Queue> receives;
};

// Whether NCCL has `own`, or inherits `of_peers` because it uses peer access.
bool has_fault(const Faults& faults, Fault own, Fault of_peers);

size_t size_of(ncclDataType_t type);

// Prints the reason and returns ncclInvalidUsage.
ncclResult_t refuse(const char* reason);

}  // namespace cudasim::nccl

struct ncclComm {
  std::shared_ptr<cudasim::nccl::Clique> clique;
  int rank;
  int device;
  bool is_destroyed = false;
};
