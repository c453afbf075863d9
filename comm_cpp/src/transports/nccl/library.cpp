#include "library.h"

#include <dlfcn.h>

#include <optional>
#include <type_traits>

namespace gpucomm::nccl {
namespace {

// Every function comes from one library: one that is loaded globally, or else PyTorch's own.
// Loading a second NCCL beside PyTorch's would double its memory.
std::optional<Library> load() {
  void* handle = RTLD_DEFAULT;
  if (!dlsym(handle, "ncclCommInitAll")) {
    handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
    if (!handle) {
      return std::nullopt;
    }
  }
  bool is_complete = true;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(handle, name));
    is_complete &= function != nullptr;
  };
  Library api{};
  find(api.error_string, "ncclGetErrorString");
  find(api.init_all, "ncclCommInitAll");
  find(api.abort, "ncclCommAbort");
  find(api.async_error, "ncclCommGetAsyncError");
  find(api.group_start, "ncclGroupStart");
  find(api.group_end, "ncclGroupEnd");
  find(api.broadcast, "ncclBroadcast");
  find(api.reduce, "ncclReduce");
  find(api.all_reduce, "ncclAllReduce");
  find(api.all_gather, "ncclAllGather");
  find(api.reduce_scatter, "ncclReduceScatter");
  find(api.send, "ncclSend");
  find(api.receive, "ncclRecv");
  return is_complete ? std::optional(api) : std::nullopt;
}

}  // namespace

const Library* library() {
  static const auto api = load();
  return api ? &*api : nullptr;
}

}  // namespace gpucomm::nccl
