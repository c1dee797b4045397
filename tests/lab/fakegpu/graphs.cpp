// CUDA graphs. A graph is the captured tasks in the order of their issue, which is one valid order to run them in.
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "fakegpu.h"

using Tasks = std::vector<std::function<void()>>;
struct CUgraph_st {
  std::shared_ptr<Tasks> tasks = std::make_shared<Tasks>();
};
struct CUgraphExec_st {
  std::shared_ptr<Tasks> tasks;
};

namespace {

// torch captures one graph at a time.
std::mutex mutex;
std::set<cudaStream_t> streams;
cudaGraph_t graph;
unsigned long long captures;
bool spoiled;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

}  // namespace

namespace fakegpu {

bool capturing(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  return streams.contains(stream);
}

void capture(std::function<void()> task) {
  std::lock_guard lock(mutex);
  graph->tasks->push_back(std::move(task));
}

void join_capture(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  if (graph) streams.insert(stream);
}

bool spoils_capture() {
  std::lock_guard lock(mutex);
  bool forbidden = graph && thread_mode == cudaStreamCaptureModeGlobal;
  spoiled |= forbidden;
  return forbidden;
}

}  // namespace fakegpu

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return cudaThreadExchangeStreamCaptureMode(mode); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  std::lock_guard lock(mutex);
  if (graph) return cudaErrorIllegalState;
  graph = new CUgraph_st;
  streams = {stream};
  captures++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* captured) {
  std::lock_guard lock(mutex);
  *captured = graph;
  graph = nullptr;
  streams.clear();
  return std::exchange(spoiled, false) ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = fakegpu::capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* captured, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id) *id = captures;
  if (captured) *captured = graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t captured, cudaGraphNode_t*, size_t* count) {
  *count = captured->tasks->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t captured, unsigned long long) {
  *runnable = new CUgraphExec_st{captured->tasks};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t captured, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(runnable, captured, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  fakegpu::enqueue(stream, [tasks = runnable->tasks] {
    for (auto& task : *tasks) task();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t captured) {
  delete captured;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  delete runnable;
  return cudaSuccess;
}

// What torch ties to a graph's lifetime is never freed.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t, unsigned, unsigned) {
  *object = static_cast<cudaUserObject_t>(data);
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }

}  // extern "C"
