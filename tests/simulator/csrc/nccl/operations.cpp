// The collectives, and point-to-point calls.
#include "nccl/call.h"
#include "nccl/group.h"

namespace cudasim::nccl {
namespace {

// Sends piece i of `send` to rank i, and receives piece i of `receive` from it. Either may be null.
void exchange_pieces(const void* send, void* receive, size_t count, ncclDataType_t type,
                     ncclComm_t comm, cudaStream_t stream) {
  for (int peer = 0; peer < comm->clique->size; ++peer) {
    const size_t offset = peer * count * size_of(type);
    if (send) {
      ncclSend(static_cast<const char*>(send) + offset, count, type, peer, comm, stream);
    }
    if (receive) {
      ncclRecv(static_cast<char*>(receive) + offset, count, type, peer, comm, stream);
    }
  }
}

}  // namespace

extern "C" {

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kBroadcast, send, receive, count, type, ncclSum, root, comm}, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kReduce, send, receive, count, type, op, root, comm}, stream);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kAllReduce, send, receive, count, type, op, 0, comm}, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kReduceScatter, send, receive, count, type, op, 0, comm}, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kAllGather, send, receive, count, type, ncclSum, 0, comm}, stream);
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kSend, send, nullptr, count, type, ncclSum, peer, comm}, stream);
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue({Kind::kRecv, nullptr, receive, count, type, ncclSum, peer, comm}, stream);
}

// These are groups of sends and receives, whose errors ncclGroupEnd returns.

ncclResult_t ncclAlltoAll(const void* send, void* receive, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  exchange_pieces(send, receive, count, type, comm, stream);
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(send, count, type, root, comm, stream);
  if (comm->rank == root) {
    exchange_pieces(nullptr, receive, count, type, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  if (comm->rank == root) {
    exchange_pieces(send, nullptr, count, type, comm, stream);
  }
  ncclRecv(receive, count, type, root, comm, stream);
  return ncclGroupEnd();
}

}  // extern "C"
}  // namespace cudasim::nccl
