// The calls that go around a stream capture. The CUDA calls are comments, so that this runs with no GPU.
#include "example.h"

int main(void) {
  gpumem_stream s = start();
  void *graph = NULL; // a cudaGraph_t

  gpumem_pool pool;
  gpumem_graph id;
  check(api->pool_open(0, "decode", GPUMEM_POOL_GRAPH, &pool));

  check(api->capture_begin(s, pool, &id));
  // cudaStreamBeginCapture((cudaStream_t)s.handle, cudaStreamCaptureModeGlobal);
  // Allocate, launch kernels and free on s as usual.
  // cudaStreamEndCapture((cudaStream_t)s.handle, &graph);
  check(api->capture_end(id, (uintptr_t)graph));

  // Instantiate the graph, launch it, and wait for its last launch.
  api->graph_finished(id);
  check(api->pool_close(pool));

  finish(s);
}
