// Stands in for libc10_cuda, which only PyTorch's CUDA builds have. libc10 and all the headers are real.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "check.h"

// The simulator's own functions, from simulator/main.go.
extern "C" {
cudaError_t simKernel(cudaStream_t stream, const void* address, size_t size, int writes);
cudaError_t simWait(cudaStream_t stream, cudaStream_t other);
bool simIdle(cudaStream_t stream);
const char* simMistakes();
int simCalls(const char* method);
void simFailNext(const char* method);
int64_t simPhysicalBytes();
bool simThreadHasContext();
}

constexpr int device_count = 2;
constexpr int64_t KiB = 1 << 10, MiB = 1 << 20, device_bytes = 1024 * MiB;

const char* cudaGetErrorString(cudaError_t) { return "a CUDA error"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  properties->totalGlobalMem = device_bytes;
  return cudaSuccess;
}

// As in PyTorch, the default stream has the id 0, its other streams have odd ids, and an external one has its handle.
inline std::vector<cudaStream_t> pytorchs_streams;
inline thread_local c10::StreamId current_streams[device_count];

namespace c10 {
C10_DEFINE_REGISTRY(FreeCudaMemoryCallbacksRegistry, FreeMemoryCallback)
}

namespace c10::cuda {

DeviceIndex current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

cudaError_t SetDevice(DeviceIndex device, bool force) { return force || device != current_device() ? cudaSetDevice(device) : cudaSuccess; }

cudaStream_t CUDAStream::stream() const { return id() % 2 ? pytorchs_streams.at(id() / 2) : reinterpret_cast<cudaStream_t>(id()); }

CUDAStream getCurrentCUDAStream(DeviceIndex device) {
  if (device < 0) device = current_device();
  return CUDAStream(Stream(Stream::UNSAFE, Device(kCUDA, device), current_streams[device]));
}

#if SINCE(14)
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept = default;
void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool, CUDAErrorLogCapture*) {
#else
void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool) {
#endif
  if (error == cudaSuccess) return;
  cudaGetLastError();
  TORCH_CHECK(false, "CUDA error ", error);
}

std::atomic<CUDACachingAllocator::CUDAAllocator*> CUDACachingAllocator::allocator;

void CUDACachingAllocator::CUDAAllocatorConfig::parseArgs(const std::string& settings) {
  const std::string key = "per_process_memory_fraction:";
  if (settings.starts_with(key)) m_per_process_memory_fraction = std::stod(settings.substr(key.size()));
}

struct DeviceSwitch : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, current_device()}; }
  void uncheckedSetDevice(Device device) const noexcept override { SetDevice(device.index()); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    uncheckedSetDevice(device);
    return before;
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceSwitch)

}  // namespace c10::cuda
