// MemPool, plain or with an allocator of its own, and checkpoints.
#include "pytorch.h"

TEST(pool_serves_only_what_its_filter_accepts) {
  MemPool outer, inner;
  Tensor before = empty(MiB), first, nested, second, other_thread, other_device;
  outer.use([&] {
    first = empty(MiB);
    nested = inner.filled(MiB);
    second = empty(MiB);
    std::thread([&] { other_thread = empty(MiB); }).join();
    other_device = on_device(1, [] { return empty(MiB); });
    EXPECT_EQ(backend().getPoolUseCount(0, outer.id), 2);
  });
  Tensor after = empty(MiB);
  EXPECT(backend().checkPoolLiveAllocations(0, outer.id, {first.address(), second.address()}));
  EXPECT(!backend().checkPoolLiveAllocations(0, outer.id, {first.address()}));
  EXPECT(backend().checkPoolLiveAllocations(0, inner.id, {nested.address()}));
  EXPECT(lies_in(first.address(), outer.id) && !lies_in(after.address(), outer.id));
  for (auto& segment : backend().snapshot(inner.id).segments) EXPECT(segment.owner_private_pool_id == inner.id);
  EXPECT_ERROR(backend().endAllocateToPool(0, outer.id), "no allocations are going to pool");
}

TEST(threads_that_share_a_pool_each_end_their_own_route) {
  MemPool pool;
  auto stream_route = [&] { backend().beginAllocateToPool(0, pool.id, [](cudaStream_t stream) { return stream; }); };
  CUDAStream stream = new_stream();
  pool.use([&] { std::thread(stream_route).join(); });
  EXPECT(!lies_in(empty(MiB).address(), pool.id));
  EXPECT(lies_in(filled_on(stream, MiB).address(), pool.id));
  backend().endAllocateToPool(0, pool.id);  // any thread may end the last
  backend().releasePool(0, pool.id);
  Tensor x = filled_on(stream, MiB);
  EXPECT(backend().checkPoolLiveAllocations(0, pool.id, {}));
}

TEST(tensor_outlasts_its_pool) {
  Tensor x = MemPool().filled(64 * MiB);
  x.write();
  EXPECT_EQ(allocated(), 64 * MiB);
  x.free();
  backend().emptyCache();
  EXPECT_EQ(reserved(), 0);
}

TEST(deleting_a_pool_gives_back_only_as_much_as_it_had) {
  Tensor other = filled(128 * MiB);
  {
    MemPool pool;
    pool.filled(64 * MiB);
    other.free();
  }
  EXPECT_THAT(reserved(), >=, 64 * MiB);
  EXPECT_THAT(reserved(), <, 192 * MiB);
}

void check_use_on_oom(Source source) {
  MemPool pool(source);
  pool.use_on_oom();
  void* address = pool.filled(64 * MiB).free();
  set_limit(reserved());
  Tensor x = filled(64 * MiB);
  EXPECT_EQ(x.address(), address);
  EXPECT_EQ(x.data.get_deleter() == native.raw_deleter(), source == own_allocator);
  EXPECT_EQ(stats().num_ooms, 0);
  EXPECT_OUT_OF_MEMORY(empty(64 * MiB));
  EXPECT_EQ(stats().num_ooms, 1);
  backend().resetAccumulatedStats(0);
  EXPECT_EQ(stats().num_ooms, 0);
  x.free();
#if SINCE(11)
  backend().setUseOnOOM(0, pool.id, false);
  EXPECT_OUT_OF_MEMORY(empty(64 * MiB));
#endif
}

TEST(use_on_oom_of_a_plain_pool) { check_use_on_oom(plain); }
TEST(use_on_oom_of_a_pool_with_its_own_allocator) { check_use_on_oom(own_allocator); }

TEST(pool_with_its_own_allocator_gets_that_memory) {
  Tensor ours = empty(4 * MiB);
  int64_t before = reserved();
  {
    MemPool pool(own_allocator);
    Tensor x = pool.filled(32 * MiB);
    void* raw = pool.use([] { return backend().raw_alloc(16 * MiB); });
    EXPECT_EQ(native.getDeviceStats(0).allocated_bytes[0].current, 48 * MiB);
    EXPECT_EQ(allocated(), 52 * MiB);
    EXPECT_EQ(backend().snapshot(pool.id).segments.size(), 2);
    EXPECT(lies_in(raw, pool.id) && lies_in(raw, {}) && lies_in(ours.address(), {}));
    size_t size = 0;
    backend().getBaseAllocation(raw, &size);
    EXPECT_EQ(size, 16 * MiB);
    backend().raw_delete(raw);
    backend().raw_deallocate(pool.use([] { return backend().raw_allocate(16 * MiB); }));
    EXPECT_EQ(native.getDeviceStats(0).allocated_bytes[0].current, 32 * MiB);
    EXPECT(backend().checkPoolLiveAllocations(0, pool.id, {x.address()}));
    EXPECT_EQ(backend().getIpcDevPtr(backend().shareIpcHandle(x.address()).handle).get(), x.address());
    EXPECT_ERROR(backend().getCheckpointState(0, pool.id), "does not support checkpoints");
  }
  EXPECT_EQ(reserved(), before);
}

TEST(pytorchs_own_allocator_hears_only_of_its_own) {
  MemPool ours, theirs(own_allocator);
  for (MemPool* pool : {&ours, &theirs}) {
    Tensor x = pool->filled(MiB);
    backend().recordStream(x.data, new_stream());
    backend().setNoSplit(0, pool->id);
    EXPECT_EQ(native.take_calls(), pool == &ours ? "" : "recordStream;setNoSplit;");
  }
  backend().resetPeakStats(0);
  backend().resetAccumulatedStats(0);
  backend().attachAllocatorTraceTracker([](auto&) {});
  EXPECT_EQ(native.take_calls(), "resetPeakStats;resetAccumulatedStats;attachAllocatorTraceTracker;");
}

TEST(pool_with_its_own_allocator_shares_the_limit) {
  set_limit(300 * MiB);
  {
    MemPool pool(own_allocator);
    Tensor ours = filled(200 * MiB);
    EXPECT_OUT_OF_MEMORY(pool.filled(200 * MiB));
    ours.free();
    Tensor theirs = pool.filled(200 * MiB);
    EXPECT_OUT_OF_MEMORY(empty(200 * MiB));
    EXPECT_THAT(simPhysicalBytes(), <=, 300 * MiB);
  }
  EXPECT(filled(200 * MiB).address());
}

TEST(observers_hear_once_of_a_failure_in_such_a_pool_and_never_of_a_success) {
  std::vector<size_t> seen;
  backend().attachOutOfMemoryObserver([&](int64_t, size_t size, size_t, size_t) { seen.push_back(size); });
  MemPool pool(own_allocator);
  filled(700 * MiB);
  Tensor x = pool.filled(600 * MiB);
  EXPECT_OUT_OF_MEMORY(pool.filled(500 * MiB));
  EXPECT_EQ(seen, {500 * MiB});
  EXPECT_EQ(stats().num_ooms, 1);
}

TEST(nccl_registers_only_a_pool_with_its_own_allocator) {
  MemPool ours, theirs(own_allocator);
  Tensor x = ours.filled(MiB), y = theirs.filled(MiB);
  gpumem_torch_set_registering(true);
  EXPECT(lies_in(y.address(), theirs.id));
  EXPECT_EQ(warnings.take(), "");
  EXPECT(!lies_in(x.address(), ours.id));
  EXPECT_HAS(warnings.take(), "leaves a plain MemPool unregistered");
  gpumem_torch_set_registering(false);
  EXPECT(lies_in(x.address(), ours.id));
}

// torch.compile records a graph from each state that an earlier graph can leave the pool in.
TEST(checkpoint_brings_back_a_pools_tensors) {
  CUDAStream stream = new_stream();
  Graph first, second(first.pool), third(first.pool);
  Tensor output, later, branch;
  first.capture(stream, [&] { filled(4 * MiB), output = filled(8 * MiB); });
  auto saved = backend().getCheckpointState(0, first.pool);
  void* address = output.free();
  second.capture(stream, [&] { later = filled(2 * MiB); });

  caching::CheckpointDelta delta = backend().setCheckpointPoolState(0, saved);
  EXPECT_EQ(delta.ptrs_freed, {later.data.release_context()});
  EXPECT_EQ(delta.dataptrs_allocd.size(), 1);
  output.data = std::move(delta.dataptrs_allocd[0]);
  EXPECT_EQ(output.address(), address);
  EXPECT_EQ(allocated(), 8 * MiB);

  third.capture(stream, [&] { output.read(), branch = filled(8 * MiB); });
  EXPECT(branch.address() != address);
  first.replay(), third.replay();
  output.free();
  EXPECT(backend().checkPoolLiveAllocations(0, first.pool, {branch.address()}));
  EXPECT_ERROR(backend().getCheckpointState(0, new_pool_id()), "gpumem");
}
