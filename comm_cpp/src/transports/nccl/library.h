// The part of NCCL's C interface that we call, found at run time so that building needs neither
// its header nor CUDA's.
#pragma once

#include <cstddef>

namespace gpucomm::nccl {

using Result = int;  // 0 is success
constexpr Result kInProgress = 7;
using Communicator = struct OpaqueCommunicator*;
using StreamHandle = void*;

enum class Type : int {
  kInt8 = 0,
  kUint8 = 1,
  kInt32 = 2,
  kInt64 = 4,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBfloat16 = 9,
};

enum class Operation : int { kSum = 0, kProd = 1, kMax = 2, kMin = 3, kAverage = 4 };

struct Library {
  const char* (*error_string)(Result);
  Result (*init_all)(Communicator*, int count, const int* devices);
  Result (*abort)(Communicator);
  Result (*async_error)(Communicator, Result*);
  Result (*group_start)();
  Result (*group_end)();
  Result (*broadcast)(const void* from, void* to, size_t count, Type, int root, Communicator,
                      StreamHandle);
  Result (*reduce)(const void* from, void* to, size_t count, Type, Operation, int root,
                   Communicator, StreamHandle);
  Result (*all_reduce)(const void* from, void* to, size_t count, Type, Operation, Communicator,
                       StreamHandle);
  Result (*all_gather)(const void* from, void* to, size_t piece_count, Type, Communicator,
                       StreamHandle);
  Result (*reduce_scatter)(const void* from, void* to, size_t piece_count, Type, Operation,
                           Communicator, StreamHandle);
  Result (*send)(const void* from, size_t count, Type, int peer, Communicator, StreamHandle);
  Result (*receive)(void* to, size_t count, Type, int peer, Communicator, StreamHandle);
};

// Null if the process has no NCCL.
const Library* library();

}  // namespace gpucomm::nccl
