#include "nccl/call.h"

#include <cstdio>

namespace cudasim::nccl {

size_t Call::piece_bytes() const { return count * size_of(type); }

Span Call::input() const {
  const bool is_root = comm->rank == peer;
  if (kind == Kind::kRecv || (kind == Kind::kBroadcast && !is_root)) {
    return {};
  }
  const size_t pieces = kind == Kind::kReduceScatter ? comm->clique->size : 1;
  return {send, pieces * piece_bytes()};
}

Span Call::output() const {
  const bool is_root = comm->rank == peer;
  const bool broadcasts_in_place = kind == Kind::kBroadcast && is_root && send == receive;
  if (kind == Kind::kSend || (kind == Kind::kReduce && !is_root) || broadcasts_in_place) {
    return {};
  }
  const size_t pieces = kind == Kind::kAllGather ? comm->clique->size : 1;
  return {receive, pieces * piece_bytes()};
}

size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    default:
      return 1;
  }
}

ncclResult_t refuse(const char* reason) {
  std::fprintf(stderr, "cudasim: NCCL misuse: %s\n", reason);
  return ncclInvalidUsage;
}

}  // namespace cudasim::nccl
