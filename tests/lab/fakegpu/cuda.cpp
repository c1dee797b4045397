// The CUDA runtime, with as much of the driver as torch asks for. Device memory is host memory.
// What is not defined here goes to the real libcudart, which has the error texts and fails everything else.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "fakegpu.h"

using namespace fakegpu;
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

constexpr int kMostDevices = 16, kVersion = 13000;
constexpr size_t kLaunchQueue = 1024, kMemory = size_t(16) << 30;

// An in-order queue, with a thread that starts at the first task. Streams are never freed.
struct CUstream_st {
  int device;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  uint64_t issued = 0, done = 0;

  explicit CUstream_st(int device) : device(device) {}

  uint64_t push(std::function<void()> task) {
    Lock lock(mutex);
    changed.wait(lock, [&] { return tasks.size() < kLaunchQueue; });
    tasks.push_back(std::move(task));
    if (!issued++) std::thread([this] { serve(); }).detach();
    changed.notify_all();
    return issued;
  }
  uint64_t end() {
    Lock lock(mutex);
    return issued;
  }
  bool reached(uint64_t place) {
    Lock lock(mutex);
    return done >= place;
  }
  void await(uint64_t place) {
    Lock lock(mutex);
    changed.wait(lock, [&] { return done >= place; });
  }

  void serve() {
    pthread_setname_np(pthread_self(), "fakegpu-stream");
    for (Lock lock(mutex);; done++, changed.notify_all()) {
      changed.wait(lock, [&] { return !tasks.empty(); });
      auto task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
    }
  }
};

// A place in a stream.
struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t place = 0;
  std::shared_ptr<Clock::time_point> time;  // only if it was made for timing
  bool captured = false;
};

namespace {

struct Block {
  size_t size;
  int device;  // -1 for pinned host memory
};
struct State {
  std::mutex mutex;
  std::vector<int> visible;
  std::atomic<cudaStream_t> contexts[kMostDevices] = {};  // a context is its default stream
  std::vector<cudaStream_t> streams;
  std::map<const char*, Block> blocks;
  std::unordered_map<const void*, const char*> kernels;
};
State& state() {
  static auto* kept = new State;  // never destroyed, since threads outlive static destructors
  return *kept;
}

std::atomic<pid_t> initialized_in;
std::atomic<cudaError_t> sticky;
thread_local cudaError_t last_error;
thread_local int current;

cudaError_t fail(cudaError_t error) { return error ? last_error = error : error; }

// Entries are indices or beginnings of UUIDs, and the list ends at the first that names no device.
std::vector<int> visible_devices() {
  std::string every;
  for (int device = 0; device < device_count(); device++) every += std::to_string(device) + ",";
  std::istringstream list(setting("CUDA_VISIBLE_DEVICES", every.c_str()));
  std::vector<int> found;
  for (std::string entry; getline(list, entry, ',');) {
    int device = 0;
    auto named = [&] {
      return entry == std::to_string(device) || (entry.size() > 4 && uuid_of(device).starts_with(entry));
    };
    while (device < device_count() && !named()) device++;
    if (device == device_count()) break;
    found.push_back(device);
  }
  return found;
}

void load_operators() {
  Dl_info self;
  if (!dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) || !dladdr((void*)load_operators, &self)) return;
  std::string path = self.dli_fname;
  if (!dlopen((path.substr(0, path.rfind('/')) + "/operators.so").c_str(), RTLD_NOW))
    fprintf(stderr, "fakegpu: no arithmetic: %s\n", dlerror());
}

cudaError_t initialize() {
  static std::once_flag once;
  std::call_once(once, [] {
    state().visible = visible_devices();
    initialized_in = getpid();
    log("init");
    load_operators();
  });
  if (initialized_in != getpid()) return cudaErrorInitializationError;  // a fork
  return state().visible.empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t check(int device) {
  if (auto error = initialize()) return error;
  return device >= 0 && device < int(state().visible.size()) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaStream_t context() {
  auto& made = state().contexts[current];
  if (made) return made;
  Lock lock(state().mutex);
  if (!made) {
    nap(fault().number("slow-device", 0));
    made = state().streams.emplace_back(new CUstream_st(current));
    log("context on GPU " + std::to_string(physical_device()));
  }
  return made;
}

cudaStream_t resolve(cudaStream_t stream) { return stream > cudaStreamPerThread ? stream : context(); }
cudaError_t drain(cudaStream_t stream) {
  stream->await(stream->end());
  return fail(sticky);
}

Block block_of(const void* pointer) {  // size 0 is pageable host memory
  Lock lock(state().mutex);
  auto at = state().blocks.upper_bound((const char*)pointer);
  if (at == state().blocks.begin() || (--at, pointer >= at->first + at->second.size)) return {0, -1};
  return at->second;
}

size_t used(int device) {
  Lock lock(state().mutex);
  size_t sum = 0;
  for (auto& [_, block] : state().blocks) sum += block.device == device ? block.size : 0;
  return sum;
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  *pointer = nullptr;
  if (!size) return cudaSuccess;
  if (used(device) + size > kMemory) return fail(cudaErrorMemoryAllocation);
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  Lock lock(state().mutex);
  state().blocks[(char*)*pointer] = {size, device};
  return cudaSuccess;
}

// No kernel can run. torch.cuda._sleep is imitated at a cycle a nanosecond. Any other would leave wrong numbers.
cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  Lock lock(state().mutex);
  std::string name = state().kernels.contains(kernel) ? state().kernels[kernel] : "?";
  lock.unlock();
  if (name.find("spin_kernel") == name.npos)
    log("skipped kernel " + name);
  else
    enqueue(stream, [cycles = *(int64_t*)arguments[0]] { nap(cycles / 1e9); });
  return cudaSuccess;
}

}  // namespace

namespace fakegpu {

void enqueue(cudaStream_t stream, std::function<void()> task) {
  if (capturing(stream))
    capture(std::move(task));
  else
    resolve(stream)->push(std::move(task));
}
bool idle(cudaStream_t stream) { return !capturing(stream) && resolve(stream)->reached(resolve(stream)->end()); }
void poison(cudaError_t error) { sticky = error; }
int physical_device() { return state().visible.at(current); }

}  // namespace fakegpu

#define DEVICE(device) \
  if (auto error = check(device)) return fail(error)
#define CONTEXT    \
  DEVICE(current); \
  context()

extern "C" {

// Devices

cudaError_t cudaGetLastError() { return sticky ? sticky.load() : std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return sticky ? sticky.load() : last_error; }
cudaError_t cudaDriverGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  DEVICE(0);
  *count = state().visible.size();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  DEVICE(0);
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  DEVICE(device);
  current = device;
  context();
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  DEVICE(device);
  *value = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  *least = 0, *most = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  DEVICE(device);
  snprintf(id, size, "0000:%02x:00.0", state().visible[device]);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* about, int device) {
  DEVICE(device);
  *about = {.name = "Emulated GPU"};
  about->major = 8, about->totalGlobalMem = kMemory, about->multiProcessorCount = 1, about->warpSize = 32;
  about->maxThreadsPerBlock = about->maxThreadsPerMultiProcessor = 1024;
  about->uuid.bytes[3] = about->pciBusID = state().visible[device];
  for (int axis : {0, 1, 2}) about->maxThreadsDim[axis] = 1024, about->maxGridSize[axis] = 65535;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  CONTEXT;
  auto streams = (Lock(state().mutex), state().streams);
  for (auto stream : streams)
    if (stream->device == current) drain(stream);
  return fail(sticky);
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) {
  CONTEXT;
  return allocate(pointer, size, current);
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  CONTEXT;
  return allocate(pointer, size, -1);
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  CONTEXT;
  *total = kMemory, *free = kMemory - used(current);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  CONTEXT;
  if (!pointer) return cudaSuccess;
  if (auto error = cudaDeviceSynchronize()) return error;
  Lock lock(state().mutex);
  auto found = state().blocks.extract((char*)pointer);
  return fail(found && !munmap(pointer, found.mapped().size) ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* about, const void* pointer) {
  DEVICE(0);
  Block block = block_of(pointer);
  auto type = !block.size ? cudaMemoryTypeUnregistered : block.device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  *about = {type, std::max(block.device, 0), (void*)pointer, (void*)pointer};
  return cudaSuccess;
}

// Pageable memory is read before the call returns, and written only by waiting for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  CONTEXT;
  if (block_of(from).size)
    enqueue(stream, [=] { memmove(to, from, size); });
  else
    enqueue(stream, [=, staged = std::string((const char*)from, size)] { memcpy(to, staged.data(), size); });
  return block_of(to).size ? fail(sticky) : drain(resolve(stream));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr) ?: drain(context());
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  CONTEXT;
  enqueue(stream, [=] { memset(to, value, size); });
  return cudaSuccess;
}

// Streams and events. Every stream is non-blocking, as all of torch's are.

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  CONTEXT;
  Lock lock(state().mutex);
  *stream = state().streams.emplace_back(new CUstream_st(current));
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CONTEXT;
  return drain(resolve(stream));
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  CONTEXT;
  return fail(sticky) ?: idle(stream) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  CONTEXT;
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  CONTEXT;
  *event = new CUevent_st{.time = flags & cudaEventDisableTiming ? nullptr : std::make_shared<Clock::time_point>()};
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CONTEXT;
  event->captured = capturing(stream);
  if (event->captured) return cudaSuccess;
  stream = resolve(stream);
  event->place = event->time ? stream->push([time = event->time] { *time = Clock::now(); }) : stream->end();
  event->stream = stream;
  return fail(sticky);
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  DEVICE(0);
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  return fail(sticky) ?: !event->stream || event->stream->reached(event->place) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  DEVICE(0);
  if (event->stream) event->stream->await(event->place);
  return fail(sticky);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time) return fail(cudaErrorInvalidResourceHandle);
  if (auto error = cudaEventQuery(start) ?: cudaEventQuery(end)) return error;
  *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  CONTEXT;
  if (event->captured)
    join_capture(stream);
  else if (!capturing(stream) && cudaEventQuery(event) == cudaErrorNotReady)
    enqueue(stream, [other = event->stream, place = event->place] { other->await(place); });
  return fail(sticky);
}

// Kernels

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, void*, void*, void*, void*,
                            int*) {
  Lock lock(state().mutex);
  state().kernels[kernel] = name;
}
cudaError_t __cudaGetKernel(cudaKernel_t* handle, const void* kernel) {
  *handle = (cudaKernel_t)kernel;
  return cudaSuccess;
}

thread_local cudaStream_t launching_on;
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  launching_on = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = launching_on;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  CONTEXT;
  return launch(kernel, arguments, stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  CONTEXT;
  return launch(kernel, arguments, stream);
}

// The driver. Its error numbers are the runtime's, for those used here.

CUresult cuInit(unsigned) { return CUresult(initialize()); }
CUresult cuDriverGetVersion(int* version) {
  *version = kVersion;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* handle, int device) {
  *handle = device;
  return CUresult(check(device));
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* found) {
  *found = (CUcontext)state().contexts[current].load();
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "not emulated";
  return CUDA_SUCCESS;
}

// In a fork of an initialized process, the driver answers as if cuInit had never been called.
CUresult cuDeviceGetCount(int* count) {
  *count = state().visible.size();
  return initialized_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = state().contexts[device] != nullptr;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  CUresult (*unsupported)() = [] { return CUDA_ERROR_NOT_SUPPORTED; };
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
