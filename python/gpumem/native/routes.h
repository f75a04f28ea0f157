// PyTorch sends allocations to a pool by a filter, for a capture and for use_mem_pool alike.
#pragma once

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include "library.h"

namespace gpumem {

class Routes {
 public:
  struct Target {
    gpumem_pool pool = 0;
    bool custom = false;  // the pool has an allocator of the user's
  };

  void begin(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter, bool custom) {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // A capture's filter accepts nothing yet. The others accept the current stream.
    bool capture = stream.stream() && !filter(stream);
    if (capture) abandon(stream);
    Route route{device, id, std::move(filter), {open_pool(device, id), custom}};
    std::lock_guard lock(mutex_);
    try {
      if (capture) announce(route, describe(stream));
    } catch (...) {
      warn(api().pool_close(route.target.pool));
      throw;
    }
    routes_.push_back(std::move(route));
    any_ = true;
  }

  void end(DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto matches = [&](const Route& r) { return r.device == device && r.id == id; };
    // Threads that share a pool each end their own route.
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route& r) { return matches(r) && r.thread == std::this_thread::get_id(); });
    if (route == routes_.rend()) route = std::find_if(routes_.rbegin(), routes_.rend(), matches);
    TORCH_CHECK(route != routes_.rend(), "gpumem: no allocations are going to pool ", pool_name(id));
    TORCH_CHECK(!route->graph || !capturing(route->origin), "gpumem does not support conditional nodes in CUDA graphs");
    // A capture that failed has destroyed its graph, and left an error.
    finish(std::next(route).base(), cudaPeekAtLastError() == cudaSuccess);
  }

  Target find(gpumem_stream stream) {
    if (!any_.load(std::memory_order_relaxed)) return {};
    std::lock_guard lock(mutex_);
    auto raw = reinterpret_cast<cudaStream_t>(stream.handle);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (route->device != stream.device || !route->filter(raw)) continue;
      // Extensions route first, and then capture by CUDA's own calls.
      if (raw && std::none_of(routes_.begin(), routes_.end(), [](const Route& r) { return r.graph; }) && capturing(raw)) announce(*route, stream);
      if (route->graph && !route->made) route->made = graph_of(raw);
      return route->target;
    }
    return {};
  }

  // PyTorch never shows its allocator the graph, so a capture that allocates nothing needs this.
  void observe(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    if (auto route = capture_on(stream); route != routes_.end()) route->made = graph_of(stream);
  }

  // After a capture has failed, PyTorch neither ends its route nor releases its pool.
  void abandon(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    if (auto route = capture_on(stream); route != routes_.end() && !capturing(stream)) {
      gpumem_pool pool = route->target.pool;
      finish(route, false);
      check(api().pool_close(pool));
    }
  }

 private:
  struct Route {
    DeviceIndex device;
    MempoolId_t id;
    std::function<bool(cudaStream_t)> filter;
    Target target;
    std::thread::id thread = std::this_thread::get_id();
    gpumem_graph graph = 0;  // with the next two, set for a capture
    cudaStream_t origin = nullptr;
    cudaGraph_t made = nullptr;
  };
  using Position = std::vector<Route>::iterator;

  static bool capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
  }

  static cudaGraph_t graph_of(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph));
    return status == cudaStreamCaptureStatusActive ? graph : nullptr;
  }

  static void announce(Route& route, gpumem_stream stream) {
    check(api().capture_begin(stream, route.target.pool, &route.graph));
    route.origin = reinterpret_cast<cudaStream_t>(stream.handle);
  }

  // CUDA destroys a user object once its graph is gone and the last launch has finished.
  static void report_when_finished(cudaGraph_t made, gpumem_graph graph) {
    cudaUserObject_t object = nullptr;
    auto report = [](void* id) { api().graph_finished(reinterpret_cast<gpumem_graph>(id)); };
    C10_CUDA_CHECK(cudaUserObjectCreate(&object, reinterpret_cast<void*>(graph), report, 1, cudaUserObjectNoDestructorSync));
    C10_CUDA_CHECK(cudaGraphRetainUserObject(made, object, 1, cudaGraphUserObjectMove));
  }

  Position capture_on(CUDAStream stream) {
    return std::find_if(routes_.begin(), routes_.end(), [&](const Route& r) { return r.graph && r.origin == stream.stream(); });
  }

  void finish(Position position, bool succeeded) {
    Route route = std::move(*position);
    routes_.erase(position);
    any_ = !routes_.empty();
    if (!route.graph) return;
    cudaGraph_t made = succeeded ? route.made : nullptr;
    check(api().capture_end(route.graph, reinterpret_cast<uintptr_t>(made)));
    if (made) report_when_finished(made, route.graph);
  }

  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::vector<Route> routes_;  // the latest has first claim
};

}  // namespace gpumem
