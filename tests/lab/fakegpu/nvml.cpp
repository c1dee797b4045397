// NVML, which ignores CUDA_VISIBLE_DEVICES and does not initialize CUDA. A handle is the GPU's index plus one.
// A GPU is healthy unless the file FAKEGPU_NVML has a line for it. The file is read at each call, so it can change.
#include <cstdint>
#include <fstream>

#include "fakegpu.h"

using namespace fakegpu;

namespace {

enum Result { kSuccess = 0, kInvalid = 2, kUnsupported = 3, kNotFound = 6, kTooSmall = 7, kTimeout = 10 };
using Handle = long;
constexpr unsigned kRecoveryAction = 230, kLinks = 18;
constexpr uint64_t kXidEvent = 8;

struct FieldValue {
  uint32_t id, scope;
  int64_t timestamp, latency;
  int type, result;
  uint64_t value;
};
struct FabricInfo {
  uint8_t cluster[16];
  int status;
  uint32_t clique;
  uint8_t state;
};
struct Event {
  Handle device;
  uint64_t type, data;
  uint32_t gpu_instance, compute_instance;
};
using EventSet = std::map<Handle, int>;  // the last Xid that each registered GPU has shown

// A line is "gpu=INDEX" and what ails that GPU. With "host=NAME" it holds on that host alone.
Words condition(Handle handle) {
  std::ifstream file(setting("FAKEGPU_NVML"));
  for (std::string line; getline(file, line);) {
    Words words(line);
    bool here = !words.contains("host") || words["host"] == host_name();
    if (here && words.number("gpu", -1) == handle - 1) return words;
  }
  return Words("");
}

template <class T>
int answer(Handle handle, const char* name, T* value, double healthy) {
  *value = condition(handle).number(name, healthy);
  return kSuccess;
}

int answer(char* text, unsigned size, const std::string& value) {
  snprintf(text, size, "%s", value.c_str());
  return kSuccess;
}

}  // namespace

extern "C" {

int nvmlInit() {
  nap(condition(1).number("slow-start", 0));
  return kSuccess;
}
int nvmlInit_v2() { return nvmlInit(); }
int nvmlInitWithFlags(unsigned) { return nvmlInit(); }
int nvmlShutdown() { return kSuccess; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return answer(text, size, "580.0.emulated"); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

int nvmlSystemGetProcessName(unsigned pid, char* text, unsigned size) {
  std::string name;
  getline(std::ifstream("/proc/" + std::to_string(pid) + "/cmdline"), name, '\0');
  return name.empty() ? kNotFound : answer(text, size, name);
}

// Handles

int nvmlDeviceGetCount_v2(int* count) {
  *count = device_count();
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(int index, Handle* handle) {
  *handle = index + 1;
  if (index >= device_count()) return kInvalid;
  return condition(*handle).number("no-handle", kSuccess);
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  for (int index = 0; index < device_count(); index++)
    if (uuid_of(index) == uuid) return nvmlDeviceGetHandleByIndex_v2(index, handle);
  return kNotFound;
}

int nvmlDeviceGetUUID(Handle handle, char* text, unsigned size) { return answer(text, size, uuid_of(handle - 1)); }
int nvmlDeviceGetName(Handle, char* text, unsigned size) { return answer(text, size, "Emulated GPU"); }

// Health

int nvmlDeviceGetTotalEccErrors(Handle handle, int, int, uint64_t* count) { return answer(handle, "ecc", count, 0); }
int nvmlDeviceGetCurrPcieLinkWidth(Handle handle, unsigned* width) { return answer(handle, "pcie", width, 16); }

int nvmlDeviceGetMemoryInfo(Handle handle, uint64_t* total_free_used) {
  total_free_used[0] = 80ull << 30;
  total_free_used[2] = uint64_t(condition(handle).number("used-mib", 0)) << 20;
  total_free_used[1] = total_free_used[0] - total_free_used[2];
  return kSuccess;
}

int nvmlDeviceGetCurrentClocksEventReasons(Handle handle, uint64_t* reasons) {
  return answer(handle, "throttle", reasons, 1);  // 1 is an idle GPU
}

int nvmlDeviceGetRemappedRows(Handle handle, unsigned* corrected, unsigned* uncorrected, unsigned* pending,
                              unsigned* failed) {
  *corrected = 0;
  answer(handle, "remapped", uncorrected, 0);
  answer(handle, "remap-pending", pending, 0);
  return answer(handle, "remap-failed", failed, 0);
}

int nvmlDeviceGetFieldValues(Handle handle, int count, FieldValue* fields) {
  for (FieldValue* field = fields; field < fields + count; field++) {
    field->type = 1;  // unsigned int
    field->result = field->id == kRecoveryAction ? answer(handle, "recovery", &field->value, 0) : kUnsupported;
  }
  return kSuccess;
}

int nvmlDeviceGetNvLinkState(Handle handle, unsigned link, unsigned* active) {
  *active = link < condition(handle).number("nvlinks", kLinks);
  return link < kLinks ? kSuccess : kInvalid;
}

int nvmlDeviceGetGpuFabricInfo(Handle handle, FabricInfo* fabric) {
  *fabric = {};
  answer(handle, "fabric-status", &fabric->status, kSuccess);
  return answer(handle, "fabric-state", &fabric->state, 3);  // 3 is "completed"
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, unsigned* processes) {
  unsigned holder = condition(handle).number("holder", 0);
  *count = holder != 0;
  if (holder && !processes) return kTooSmall;
  if (holder) processes[0] = holder;
  return kSuccess;
}

// Events. An Xid is raised when a GPU's "xid" changes after it was registered.

int nvmlDeviceGetSupportedEventTypes(Handle, uint64_t* types) {
  *types = kXidEvent;
  return kSuccess;
}

int nvmlEventSetCreate(EventSet** set) {
  *set = new EventSet;
  return kSuccess;
}

int nvmlEventSetFree(EventSet* set) {
  delete set;
  return kSuccess;
}

int nvmlDeviceRegisterEvents(Handle handle, uint64_t types, EventSet* set) {
  return types == kXidEvent ? answer(handle, "xid", &(*set)[handle], 0) : kUnsupported;
}

int nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned milliseconds) {
  for (unsigned waited = 0; waited <= milliseconds; waited += 10) {
    for (auto& [handle, last] : *set) {
      int xid = condition(handle).number("xid", 0);
      if (!xid || xid == last) continue;
      last = xid;
      *event = {handle, kXidEvent, uint64_t(xid)};
      return kSuccess;
    }
    nap(0.01);
  }
  return kTimeout;
}

// torch insists that these exist.
int nvmlDeviceGetHandleByPciBusId_v2() { return kUnsupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kUnsupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kUnsupported; }
int nvmlDeviceGetComputeRunningProcesses() { return kUnsupported; }

}  // extern "C"
