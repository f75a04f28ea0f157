// Captures by torch.cuda.CUDAGraph and by CUDA's own calls.
#include "pytorch.h"

// Takes whatever memory can be had, and writes it while the graph runs. Any overlap is then a race.
void replay_beside_new_tensors(DriverGraph& graph, CUDAStream stream) {
  synchronize();
  backend().emptyCache();
  std::vector<Tensor> others;
  for (int i = 0; i < 4; i++) others.push_back(filled(16 * MiB)), others.push_back(filled_on(stream, 16 * MiB));
  on(new_stream(), [&] { graph.replay(); });
  synchronize();
  if (const char* mistakes = simMistakes()) FAIL(mistakes);
}

int64_t reserved_after_empty_cache() {
  synchronize();
  backend().emptyCache();
  return reserved();
}

TEST(graph_keeps_its_temporaries_until_it_is_deleted) {
  for (CUDAStream stream : {new_stream(), external_stream()}) {
    Graph graph;
    void* temporary;
    graph.capture(stream, [&] { temporary = filled(16 * MiB).free(); });
    EXPECT(lies_in(temporary, graph.pool));
    replay_beside_new_tensors(graph, stream);
    graph.replay();  // which is still running at the deletion
    graph.reset();
    EXPECT_EQ(backend().getPoolUseCount(0, graph.pool), 0);
    EXPECT_EQ(reserved_after_empty_cache(), 0);
  }
}

TEST(graphs_of_a_pool_share_memory) {
  CUDAStream stream = new_stream();
  std::list<Graph> graphs;
  MempoolId_t pool = new_pool_id();
  for (int i = 0; i < 8; i++) graphs.emplace_back(pool).capture(stream, [] { filled(64 * MiB); });
  for (Graph& graph : graphs) graph.replay();
  EXPECT_EQ(backend().getPoolUseCount(0, pool), 8);
  EXPECT_THAT(reserved(), <, 128 * MiB);
}

TEST(graph_on_the_second_device) {
  on_device(1, [] {
    CUDAStream stream = new_stream();
    Graph graph;
    graph.capture(stream, [] { filled(16 * MiB); });
    replay_beside_new_tensors(graph, stream);
    EXPECT(backend().getPoolUseCount(1, graph.pool) == 1 && reserved(0) == 0);
  });
}

void check_freed_input(bool allocates) {
  CUDAStream stream = new_stream();
  Tensor input = filled(16 * MiB);
  Graph other, graph(other.pool);
  other.capture(stream, [] { filled(512); });
  graph.capture(stream, [&] {
    input.read();
    if (allocates) filled(512);
  });
  input.free();
  replay_beside_new_tensors(graph, stream);
  EXPECT_HAS(warnings.take(), "empty_cache cannot give back 16.00 MiB on GPU 0");
  int64_t held = reserved_after_empty_cache();
  EXPECT_EQ(warnings.take(), "");
  EXPECT_EQ(stats().active_bytes[0].current, 16 * MiB);
  graph.reset();
  EXPECT_THAT(reserved_after_empty_cache(), <=, held - 16 * MiB);
}

TEST(graph_keeps_a_freed_input) { check_freed_input(true); }
TEST(graph_that_allocates_nothing_keeps_a_freed_input) { check_freed_input(false); }

#if SINCE(13)
TEST(graph_that_cpp_captures_keeps_a_freed_input) {
  CUDAStream stream = new_stream();
  Tensor input = empty(512);
  Graph graph;
  on(stream, [&] { graph.begin(), input.read(), graph.end_unpatched(); });
  void* address = input.free();
  EXPECT(empty(512).address() != address);
}
#endif

TEST(capture_takes_in_a_forked_stream_but_no_other) {
  CUDAStream stream = new_stream(), fork = new_stream(), outside = new_stream();
  Graph graph;
  Tensor forked, eager;
  graph.capture(stream, [&] {
    Tensor x = filled(16 * MiB);
    on(fork, [&] { wait_for(stream), x.read(), forked = filled(16 * MiB); });
    backend().recordStream(x.data, fork);
    x.free();
    filled(16 * MiB);
    eager = filled_on(outside, 16 * MiB);
    wait_for(fork);
  });
  EXPECT(backend().checkPoolLiveAllocations(0, graph.pool, {forked.address()}));
  replay_beside_new_tensors(graph, stream);
}

TEST(running_out_of_memory_leaves_a_capture_whole) {
  set_limit(256 * MiB);
  CUDAStream stream = new_stream();
  filled(200 * MiB);
  Graph graph;
  graph.capture(stream, [] {
    EXPECT_OUT_OF_MEMORY(empty(300 * MiB));
    filled(100 * MiB);
  });
  replay_beside_new_tensors(graph, stream);
}

// As vLLM and SGLang do.
void check_paused_route(Source source) {
  CUDAStream stream = new_stream();
  MemPool other(source);
  Graph graph;
  Tensor input = filled(512), last;
  std::vector<Tensor> between;
  graph.capture(stream, [&] {
    input.read();
    for (int i = 0; i < 2; i++) {
      filled(16 * MiB);
      backend().endAllocateToPool(0, graph.pool);
      between.push_back(other.filled(16 * MiB));
      EXPECT_EQ(native.knows_of_capture(), SINCE(13) || source == own_allocator);
      route_this_thread(graph.pool);
      backend().releasePool(0, graph.pool);  // each beginning counts as a use
    }
    last = filled(MiB);
  });
  EXPECT(!native.knows_of_capture());
  EXPECT(lies_in(between[1].address(), other.id));
  EXPECT(backend().checkPoolLiveAllocations(0, graph.pool, {last.address()}));
  void* address = input.free();
  EXPECT(filled(512).address() != address);
  replay_beside_new_tensors(graph, stream);
}

TEST(route_may_pause_for_a_plain_pool) { check_paused_route(plain); }
TEST(route_may_pause_for_a_pool_with_its_own_allocator) { check_paused_route(own_allocator); }

TEST(capture_into_a_pool_with_its_own_allocator) {
  CUDAStream stream = new_stream();
  MemPool pool(own_allocator);
  void* address = on(stream, [&] { return pool.filled(16 * MiB).free(); });
  Graph graph(pool.id);
  graph.capture(stream, [&] { EXPECT_EQ(filled(16 * MiB).address(), address); });
  replay_beside_new_tensors(graph, stream);
}

// The simulator has no conditional nodes. To the allocator, a node's body is a second capture under the graph's route.
TEST(body_of_a_conditional_node_keeps_its_memory) {
  CUDAStream stream = new_stream(), body_stream = external_stream();
  Graph graph;
  DriverGraph body;
  graph.capture(stream, [&] {
    filled(16 * MiB);
    backend().endAllocateToPool(0, graph.pool);
    route_this_thread(graph.pool);
    body.capture(body_stream, [] { filled(16 * MiB); });
    on(body_stream, [&] { backend().endAllocateToPool(0, graph.pool); });
    C10_CUDA_CHECK(cudaStreamDestroy(body_stream));
    graph.route();
    filled(16 * MiB);
    for (int i = 0; i < 2; i++) backend().releasePool(0, graph.pool);
  });
  filled(256 * MiB);
  EXPECT_THAT(reserved_after_empty_cache(), <, 256 * MiB);
  replay_beside_new_tensors(body, stream);
  replay_beside_new_tensors(graph, stream);
}

void break_capture() {
  filled(64 * MiB);
  EXPECT(cudaStreamSynchronize(current()) != cudaSuccess);
  cudaGetLastError();
}

TEST(failed_capture_gives_its_memory_back) {
  CUDAStream stream = new_stream();
  MempoolId_t pool = new_pool_id();
  EXPECT_ERROR(Graph(pool).capture(stream, break_capture), "CUDA error 901");
  EXPECT_EQ(backend().getPoolUseCount(0, pool), 0);
  EXPECT_EQ(reserved_after_empty_cache(), 0);
  Graph graph(pool);
  graph.capture(stream, [] { filled(16 * MiB); });
  replay_beside_new_tensors(graph, stream);
}

TEST(capture_that_failed_in_cpp_is_ended_by_the_next) {
  CUDAStream stream = new_stream();
  Graph failed, graph;
  EXPECT_ERROR(on(stream, [&] { failed.begin(), break_capture(), failed.end_unpatched(); }), "CUDA error 901");
  failed.reset();
  graph.capture(stream, [] { filled(MiB); });
  EXPECT_EQ(backend().getPoolUseCount(0, failed.pool), 0);
  EXPECT_THAT(reserved_after_empty_cache(), <, 64 * MiB);
}

TEST(capture_may_fail_while_its_route_is_paused) {
  CUDAStream stream = new_stream();
  MempoolId_t pool = new_pool_id();
  on(stream, [&] {
    backend().beginAllocateToPool(0, pool, [](cudaStream_t s) { return capture_id(s) != 0; });
    C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    break_capture();
    backend().endAllocateToPool(0, pool);
    cudaGraph_t none;
    EXPECT_ERROR(C10_CUDA_CHECK(cudaStreamEndCapture(stream, &none)), "CUDA error 901");
    EXPECT(!gpumem_torch_abandon_capture());
  });
  backend().releasePool(0, pool);
  EXPECT_EQ(reserved_after_empty_cache(), 0);
}

#if SINCE(14)
TEST(graph_may_be_deleted_during_its_capture) {
  CUDAStream stream = new_stream();
  on(stream, [] {
    Graph graph;
    graph.begin();
    filled(64 * MiB);
  });
  cudaGraph_t graph;
  C10_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  C10_CUDA_CHECK(cudaGraphDestroy(graph));
  EXPECT_EQ(reserved_after_empty_cache(), 0);
}
#endif

TEST(refused_capture_leaves_no_pool_open) {
  CUDAStream stream = new_stream();
  Graph graph;
  empty(512);
  simFailNext("StreamGetCtx");
  EXPECT_ERROR(on(stream, [&] { graph.begin(); }), "CUDA_ERROR_UNKNOWN");
  EXPECT_EQ(backend().getPoolUseCount(0, graph.pool), 0);
}

TEST(failure_to_follow_a_graph_reaches_python_as_text) {
  Graph graph;
  on(new_stream(), [&] {
    graph.route();
    C10_CUDA_CHECK(cudaStreamBeginCapture(current(), cudaStreamCaptureModeGlobal));
    simFailNext("UserObjectCreate");
    EXPECT_HAS(gpumem_torch_observe_capture(), "CUDA error 999");
    cudaGraph_t made;
    C10_CUDA_CHECK(cudaStreamEndCapture(current(), &made));
    backend().endAllocateToPool(0, graph.pool);
    backend().releasePool(0, graph.pool);
    C10_CUDA_CHECK(cudaGraphDestroy(made));
  });
}

TEST(capture_by_cudas_own_calls_survives_another_streams_miss) {
  for (bool allocates : {false, true}) {
    for (CUDAStream stream : {new_stream(), external_stream()}) {
      CUDAStream other = new_stream();
      Tensor x = filled(MiB);
      filled_on(stream, 64 * MiB);  // leaves a block for the miss to look at
      DriverGraph graph;
      graph.capture(stream, [&] {
        x.write();
        if (allocates) filled(16 * MiB);
        filled_on(other, 64 * MiB);
      });
      if (stream.id() % 2 == 0) filled_on(stream, 512);  // gpumem looks at an external stream only when it is named
      EXPECT_THAT(reserved_after_empty_cache(), <, 64 * MiB);
      replay_beside_new_tensors(graph, stream);
    }
  }
}

TEST(tensor_may_be_recorded_and_freed_in_such_a_capture) {
  CUDAStream stream = new_stream();
  Tensor x = empty(MiB);
  filled_on(stream, 512);
  DriverGraph graph;
  graph.capture(stream, [&] {
    x.read();
    backend().recordStream(x.data, stream);
    x.free();
    filled_on(new_stream(), 64 * MiB);
    EXPECT(capture_id(stream));
  });
}

TEST(end_of_such_a_capture_is_noticed_by_empty_cache) {
  DriverGraph graph;
  filled(256 * MiB);
  graph.capture(new_stream(), [] { filled(MiB); });
  backend().emptyCache();
  EXPECT_THAT(reserved(), <, 64 * MiB);
}

TEST(end_of_such_a_capture_is_noticed_by_the_next_allocation) {
  set_limit(100 * MiB);
  CUDAStream other = new_stream();
  DriverGraph graph;
  graph.capture(new_stream(), [] { filled(MiB); });
  filled(64 * MiB);
  filled_on(other, 64 * MiB);
  EXPECT(!simIdle(current()));  // during a capture, that shortage would have made the host wait
}

TEST(captures_by_cudas_own_calls_under_a_mem_pool) {
  CUDAStream stream = new_stream();
  MemPool pool;
  DriverGraph first, second;
  Tensor output;
  pool.use([&] {
    first.capture(stream, [&] { output = filled(16 * MiB); });
    second.capture(stream, [] { filled(16 * MiB); });
  });
  EXPECT(lies_in(output.address(), pool.id));
  replay_beside_new_tensors(first, stream);
  replay_beside_new_tensors(second, stream);
  warnings.take();  // a route serves one such capture, so the second graph may count as keeping freed memory
}
