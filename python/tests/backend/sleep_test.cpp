// What gpumem.Pool and gpumem.sleep ask of the backend.
#include "gpumem.h"
#include "pytorch.h"

// These stand in for libtorch_cuda.so, which keeps the workspaces for good.
inline Tensor workspace;
namespace at::cuda {
[[gnu::noinline]] void* getCUDABlasLtWorkspace() { return (workspace = empty(MiB)).address(); }
[[gnu::noinline]] void* getCurrentCUDABlasHandle(bool) { return (workspace = empty(MiB)).address(); }
}  // namespace at::cuda

struct NamedPool {
  const gpumem_api& api = *gpumem_get_api(GPUMEM_VERSION);
  gpumem_pool id = 0;

  explicit NamedPool(const char* name) { EXPECT_EQ(api.pool_open(0, name, GPUMEM_POOL_SLEEPABLE, &id), GPUMEM_OK); }
  ~NamedPool() { api.pool_close(id); }

  void use(auto work) {
    gpumem_torch_enter_pool(0, id);
    work();
    gpumem_torch_leave_pool(0, id);
  }

  int64_t live() {
    gpumem_pool_usage usage;
    EXPECT_EQ(api.pool_usage(id, &usage), GPUMEM_OK);
    return usage.live;
  }
};

TEST(named_pools_nest_and_belong_to_one_thread_and_device) {
  NamedPool outer("outer"), inner("inner");
  MemPool pytorchs;
  std::vector<Tensor> held;
  outer.use([&] {
    held.push_back(empty(MiB));
    inner.use([&] { held.push_back(empty(2 * MiB)); });
    held.push_back(pytorchs.filled(4 * MiB));
    std::thread([&] { held.push_back(empty(8 * MiB)); }).join();
    held.push_back(on_device(1, [] { return empty(16 * MiB); }));
    held.push_back(filled_on(new_stream(), 32 * MiB));
  });
  held.push_back(empty(64 * MiB));
  EXPECT_EQ(outer.live(), 33 * MiB);
  EXPECT_EQ(inner.live(), 2 * MiB);
}

TEST(workspaces_stay_out_of_named_pools) {
  NamedPool pool("weights");
  pool.use([&] {
    at::cuda::getCUDABlasLtWorkspace();
    EXPECT_EQ(pool.live(), 0);
    at::cuda::getCurrentCUDABlasHandle(true);
    EXPECT_EQ(pool.live(), 0);
  });
  workspace.free();
}

TEST(graph_is_refused_only_while_what_it_uses_sleeps) {
  NamedPool used("used"), unused("unused");
  Tensor input;
  Graph graph;
  gpumem_graph id = 0;
  used.use([&] {
    input = filled(MiB);
    graph.capture(new_stream(), [&] { input.read(), filled(MiB), id = gpumem_torch_capturing_graph(); });
  });
  EXPECT_EQ(used.live(), MiB);
  for (auto [pool, status] : {std::pair{unused.id, GPUMEM_OK}, {used.id, GPUMEM_ERROR_ASLEEP}}) {
    EXPECT_EQ(used.api.pool_sleep(pool, 1), GPUMEM_OK);
    EXPECT_EQ(used.api.graph_check(id), status);
    EXPECT_EQ(used.api.graph_check(0), GPUMEM_ERROR_ASLEEP);
  }
  EXPECT_EQ(used.api.wake(nullptr, 0), GPUMEM_OK);
  graph.replay();
}

TEST(sleep_follows_a_capture_that_nobody_announced) {
  const gpumem_api& api = *gpumem_get_api(GPUMEM_VERSION);
  Tensor input = filled(8 * MiB);
  MemPool custom(own_allocator);
  Tensor theirs = custom.filled(4 * MiB);
  DriverGraph graph;
  synchronize();
  graph.capture(new_stream(), [&] { input.read(), filled(MiB); });
  input.free();
  EXPECT_THAT(gpumem_torch_prepare_sleep(), >=, 4 * MiB);
  gpumem_slept slept;
  EXPECT_EQ(api.sleep(nullptr, 0, &slept), GPUMEM_OK);
  EXPECT_ERROR(empty(MiB), "wake it first");
  EXPECT_EQ(api.wake(nullptr, 0), GPUMEM_OK);
  graph.replay();  // its freed input is in place again
}
