// Implements PyTorch's memory fraction. The fraction bounds the sum of PyTorch's memory in gpumem and in the
// original allocator, so each allocator's limit is what the other has left over. CuPy's arrays do not count.
#pragma once

#include <algorithm>
#include <vector>

#include "original.h"

namespace gpumem {

class Fractions {
 public:
  explicit Fractions(Original& original) : original_(original) {}

  void init(int device_count) {
    devices_.resize(device_count);
    if (double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1) {
      for (DeviceIndex device = 0; device < device_count; device++) set(device, fraction);
    }
  }

  DeviceIndex device_count() const { return devices_.size(); }
  double get(DeviceIndex device) const { return devices_.at(device).fraction; }

  // Sets a device's fraction, without creating a CUDA context on the device.
  void set(DeviceIndex device, double fraction) {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "gpumem: the memory fraction ", fraction, " is not between 0 and 1");
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    devices_.at(device) = {fraction, static_cast<double>(properties.totalGlobalMem)};
    check(api().set_default_limit(device, fraction == 1 ? 0 : left_for_gpumem(device)));
  }

  // Call this before the original allocator may grow.
  void limit_original(DeviceIndex device) {
    auto [fraction, total] = devices_.at(device);
    if (fraction == 1) return;
    gpumem_layout layout;
    check(api().layout(device, &layout));
    original_->setMemoryFraction(std::max(0.0, fraction - layout.default_bytes / total), device);
  }

  // Call this after the original allocator may have grown or shrunk.
  void limit_gpumem(DeviceIndex device) {
    if (get(device) < 1) warn(api().set_default_limit(device, left_for_gpumem(device)));
  }

 private:
  struct Device {
    double fraction = 1, total = 0;
  };

  // Returns the part of the fraction that the original allocator has not taken. It is at least 1, since a limit
  // of 0 means no limit.
  int64_t left_for_gpumem(DeviceIndex device) {
    int64_t taken = original_.used() ? original_->getDeviceStats(device).reserved_bytes[0].current : 0;
    return std::max<int64_t>(1, devices_[device].fraction * devices_[device].total - taken);
  }

  Original& original_;
  std::vector<Device> devices_;
};

}  // namespace gpumem
