// Capturing and replaying graphs. A cudaGraph_t and a cudaGraphExec_t both point to a Graph.
#include <atomic>
#include <utility>

#include "runtime/capture_rules.h"

namespace cudasim {
namespace {

std::atomic<bool> skips_replays = false;

// Clears the flag even if a node throws.
struct ReplayGuard {
  ReplayGuard() { is_replaying = true; }
  ~ReplayGuard() { is_replaying = false; }
};

// Takes every stream out of `origin`'s capture. Returns whether `origin` had joined all their work.
bool end_capture(Machine& machine, const Stream& origin) {
  const Graph* graph = origin.capture;
  const Clock joined = origin.captured;
  bool all_joined = true;
  for (Stream* stream : machine.streams) {
    if (stream->capture == graph) {
      all_joined = all_joined && joined.covers(stream->captured);
      stream->capture = nullptr;
      stream->captured = {};
      stream->branch = nullptr;
    }
  }
  return all_joined;
}

Stream& begin_graph_launch(cudaStream_t handle) {
  LockedMachine machine;
  Stream& stream = machine->resolve(handle);
  machine->count_launch(machine->activity.graph_launches);
  machine->activity.note_device(stream.device);
  return stream;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  LockedMachine machine;
  Graph* capture = machine->resolve(handle).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (capture && capture->is_spoiled) {
    *status = cudaStreamCaptureStatusInvalidated;
  }
  if (capture && id) {
    *id = capture->id;
  }
  if (graph) {
    *graph = reinterpret_cast<cudaGraph_t>(capture);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return ::cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  LockedMachine machine;
  Stream& stream = machine->resolve(handle);
  if (stream.capture || machine->is_default(stream)) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  stream.capture = new Graph{.id = ++last_id,
                             .binds_own_thread = mode != cudaStreamCaptureModeRelaxed,
                             .binds_all_threads = mode == cudaStreamCaptureModeGlobal};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  LockedMachine machine;
  const Stream& origin = machine->resolve(handle);
  Graph* graph = origin.capture;
  if (!graph) {
    return fail(cudaErrorIllegalState);
  }
  graph->restore_saved();
  const bool is_spoiled = graph->is_spoiled;
  if (!end_capture(*machine, origin) || is_spoiled) {
    delete graph;
    *result = nullptr;
    return fail(is_spoiled ? cudaErrorStreamCaptureInvalidated : cudaErrorStreamCaptureUnjoined);
  }
  *result = reinterpret_cast<cudaGraph_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *result = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}

// Runs the nodes without the machine's lock, so that threads can replay at the same time.
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  Stream& stream = begin_graph_launch(handle);
  if (skips_replays) {
    return cudaSuccess;
  }
  const ReplayGuard replaying;
  for (const Graph::Node& node : reinterpret_cast<Graph*>(graph)->nodes) {
    node(stream);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

void cudasim_skip_replays(int skips) { skips_replays = skips; }

}  // extern "C"
}  // namespace cudasim
