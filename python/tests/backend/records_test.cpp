// Statistics, snapshots, the history, the profiler and the sanitizer.
#include <c10/core/impl/GPUTrace.h>

#include "pytorch.h"

using caching::RecordContext;
using Entry = caching::TraceEntry;

TEST(statistics_count_tensors_and_pages) {
  Tensor small = empty(1000), large = empty(8 * MiB);
  empty(2 * MiB);
  caching::DeviceStats s = stats();
  auto current = [](auto& kinds) { return std::vector{kinds[0].current, kinds[1].current, kinds[2].current}; };
  EXPECT_EQ(current(s.allocation), {2, 1, 1});
  EXPECT_EQ(current(s.active), {2, 1, 1});
  EXPECT_EQ(current(s.allocated_bytes), {8 * MiB + KiB, KiB, 8 * MiB});
  EXPECT_EQ(current(s.active_bytes), {8 * MiB + KiB, KiB, 8 * MiB});
  EXPECT_EQ(current(s.requested_bytes), {8 * MiB + 1000, 1000, 8 * MiB});
  EXPECT_EQ(current(s.reserved_bytes), {simPhysicalBytes(), 0, simPhysicalBytes()});
  EXPECT_EQ(s.allocated_bytes[0].peak, 10 * MiB + KiB);
  EXPECT(s.allocation[0].allocated == 3 && s.allocation[0].freed == 1);
  EXPECT(s.inactive_split[0].current > 0 && s.inactive_split_bytes[0].current >= 2 * MiB - KiB);
  EXPECT_EQ(s.num_device_alloc, simCalls("MemCreate"));
  EXPECT_EQ(s.segment[0].current, s.num_device_alloc);
  EXPECT_EQ(s.max_split_size, -1);

  backend().resetPeakStats(0);
  EXPECT(stats().allocated_bytes[0].peak == 8 * MiB + KiB && stats().allocation[0].allocated == 3);
  small.free(), large.free();
  backend().emptyCache();
  EXPECT_EQ(stats().num_device_free, s.num_device_alloc);
  EXPECT_EQ(stats().num_sync_all_streams, 1);
  backend().resetAccumulatedStats(0);
  EXPECT(stats().allocation[0].allocated == 0 && stats().num_device_free == 0 && stats().allocated_bytes[0].peak > 0);
}

#if SINCE(13)
TEST(statistics_of_each_pool) {
  auto of = [](MempoolId_t id) { return stats().reserved_bytes_by_private_pools[id][0]; };
  MempoolId_t id;
  {
    MemPool pool;
    id = pool.id;
    pool.filled(64 * MiB);
    EXPECT_EQ(of(id).current, reserved());
    EXPECT_EQ(of(id).allocated, reserved());
    backend().resetAccumulatedStats(0);
    EXPECT(of(id).allocated == 0 && of(id).peak >= 64 * MiB);
  }
  EXPECT(of(id).current == 0 && of(id).peak >= 64 * MiB && of(id).freed >= 64 * MiB);
  backend().resetPeakStats(0);
  EXPECT_EQ(of(id).peak, 0);
}
#endif

TEST(snapshot_accounts_for_every_byte) {
  CUDAStream stream = new_stream();
  Tensor small = filled(1000), large = filled_on(stream, 8 * MiB), far = on_device(1, [] { return empty(4 * MiB); });
  Tensor pending = filled(2 * MiB);
  backend().recordStream(pending.data, stream);
  pending.free();
  caching::SegmentInfo sums[device_count];
  for (auto& segment : backend().snapshot().segments) {
    size_t address = segment.address;
    for (auto& block : segment.blocks) {
      if (address == size_t(small.address())) EXPECT(block.allocated && block.size == 1024 && block.requested_size == 1000 && !segment.is_large);
      if (address == size_t(large.address())) EXPECT(block.allocated && segment.stream == stream.stream() && segment.is_large);
      address += block.size;
    }
    EXPECT_EQ(address, segment.address + segment.total_size);
    auto& sum = sums[segment.device];
    sum.total_size += segment.total_size, sum.allocated_size += segment.allocated_size, sum.active_size += segment.active_size;
  }
  for (DeviceIndex device : {0, 1}) {
    EXPECT_EQ(sums[device].total_size, reserved(device));
    EXPECT_EQ(sums[device].allocated_size, allocated(device));
  }
  EXPECT_EQ(sums[0].active_size, 10 * MiB + KiB);
  EXPECT(backend().getExpandableSegmentSizes(0).empty());
}

// Stands in for Python's stack.
struct Place : c10::GatheredContext {
  static inline std::string now;
  std::string name = now;
};

std::string name_of(const std::shared_ptr<c10::GatheredContext>& stack) { return stack ? static_cast<Place&>(*stack).name : "-"; }

void record(RecordContext when, size_t length = SIZE_MAX, bool clear = false, [[maybe_unused]] std::vector<std::string> skipped = {}) {
  auto gather = []() -> std::shared_ptr<c10::GatheredContext> { return std::make_shared<Place>(); };
#if SINCE(11)
  backend().recordHistory(when != RecordContext::NEVER, gather, length, when, clear, skipped);
#else
  backend().recordHistory(when != RecordContext::NEVER, gather, length, when, clear);
#endif
}

// Describes each entry of one kind in a device's trace.
std::string traced(Entry::Action action, auto describe, DeviceIndex device = 0) {
  std::string text;
  for (auto snapshot = backend().snapshot(); Entry& entry : snapshot.device_traces.at(device)) {
    if (entry.action_ == action) text += c10::str(describe(entry), ";");
  }
  return text;
}

std::string sizes(Entry::Action action, DeviceIndex device = 0) { return traced(action, std::mem_fn(&Entry::size_), device); }

std::string places(Entry::Action action) {
  return traced(action, [](Entry& entry) { return name_of(entry.context_); });
}

std::string places_of_live_blocks() {
  std::string text;
  for (auto& segment : backend().snapshot().segments) {
    for (auto& block : segment.blocks) text += block.allocated ? name_of(block.context_when_allocated) + ";" : "";
  }
  return text;
}

TEST(history_has_each_event) {
  empty(512);
  EXPECT(!backend().isHistoryEnabled());
  record(RecordContext::ALL);
  EXPECT(backend().isHistoryEnabled());
  CUDAStream stream = new_stream();
  MemPool pool;
  void* address = on(stream, [&] { return pool.filled(3000).free(); });
  on_device(1, [] { empty(4000); });
  EXPECT_OUT_OF_MEMORY(empty(2048 * MiB));
  for (auto action : {Entry::ALLOC, Entry::FREE_REQUESTED, Entry::FREE_COMPLETED}) EXPECT_EQ(sizes(action), "3000;");
  EXPECT_EQ(sizes(Entry::ALLOC, 1), "4000;");
  EXPECT_EQ(sizes(Entry::OOM), "2147483648;");
  auto is_right = [&](Entry& e) {
    return e.addr_ == size_t(address) && e.stream_ == stream.stream() && e.mempool_ == pool.id && std::abs(e.time_.t_ / 1000000 - time(nullptr)) < 60;
  };
  EXPECT_EQ(traced(Entry::ALLOC, is_right), "1;");
#if SINCE(11)
  EXPECT(backend().snapshot({}, false).device_traces.at(0).empty());
#endif
}

TEST(history_has_the_stacks_that_were_asked_for) {
  for (auto when : {RecordContext::STATE, RecordContext::ALLOC, RecordContext::ALL}) {
    record(when, 100, true);
    Place::now = "made";
    Tensor x = empty(512);
    EXPECT_EQ(places_of_live_blocks(), "made;");
    Place::now = "dropped";
    x.free();
    EXPECT_EQ(places(Entry::ALLOC), when >= RecordContext::ALLOC ? "made;" : "-;");
    EXPECT_EQ(places(Entry::FREE_REQUESTED), when == RecordContext::ALL ? "dropped;" : "-;");
  }
}

TEST(stack_outlasts_the_history_but_not_its_tensor) {
  record(RecordContext::ALL);
  Place::now = "made";
  Tensor x = empty(512);
  record(RecordContext::NEVER);
  EXPECT_EQ(sizes(Entry::ALLOC), "");
  EXPECT_EQ(places_of_live_blocks(), "made;");
#if SINCE(12)
  EXPECT_EQ(name_of(backend().getContextForPointer(x.address())), "made");
#endif
  void* address = x.free();
  x = empty(512);
  EXPECT_EQ(x.address(), address);
  EXPECT_EQ(places_of_live_blocks(), "-;");
}

TEST(restored_tensor_does_not_get_the_stack_of_the_one_in_its_place) {
  MemPool pool;
  Tensor x = pool.filled(MiB);
  auto saved = backend().getCheckpointState(0, pool.id);
  void* address = x.free();
  record(RecordContext::ALL);
  EXPECT_EQ(pool.filled(MiB).data.release_context(), address);
  caching::CheckpointDelta delta = backend().setCheckpointPoolState(0, saved);
  EXPECT_EQ(places_of_live_blocks(), "-;");
}

TEST(history_keeps_the_latest_entries) {
  record(RecordContext::ALL, 6);
  for (int i = 1; i <= 100; i++) Place::now = c10::str(i), empty(i);
  record(RecordContext::ALL, 6);  // the same settings change nothing
  EXPECT_EQ(backend().snapshot().device_traces[0].size(), 6);
  EXPECT_EQ(sizes(Entry::ALLOC), "99;100;");
  EXPECT_EQ(places(Entry::ALLOC), "99;100;");
#if SINCE(11)
  record(RecordContext::ALL, 6, true, {"free_requested"});
  empty(7);
  EXPECT_EQ(sizes(Entry::ALLOC) + sizes(Entry::FREE_REQUESTED), "7;");
#endif
}

TEST(history_has_both_allocators_with_their_labels) {
  MemPool pool(own_allocator);
  record(RecordContext::ALL);
  std::string context = "graph 0";
  backend().pushCompileContext(context);
  backend().setUserMetadata("step 1");
  EXPECT_EQ(backend().getUserMetadata(), "step 1");
  empty(1000);
  Tensor theirs = pool.filled(2000);
  for (int i = 0; i < 2; i++) backend().popCompileContext();
  backend().setUserMetadata("");
  empty(3000);
  auto labels = [](Entry& e) { return c10::str(e.size_, ",", e.compile_context_, ",", e.user_metadata_); };
  // gpumem's clock is coarse, so its entries may come before the other allocator's earlier ones.
  for (const char* entry : {"1000,graph 0,step 1;", "2000,graph 0,step 1;", "3000,N/A,;"}) EXPECT_HAS(traced(Entry::ALLOC, labels), entry);
  EXPECT(std::ranges::is_sorted(backend().snapshot().device_traces[0], {}, [](const Entry& e) { return e.time_.t_; }));
#if SINCE(12)
  backend().getContextForPointer(theirs.address());
  EXPECT_EQ(native.take_calls(), "getContextForPointer;");
#endif
}

TEST(annotations_are_kept_while_the_history_is_on) {
  backend().recordAnnotation({{"name", "early"}});
  EXPECT(backend().snapshot().external_annotations.empty());
  record(RecordContext::ALL, 2);
  for (const char* name : {"a", "b", "c"}) backend().recordAnnotation({{"name", name}});
  std::string names;
  for (auto& annotation : backend().snapshot().external_annotations) names += annotation.metadata_.at("name");
  EXPECT_EQ(names, "bc");
}

#if SINCE(14)
TEST(notes_on_tensors_join_the_trace) {
  EXPECT(backend().supportsUserMetadata());
  MemPool pool(own_allocator);
  Tensor ours = empty(1024), theirs = pool.filled(1024);
  auto notes = [] { return traced(Entry::ANNOTATE, [](Entry& e) { return c10::str(e.size_, " ", e.user_metadata_); }); };
  backend().annotateMemory(ours.address(), "early");
  EXPECT_EQ(notes(), "");
  record(RecordContext::ALL, 2);
  for (const char* note : {"a", "b", "c"}) backend().annotateMemory(ours.address(), note);
  backend().annotateMemory(theirs.address(), "theirs");
  EXPECT_EQ(notes(), "1024 b;1024 c;");
  EXPECT_EQ(sizes(Entry::ANNOTATE, 1), "");
  EXPECT_EQ(native.take_calls(), "annotateMemory;");
  record(RecordContext::ALL, 2, true, {"annotate"});
  backend().annotateMemory(ours.address(), "skipped");
  EXPECT_EQ(notes(), "");
}
#endif

TEST(profiler_sees_memory) {
  struct Profiler : c10::MemoryReportingInfoBase {
    std::vector<int64_t> seen;
    bool memoryProfilingEnabled() const override { return true; }
    void reportMemoryUsage(void*, int64_t size, size_t live, size_t held, c10::Device device) override {
      EXPECT_EQ(held, reserved(device.index()));
      seen.insert(seen.end(), {device.index(), size, int64_t(live)});
    }
    void reportOutOfMemory(int64_t size, size_t, size_t, c10::Device) override { seen.push_back(size); }
  };
  auto profiler = std::make_shared<Profiler>();
  c10::DebugInfoGuard profiling(c10::DebugInfoKind::PROFILER_STATE, profiler);
  on_device(1, [] { empty(1000); });
  EXPECT_OUT_OF_MEMORY(empty(2048 * MiB));
  EXPECT_EQ(profiler->seen, {1, 1024, 1024, 1, -1024, 0, 2048 * MiB});
}

// The tracer's class has dozens of pure methods, which change with each release. So this
// builds its table of methods by hand, as the Itanium C++ ABI lays it out.
TEST(sanitizer_sees_memory) {
  using Tracer = c10::impl::PyInterpreterVTable;
  using Method = void (*)(const Tracer*, c10::DeviceType, uintptr_t);
  static std::vector<intptr_t> seen;
  static Method methods[128], *tracer = methods;
  auto method = [](auto member) -> Method& { return methods[std::bit_cast<std::array<size_t, 2>>(member)[0] / sizeof(Method)]; };
  method(&Tracer::trace_gpu_memory_allocation) = [](const Tracer*, c10::DeviceType, uintptr_t address) { seen.push_back(address); };
  method(&Tracer::trace_gpu_memory_deallocation) = [](const Tracer*, c10::DeviceType, uintptr_t address) { seen.push_back(-address); };
  c10::impl::GPUTrace::set_trace(new c10::impl::PyInterpreter(reinterpret_cast<Tracer*>(&tracer)));
  auto address = intptr_t(empty(512).free());
  EXPECT_EQ(seen, {address, -address});
}
