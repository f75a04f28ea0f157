// Decides which pool an allocation goes to. For both graph captures and use_mem_pool, PyTorch gives its
// allocator a pool and a filter that says which streams allocate from that pool. A route is one such pool and
// filter.
//
// A route may end before its capture does, and begin again later. vLLM and SGLang pause a graph's route in that
// way, to allocate from another pool.
#pragma once

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "capture.h"
#include "original.h"
#include "workspaces.h"

namespace gpumem {

class Routes {
 public:
  struct Target {
    gpumem_pool pool = 0;
    bool custom = false;  // the pool has a custom allocator, so the original allocator serves it
  };

  void begin(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter, Original& original) {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // PyTorch does not say whether the route is for a capture. But a capture has not begun at this point, so
    // its filter rejects the current stream, which other filters accept.
    bool for_capture = stream.stream() && !filter(stream) && !CaptureInfo(stream).open();
    if (for_capture) abandon(stream);
    catch_up();
    Route route{device, id, std::move(filter), {open_pool(device, id), original.has_pool(id)}};
    if (for_capture) route.note = original.note_capture(device);
    std::lock_guard lock(mutex_);
    if (for_capture) {
      announce(route, stream);
    } else if (auto paused = latest([&](const Route& r) { return !r.filter && r.leads_to(device, id); }); paused != routes_.end()) {
      route.capture = paused->capture;
      route.by_pytorch = paused->by_pytorch;
      route.note = paused->note;
      routes_.erase(paused);
    }
    routes_.push_front(std::move(route));
    any_ = true;
  }

  // Sends this thread's allocations to a gpumem.Pool, until leave.
  void enter(DeviceIndex device, gpumem_pool pool) {
    auto on_this_thread = [thread = std::this_thread::get_id()](cudaStream_t) { return std::this_thread::get_id() == thread; };
    std::lock_guard lock(mutex_);
    routes_.push_front({device, {pool, named_pool}, on_this_thread, {pool}});
    any_ = true;
  }

  void leave(DeviceIndex device, gpumem_pool pool) { end(device, {pool, named_pool}); }

  // Ends a route, or pauses it if its capture is still open. Since PyTorch 2.14, CUDAGraph's destructor calls
  // this for a capture that was never ended, and in that case it does not throw.
  void end(DeviceIndex device, MempoolId_t id) {
    // A capture that failed has destroyed its graph, and left a CUDA error pending.
    bool succeeded = cudaPeekAtLastError() == cudaSuccess;
    std::lock_guard lock(mutex_);
    auto matches = [&](const Route& r) { return r.filter && r.leads_to(device, id); };
    // Threads that share a pool each end their own route.
    auto route = latest([&](const Route& r) { return matches(r) && r.thread == std::this_thread::get_id(); });
    if (route == routes_.end()) route = latest(matches);
    TORCH_CHECK(route != routes_.end(), "gpumem: no allocations are going to pool ", pool_name(id));
    if (route->capture && route->capture->open()) {
      route->filter = nullptr;
      // The body of a conditional node also ends here. Its stream is about to be destroyed, so this is the last
      // chance to show gpumem that the body's capture has ended.
      report_if_ended(describe(c10::cuda::getCurrentCUDAStream(device)));
    } else {
      remove(route, succeeded);
    }
  }

  // Returns where an allocation goes. If its stream is in a capture that gpumem has not been told of,
  // the stream is marked as fleeting. gpumem then finds the capture, and gives it a pool of its own.
  Target find(gpumem_stream& stream) {
    bool any = any_.load(std::memory_order_relaxed) || any_unannounced_.load(std::memory_order_relaxed);
    return any || may_be_capturing(raw(stream)) ? search(stream) : Target{};
  }

  // Records the graph that a stream is capturing. Otherwise a capture that allocates nothing would never show
  // us its graph.
  void observe(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    if (CaptureInfo info(stream); info.active()) recognize(info);
  }

  // Returns gpumem's id of the graph that is being captured on a stream, or 0.
  gpumem_graph graph_on(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    auto route = capture_on(stream);
    return route == routes_.end() ? 0 : route->capture->id();
  }

  // Says that PyTorch's CUDAGraph has just ended a stream's capture.
  void expect_graph(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    if (auto route = capture_on(stream); route != routes_.end()) route->capture->expect_graph();
  }

  // Cleans up after a stream's failed capture.
  void abandon(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    auto route = capture_on(stream);
    if (route == routes_.end() || route->capture->open()) return;
    // Before PyTorch 2.14, a failed capture neither ends its route nor releases its pool, so we do both.
    if (route->by_pytorch && route->filter && !SINCE(14)) {
      gpumem_pool pool = route->target.pool;
      remove(route, false);
      check(api().pool_close(pool));
    } else {
      std::exchange(route->capture, std::nullopt)->finish(false);
    }
  }

  // Tells gpumem of the captures that have ended without a call from PyTorch: captures whose route was paused,
  // and captures that were never announced. gpumem cannot wait for the device while it believes that a capture
  // is open.
  void catch_up() {
    std::lock_guard lock(mutex_);
    auto over = [](const Route& r) { return !r.filter && !(r.capture && r.capture->open()); };
    for (auto route = latest(over); route != routes_.end(); route = latest(over)) remove(route, false);
    unannounced_.remove_if(report_if_ended);
    any_unannounced_ = !unannounced_.empty();
  }

 private:
  // A route to a gpumem.Pool has this as the second number of its id. PyTorch's own ids count up from 0, so
  // they never collide with it.
  static constexpr unsigned long long named_pool = UINT64_MAX;

  struct Route {
    DeviceIndex device;
    MempoolId_t id;
    std::function<bool(cudaStream_t)> filter;  // empty while the route is paused
    Target target;
    std::thread::id thread = std::this_thread::get_id();
    std::optional<Capture> capture = std::nullopt;
    bool by_pytorch = false;               // CUDAGraph began the route, for its capture
    std::shared_ptr<void> note = nullptr;  // tells the original allocator that the capture is open

    bool named() const { return id.second == named_pool; }
    bool leads_to(DeviceIndex to_device, MempoolId_t to_id) const { return device == to_device && id == to_id; }
  };
  using Position = std::list<Route>::iterator;

  [[gnu::noinline]] Target search(gpumem_stream& stream) {
    CaptureInfo info(raw(stream));
    Target target;
    bool known = false;
    if (any_unannounced_.load(std::memory_order_relaxed)) catch_up();
    if (any_.load(std::memory_order_relaxed)) {
      std::lock_guard lock(mutex_);
      known = info.active() && recognize(info);
      auto accepts = [&](const Route& r) { return r.filter && r.device == stream.device && r.filter(raw(stream)); };
      auto route = latest(accepts);
      if (route != routes_.end() && route->named() && called_for_workspace()) route = latest([&](const Route& r) { return !r.named() && accepts(r); });
      if (route != routes_.end()) {
        // Some extensions begin a route first, and then start a capture by CUDA's own calls. Announce that
        // capture now.
        if (info.active() && !known && !route->capture && !route->named()) known = route->capture.emplace(stream, route->target.pool).recognize(info);
        target = route->target;
      }
    }
    if (info.active() && !known) {
      if (std::exchange(stream.flags, fleeting) == announced) watch(stream);
      target.pool = 0;
    }
    return target;
  }

  template <class Condition>
  Position latest(Condition condition) {
    return std::find_if(routes_.begin(), routes_.end(), condition);
  }

  Position capture_on(CUDAStream stream) {
    return latest([&](const Route& r) { return r.capture && r.capture->origin() == stream.stream(); });
  }

  bool recognize(const CaptureInfo& info) {
    return latest([&](Route& r) { return r.capture && r.capture->recognize(info); }) != routes_.end();
  }

  // If the stream is not capturing, lets gpumem find that out through an empty allocation, and returns true.
  static bool report_if_ended(gpumem_stream stream) {
    if (CaptureInfo(raw(stream)).open()) return false;
    void* nothing = nullptr;
    warn(api().alloc(stream, 0, 0, 0, &nothing));
    return true;
  }

  void watch(gpumem_stream stream) {
    std::lock_guard lock(mutex_);
    if (std::ranges::count(unannounced_, stream.handle, &gpumem_stream::handle) == 0) unannounced_.push_back(stream);
    any_unannounced_ = true;
  }

  static void announce(Route& route, CUDAStream stream) {
    try {
      route.capture.emplace(describe(stream), route.target.pool);
    } catch (...) {
      warn(api().pool_close(route.target.pool));
      throw;
    }
    route.by_pytorch = true;
    if (!SINCE(13)) route.capture->expect_graph();  // later releases say when they end a capture
  }

  void remove(Position route, bool succeeded) {
    std::optional<Capture> capture = route->capture;
    routes_.erase(route);
    any_ = !routes_.empty();
    if (capture) capture->finish(succeeded);
  }

  std::atomic<bool> any_ = false, any_unannounced_ = false;  // whether the lists below have entries

  std::mutex mutex_;                      // guards the fields below
  std::list<Route> routes_;               // newest first; the first that accepts a stream wins
  std::list<gpumem_stream> unannounced_;  // PyTorch's own streams in unannounced captures; external streams may be destroyed
};

}  // namespace gpumem
