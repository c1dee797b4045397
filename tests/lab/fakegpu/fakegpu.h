// What the parts of the emulation offer each other. docs/gpus.md describes the whole.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <string>

namespace fakegpu {

// host.cpp

std::string setting(const char* name, const char* otherwise = "");
std::string host_name();
int device_count();
std::string uuid_of(int device);
void nap(double seconds);
void log(const std::string& text);

// Text such as "hang rank=1 at=5".
struct Words : std::map<std::string, std::string> {
  explicit Words(const std::string& text);
  double number(const char* name, double otherwise) const;
};

// The words of FAKEGPU_FAULT, or none if they do not apply to this process.
Words fault();

// cuda.cpp

// Runs `task` when `stream` reaches it. Blocks while the launch queue is full, as a launch does.
void enqueue(cudaStream_t stream, std::function<void()> task);
bool idle(cudaStream_t stream);
// Makes every later call that waits for the device fail with `error`, like a fault in a kernel.
void poison(cudaError_t error);
// The current device's index on its host, whatever CUDA_VISIBLE_DEVICES says.
int physical_device();

// graphs.cpp

bool capturing(cudaStream_t stream);
// Adds `task` to the graph that is being captured.
void capture(std::function<void()> task);
// Draws `stream` into the capture, as waiting for a captured event does.
void join_capture(cudaStream_t stream);
// For a call that is forbidden during a capture, unless its thread has left the default mode.
bool spoils_capture();

}  // namespace fakegpu
