// Loads libgpumem.so, and converts PyTorch's streams and pool ids to those of gpumem.h.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>
#include <torch/headeronly/version.h>

#include <cstdio>
#include <string>

#include "gpumem.h"

// Whether this is PyTorch 2.minor or later.
#define SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace gpumem {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

inline std::string library_path;

[[gnu::noinline]] inline const gpumem_api* open_library() {
  void* library = dlopen(library_path.c_str(), RTLD_NOW);
  TORCH_CHECK(library, "gpumem: ", dlerror());
  auto* opened = reinterpret_cast<decltype(&gpumem_get_api)>(dlsym(library, "gpumem_get_api"))(GPUMEM_VERSION);
  TORCH_CHECK(opened->open(nullptr) == GPUMEM_OK, opened->last_error());
  return opened;
}

// Returns gpumem's table of functions, and loads the library at the first call. Go's runtime does not survive a
// fork, so it starts only when CUDA does. A child that is forked before then can still use both CUDA and
// gpumem.
[[gnu::always_inline]] inline const gpumem_api& api() {
  static const gpumem_api* table = open_library();
  return *table;
}

inline void check(gpumem_status status) { TORCH_CHECK(status == GPUMEM_OK, api().last_error()); }

// Like check, but warns instead of throwing, for calls that destructors make. It is silent in a forked child,
// where every call fails.
inline void warn(gpumem_status status) {
  if (status != GPUMEM_OK && status != GPUMEM_ERROR_FORKED) TORCH_WARN(api().last_error());
}

// Calls a gpumem function that allocates its result, and returns a pointer that releases the result.
template <class Result>
auto fetch(auto function, auto... arguments) {
  const Result* result = nullptr;
  check(function(arguments..., &result));
  return std::unique_ptr<const Result, void (*)(const void*)>(result, api().release);
}

// Describes gpumem's buffer that starts at address. The size is 0 if there is none.
inline gpumem_buffer lookup(const void* address) {
  gpumem_buffer found;
  return api().lookup(address, &found) == GPUMEM_OK ? found : gpumem_buffer{};
}

// The flags of PyTorch's own streams, and of external streams. Scripts use tensors on other streams without
// calling record_stream, so both kinds have undeclared uses.
inline constexpr uint32_t announced = GPUMEM_STREAM_ANNOUNCED | GPUMEM_STREAM_UNDECLARED_USES;
inline constexpr uint32_t fleeting = GPUMEM_STREAM_FLEETING | GPUMEM_STREAM_UNDECLARED_USES;

inline cudaStream_t raw(gpumem_stream stream) { return reinterpret_cast<cudaStream_t>(stream.handle); }

// Converts a stream. PyTorch never destroys its own streams, but an external stream may be destroyed at any
// time, so it is marked as fleeting. An external stream is recognized by its id, which equals its handle.
inline gpumem_stream describe(CUDAStream stream) {
  auto handle = reinterpret_cast<uintptr_t>(stream.stream());
  bool external = handle != 0 && handle == static_cast<uintptr_t>(stream.id());
  return {handle, stream.device_index(), external ? fleeting : announced};
}

inline std::string pool_name(MempoolId_t id) { return c10::str("torch ", id.first, ",", id.second); }

inline MempoolId_t pool_id(const char* name) {
  MempoolId_t id;
  return std::sscanf(name, "torch %llu,%llu", &id.first, &id.second) == 2 ? id : MempoolId_t{};
}

struct OpenPool {
  gpumem_pool pool = 0;
  int32_t opens = 0;
};

inline OpenPool find_pool(DeviceIndex device, MempoolId_t id) {
  OpenPool found;
  warn(api().pool_find(device, pool_name(id).c_str(), &found.pool, &found.opens));
  return found;
}

inline gpumem_pool open_pool(DeviceIndex device, MempoolId_t id) {
  gpumem_pool pool = 0;
  check(api().pool_open(device, pool_name(id).c_str(), GPUMEM_POOL_GRAPH, &pool));
  return pool;
}

inline std::vector<void*> live_buffers(gpumem_pool pool) {
  auto list = fetch<gpumem_addresses>(api().pool_buffers, pool);
  auto* first = reinterpret_cast<void* const*>(list->items);
  return {first, first + list->count};
}

}  // namespace gpumem
