// Allocation, streams, devices, limits and other processes.
#include <sys/wait.h>
#include <unistd.h>

#include "gpumem.h"
#include "pytorch.h"

TEST_FROM_IMPORT(install_starts_nothing) {
  EXPECT(install());
  EXPECT_EQ(backend().name(), "gpumem");
  EXPECT(c10::GetAllocator(c10::kCUDA) == &backend());
  backend().emptyCache();
  gpumem_torch_synchronize(0);
  EXPECT(!backend().initialized());
  EXPECT_EQ(simCalls("DeviceGetCount"), 0);
  backend().init(device_count);
  EXPECT(backend().initialized() && native.initialized());
  EXPECT_EQ(simCalls("DevicePrimaryCtxRetain"), 0);
}

TEST_FROM_IMPORT(late_install_is_refused) {
  native.init(device_count);
  EXPECT(!install());
  EXPECT(&backend() == &native);
  caching::allocator = new Native;
  start();
}

TEST_FROM_IMPORT(missing_library_is_named) {
  EXPECT(gpumem_torch_install("no-such-library.so"));
  EXPECT_ERROR(backend().init(device_count), "no-such-library.so");
  EXPECT(!backend().initialized());
}

TEST(stream_reuses_its_own_memory_at_once) {
  for (CUDAStream stream : {current(), new_stream(), external_stream()}) {
    void* first = filled_on(stream, 8 * MiB).free();
    int pages = simCalls("MemCreate");
    EXPECT_EQ(filled_on(stream, 8 * MiB).address(), first);
    EXPECT_EQ(simCalls("MemCreate"), pages);
    EXPECT(!simIdle(stream));
  }
}

TEST(empty_tensor_takes_nothing) {
  Tensor x = empty(0);
  EXPECT(!x.address() && x.data.device().is_cuda());
  backend().recordStream(x.data, new_stream());
  backend().raw_delete(backend().raw_alloc(0));
  EXPECT_EQ(stats().allocation[0].allocated, 0);
}

TEST(new_thread_gets_a_context) {
  empty(512);
  std::thread([] {
    EXPECT(!simThreadHasContext());
    empty(512);
    EXPECT(simThreadHasContext());
  }).join();
}

TEST(threads_allocate_and_free_each_others_tensors) {
  std::vector<CUDAStream> streams = {current(), new_stream(), new_stream(), external_stream()};
  std::mutex mutex;
  Tensor passed;
  {
    std::vector<std::jthread> threads;
    for (CUDAStream stream : streams) {
      threads.emplace_back([&, stream] {
        for (int i = 1; i <= 200; i++) {
          Tensor x = filled_on(stream, i % 7 * MiB + 512);
          std::lock_guard lock(mutex);
          std::swap(x, passed);
        }
      });
    }
  }
  EXPECT_EQ(stats().allocation[0].allocated, 800);
  EXPECT_EQ(stats().allocation[0].current, 1);
}

TEST(record_stream_delays_reuse) {
  CUDAStream reader = new_stream(), writer = current();
  for (bool recorded : {true, false}) {
    Tensor x = filled(8 * MiB);
    on(reader, [&] { wait_for(writer), x.read(); });
    if (recorded) backend().recordStream(x.data, reader.unwrap());
    void* address = x.free();
    EXPECT_EQ(stats().active_bytes[0].current, recorded ? 8 * MiB : 0);
    EXPECT_EQ(filled(8 * MiB).address() == address, !recorded);
    EXPECT_EQ(simMistakes() != nullptr, !recorded);  // which also shows that the simulator sees such races
    synchronize();
    backend().emptyCache();
  }
}

TEST(memory_passes_between_streams_after_the_scripts_own_wait) {
  filled_on(new_stream(), 64 * MiB);
  Tensor x = filled_on(new_stream(), 64 * MiB);
  int64_t both = reserved();
  EXPECT_THAT(both, >=, 128 * MiB);
  synchronize();
  Tensor y = filled_on(new_stream(), 64 * MiB);
  EXPECT_EQ(reserved(), both);
}

TEST(shortage_is_safe_for_a_reader_that_was_never_recorded) {
  set_limit(100 * MiB);
  for (CUDAStream owner : {new_stream(), external_stream()}) {
    CUDAStream reader = new_stream();
    Tensor x = filled_on(owner, 64 * MiB);
    on(reader, [&] { wait_for(owner), x.read(); });
    x.free();
    filled_on(new_stream(), 64 * MiB);
    EXPECT_THAT(reserved(), <=, 100 * MiB);
  }
}

TEST(external_stream_may_be_destroyed) {
  CUDAStream stream = external_stream();
  Tensor x = filled_on(stream, 8 * MiB), y = empty(8 * MiB);
  backend().recordStream(y.data, stream);
  C10_CUDA_CHECK(cudaStreamDestroy(stream));
  x.free(), y.free();
  backend().emptyCache();
  EXPECT_EQ(reserved(), 0);
}

TEST(raw_allocations) {
  CUDAStream stream = external_stream();
  void *here = backend().raw_alloc(1000), *there = backend().raw_alloc_with_stream(8 * MiB, stream);
  size_t size = 0;
  EXPECT_EQ(backend().getBaseAllocation(here, &size), here);
  EXPECT_EQ(size, 1024);
  EXPECT_EQ(backend().getBaseAllocation(there, nullptr), there);
  EXPECT(std::ranges::any_of(backend().snapshot().segments, [&](auto& s) { return s.stream == stream.stream() && s.allocated_size == 8 * MiB; }));
  C10_CUDA_CHECK(cudaStreamDestroy(stream));
  backend().raw_delete(there);
  EXPECT_ERROR(backend().raw_delete(there), "gpumem");
  EXPECT_ERROR(backend().getBaseAllocation(there, &size), "gpumem");
  backend().raw_deallocate(here);
  EXPECT_EQ(allocated(), 0);
  EXPECT(empty(1).data.get_deleter() == backend().raw_deleter());  // torch.compile checks this
}

#if SINCE(13)
TEST(chosen_address) {
  void* address = static_cast<char*>(empty(32 * MiB).free()) + 5 * MiB;
  DataPtr x = backend().allocateWithAddress(8 * MiB, address);
  EXPECT_EQ(x.get(), address);
  EXPECT_ERROR(backend().allocateWithAddress(8 * MiB, address), "are in use");
  EXPECT_ERROR(backend().allocateWithAddress(8 * MiB, nullptr), "address 0");
  EXPECT_EQ(allocated(), 8 * MiB);
  MemPool(own_allocator).use([&] { backend().allocateWithAddress(8 * MiB, address); });
  EXPECT_EQ(native.take_calls(), "allocateWithAddress;");
}

// One graph makes a gradient and another reads it. Between steps the script lets it go.
TEST(gradient_returns_to_its_address) {
  CUDAStream stream = new_stream();
  Graph backward, optimizer;
  Tensor gradient;
  backward.capture(stream, [&] {
    Tensor scratch = filled(24 * MiB);
    gradient = filled(8 * MiB);
  });
  optimizer.capture(stream, [&] { gradient.read(); });
  on(stream, [&] {
    for (int step = 0; step < 3; step++) {
      void* address = gradient.free();
      EXPECT_EQ(allocated(), 0);
      backward.replay();
      route_this_thread(backward.pool);
      gradient.data = backend().allocateWithAddress(gradient.size, address);
      backend().endAllocateToPool(0, backward.pool);
      backend().releasePool(0, backward.pool);
      EXPECT_EQ(gradient.data.get(), address);
      optimizer.replay();
    }
  });
}
#endif

TEST(devices_are_apart) {
  Tensor x = filled(4 * MiB), y = on_device(1, [] { return filled_on(new_stream(), 16 * MiB); });
  EXPECT_EQ(y.data.device(), c10::Device(c10::kCUDA, 1));
  EXPECT_EQ(allocated(0), 4 * MiB);
  EXPECT_EQ(allocated(1), 16 * MiB);
  backend().setMemoryFraction(1. / 32, 1);
  on_device(1, [] { EXPECT_HAS(error_of<c10::OutOfMemoryError>([] { empty(64 * MiB); }), "GPU 1 "); });
  filled(64 * MiB);
  x.free(), y.free();
  backend().emptyCache();
  EXPECT_EQ(simPhysicalBytes(), 0);
}

TEST(wait_is_for_the_device_that_is_named) {
  CUDAStream first = new_stream(), second = on_device(1, new_stream);
  filled_on(first, MiB), filled_on(second, MiB);
  gpumem_torch_synchronize(1);
  EXPECT(!simIdle(first) && simIdle(second));
}

TEST(peer_access_opens_the_owners_tensors) {
  Tensor x = filled(8 * MiB);
  synchronize();
  on_device(1, [&] { x.read(), synchronize(); });
  EXPECT(simMistakes());
  backend().enablePeerAccess(1, 0);
  EXPECT_EQ(native.take_calls(), "enablePeerAccess 1 0;");
  on_device(1, [&] { x.read(), backend().recordStream(x.data, current()); });
  void* address = x.free();
  EXPECT(filled(8 * MiB).address() != address);
}

TEST(copies_between_devices_that_are_not_peers) {
  Tensor x = filled(MiB), near = empty(MiB), far = on_device(1, [] { return empty(MiB); });
  EXPECT_EQ(backend().memcpyAsync(near.address(), 0, x.address(), 0, MiB, current(), false), cudaSuccess);
  EXPECT_EQ(backend().memcpyAsync(far.address(), 1, x.address(), 0, MiB, current(), false), cudaSuccess);
  synchronize();
  backend().enablePeerAccess(0, 1);
  EXPECT_EQ(backend().memcpyAsync(far.address(), 1, x.address(), 0, MiB, current(), true), cudaSuccess);
  EXPECT_EQ(simCalls("MemcpyAsync"), 2);
  EXPECT_EQ(simCalls("MemcpyPeerAsync"), 1);
}

TEST(clone_copies_by_pytorchs_own_call) {
  Tensor x = empty(MiB);
  DataPtr copy = backend().clone(x.address(), MiB);
  EXPECT_EQ(native.take_calls(), "copy_data;");
  EXPECT_EQ(allocated(), 2 * MiB);
}

TEST(empty_cache_waits_only_if_it_has_memory_to_give) {
  Tensor x = filled(64 * MiB);
  backend().emptyCache();
  EXPECT(!simIdle(current()));
  x.free();
  backend().emptyCache();
  EXPECT_EQ(simPhysicalBytes(), 0);
}

TEST(out_of_memory_is_pytorchs_error_and_is_observed) {
  std::vector<size_t> seen;
  backend().attachOutOfMemoryObserver([&](int64_t device, size_t size, size_t allowed, size_t free) {
    seen.insert(seen.end(), {size_t(device), size, allowed, free});
    EXPECT(!backend().snapshot().segments.empty());  // as real observers do
  });
  set_limit(256 * MiB);
  Tensor x = filled(128 * MiB);
  std::string message = error_of<c10::OutOfMemoryError>([] { empty(200 * MiB); });
  EXPECT(message.starts_with("CUDA out of memory. Tried to allocate 200.00 MiB. GPU 0 has a total capacity of 1024.00 MiB of which"));
  EXPECT_HAS(message, "is free. gpumem: ");
  EXPECT_EQ(seen, {0, 200 * MiB, 256 * MiB, size_t(device_bytes - reserved())});
  EXPECT_EQ(stats().num_ooms, 1);
  x.free();
  EXPECT(filled(200 * MiB).address());
  EXPECT_ERROR(empty(size_t{1} << 61), "more than 1EB");
}

TEST(driver_failure_is_not_out_of_memory) {
  backend().attachOutOfMemoryObserver([](auto...) { FAIL("observed"); });
  simFailNext("MemCreate");
  EXPECT_ERROR(empty(MiB), "CUDA_ERROR_UNKNOWN");
  EXPECT(filled(MiB).address());
}

TEST(fraction_can_be_set_and_lifted) {
  backend().setMemoryFraction(0.125, 0);
  backend().init(device_count);  // PyTorch may call this again
  EXPECT_EQ(backend().getMemoryFraction(0), 0.125);
  EXPECT_EQ(backend().getMemoryFraction(1), 1);
  size_t workspace = 0;
  backend().cacheInfo(0, &workspace);
  EXPECT_THAT(workspace, >, 100 * MiB);
  empty(workspace);
  EXPECT_OUT_OF_MEMORY(empty(130 * MiB));
  EXPECT_ERROR(backend().setMemoryFraction(1.5, 0), "not between 0 and 1");
  backend().emptyCache();
  backend().setMemoryFraction(0, 0);
  EXPECT_OUT_OF_MEMORY(empty(1));
  backend().setMemoryFraction(1, 0);
  EXPECT(empty(900 * MiB).address());
}

TEST(fraction_leaves_out_cupys_pool_and_goes_with_gpumems_own_limit) {
  set_limit(200 * MiB);
  gpumem_pool cupy = 0;
  void* array = nullptr;
  auto& table = *gpumem_get_api(GPUMEM_VERSION);
  EXPECT_EQ(table.pool_open(0, "cupy", GPUMEM_POOL_EAGER, &cupy), GPUMEM_OK);
  EXPECT_EQ(table.alloc({0, 0, GPUMEM_STREAM_UNDECLARED_USES}, 400 * MiB, cupy, 0, &array), GPUMEM_OK);
  {
    Tensor ours = filled(100 * MiB);
    MemPool pool(own_allocator);
    Tensor theirs = pool.filled(80 * MiB);
    EXPECT_OUT_OF_MEMORY(empty(40 * MiB));
    EXPECT_OUT_OF_MEMORY(pool.filled(40 * MiB));
  }
  EXPECT_EQ(table.set_limit(0, 450 * MiB), GPUMEM_OK);
  backend().emptyCache();
  EXPECT_OUT_OF_MEMORY(empty(100 * MiB));
  EXPECT_EQ(table.set_limit(0, 0), GPUMEM_OK);
  EXPECT(empty(100 * MiB).address());
  EXPECT_OUT_OF_MEMORY(empty(220 * MiB));
  EXPECT_EQ(table.free(array, 0), GPUMEM_OK);
  EXPECT_EQ(table.pool_close(cupy), GPUMEM_OK);
}

TEST_FROM_IMPORT(fraction_in_the_environment_makes_no_context) {
  setenv("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.25", true);
  start();
  EXPECT_EQ(reserved(1), 0);
  EXPECT_EQ(simCalls("DevicePrimaryCtxRetain"), 0);
  for (DeviceIndex device : {0, 1}) on_device(device, [] { EXPECT_OUT_OF_MEMORY(empty(300 * MiB)); });
}

TEST(caching_can_be_turned_off) {
  Tensor cached = empty(MiB);
  backend().enable(false);
  EXPECT(!backend().isEnabled());
  int64_t before = simPhysicalBytes();
  backend().raw_deallocate(backend().raw_allocate(8 * MiB));
  backend().raw_delete(cached.data.release_context());
  EXPECT_EQ(simCalls("MemAlloc") > 0 && simPhysicalBytes() == before, true);
  Tensor uncached = empty(8 * MiB);
  backend().enable(true);
  EXPECT(uncached.data.get_deleter() == native.raw_deleter());
  EXPECT(empty(8 * MiB).data.get_deleter() != native.raw_deleter());
}

TEST_FROM_IMPORT(caching_is_turned_off_by_the_environment) {
  setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", true);
  start();
  EXPECT(filled(8 * MiB).data.get_deleter() == native.raw_deleter());
  EXPECT_EQ(simCalls("MemCreate"), 0);
}

TEST_FROM_IMPORT(cuda_malloc_async_is_asked_for_nothing_that_it_refuses) {
  native.backend = "cudaMallocAsync";
  start();
  backend().enable(false);
  backend().attachOutOfMemoryObserver([](auto...) {});
  backend().setUserMetadata("step");
  set_limit(64 * MiB);
  MemPool pool;
  Graph graph;
  graph.capture(new_stream(), [] { filled(MiB); });
  EXPECT(pool.filled(MiB).data.get_deleter() != native.raw_deleter());
  EXPECT_ERROR(MemPool{own_allocator}, "cudaMallocAsync does not support");
}

TEST(forked_child_drops_tensors_quietly_and_cannot_allocate) {
  Tensor x = empty(MiB);
  auto pool = std::make_unique<MemPool>();
  if (fork() == 0) {
    x.free();
    backend().releasePool(0, pool->id);
    EXPECT_ERROR(backend().getBaseAllocation(&x, nullptr), "forked child");
    EXPECT_EQ(warnings.take(), "");
    _exit(0);
  }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(allocated(), MiB);
}

TEST(shared_tensor_is_the_same_memory) {
  Tensor x = filled(8 * MiB);
  synchronize();
  caching::ShareableHandle shared = backend().shareIpcHandle(x.address());
  EXPECT(shared.offset == 0 && shared.handle.starts_with("@gpumem"));  // _torch_patches.py looks for that
  int64_t physical = simPhysicalBytes();
  std::shared_ptr<void> imported = backend().getIpcDevPtr(shared.handle);
  EXPECT_EQ(simPhysicalBytes(), physical);
  x.write();
  C10_CUDA_CHECK(simKernel(new_stream(), imported.get(), x.size, true));
  EXPECT_HAS(simMistakes(), "race");
  int unmaps = simCalls("MemUnmap");
  imported.reset();
  EXPECT_THAT(simCalls("MemUnmap"), >, unmaps);
  x.free();
  EXPECT_ERROR(backend().getIpcDevPtr(shared.handle), "gpumem");
}

// PyTorch keeps a tensor that it has sent until it is asked whether the receiver is done.
struct Sent : c10::FreeMemoryCallback {
  static inline Tensor tensor;
  static inline int calls = 0;
  bool Execute() override { return calls++, tensor.free(); }
};

namespace c10 {
REGISTER_FREE_MEMORY_CALLBACK(sent, Sent)
}

TEST(sent_tensors_are_collected_before_the_cache_grows) {
  Sent::tensor = filled(64 * MiB);
  empty(512);
  EXPECT_EQ(Sent::calls, 0);
  backend().shareIpcHandle(Sent::tensor.address());
  empty(512);
  EXPECT_EQ(Sent::calls, 0);
  int64_t before = reserved();
  Tensor x = filled(64 * MiB);
  EXPECT_EQ(Sent::calls, 1);
  EXPECT_EQ(reserved(), before);
}

TEST(callbacks_are_asked_before_failing) {
  set_limit(100 * MiB);
  Sent::tensor = filled(64 * MiB);
  EXPECT(filled(64 * MiB).address());
  EXPECT_EQ(Sent::calls, 1);
}

extern "C" void gpumem_torch_set_site_writer(void (*)(char*, size_t));

std::string logged_by(auto work) {
  int ends[2], original = dup(STDERR_FILENO);
  EXPECT(pipe(ends) == 0);
  dup2(ends[1], STDERR_FILENO), close(ends[1]);
  work();
  dup2(original, STDERR_FILENO);
  char text[1024];
  return {text, size_t(read(ends[0], text, sizeof text))};
}

TEST(spill_comes_after_sent_tensors_and_last_resorts_and_is_no_failure) {
  const gpumem_api& api = *gpumem_get_api(GPUMEM_VERSION);
  auto spilled = [&] {
    gpumem_spill_stats found;
    EXPECT_EQ(api.spill_stats(0, &found), GPUMEM_OK);
    return found.spilled;
  };
  static int sites = 0;
  gpumem_torch_set_site_writer([](char* text, size_t room) { sites++, snprintf(text, room, "train.py:7"); });
  int observed = 0;
  backend().attachOutOfMemoryObserver([&](auto...) { observed++; });
  set_limit(128 * MiB);
  EXPECT_EQ(api.set_spill(256 * MiB), GPUMEM_OK);
  MemPool spare;
  spare.use_on_oom();
  spare.filled(48 * MiB);
  Sent::tensor = filled(64 * MiB);
  Tensor after_collecting = filled(64 * MiB), from_spare = filled(48 * MiB);
  EXPECT(lies_in(from_spare.address(), spare.id));
  EXPECT_EQ(sites, 0);

  Tensor x;
  EXPECT_HAS(logged_by([&] { x = filled(100 * MiB); }), "site=train.py:7");
  EXPECT_EQ(spilled(), 84 * MiB);
  EXPECT_EQ(sites, 1);
  EXPECT_EQ(allocated(), 212 * MiB);
  EXPECT_EQ(reserved(), 128 * MiB);
  EXPECT_EQ(stats().num_ooms + observed, 0);
  EXPECT_ERROR(backend().shareIpcHandle(x.address()), "spilled");

  EXPECT_EQ(api.pause_spill(1), GPUMEM_OK);
  EXPECT_OUT_OF_MEMORY(empty(4 * MiB));
  EXPECT_EQ(api.pause_spill(-1), GPUMEM_OK);
  EXPECT(filled(4 * MiB).address());
  EXPECT_OUT_OF_MEMORY(empty(200 * MiB));
  EXPECT_EQ(observed, 2);
  from_spare.free();
}
