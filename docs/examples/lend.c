// Runs a graph and eager work on the same temporary memory.
#include "example.h"

// One step of a model, which needs 64 MiB of temporary memory.
static gpumem_status step(void *context) {
  gpumem_stream *s = context;
  void *temporary;
  gpumem_status status = api->alloc(*s, 64 << 20, 0, 0, &temporary);
  if (status != GPUMEM_OK) return status;
  // Queue kernels on s->handle here.
  return api->free(temporary, 0);
}

int main(void) {
  gpumem_stream s = start();

  gpumem_pool pool;
  gpumem_graph id;
  check(api->pool_open(0, "model", GPUMEM_POOL_SCRATCH, &pool));
  check(api->graph_record(s, pool, step, &s, &id)); // captures step as a graph
  check(api->lend(s, pool, step, &s));              // runs step now, in the graph's 64 MiB
  check(api->graph_launch(id, s));

  gpumem_pool_usage usage;
  check(api->pool_usage(pool, &usage));
  printf("%ld MiB reserved\n", usage.reserved >> 20);
  check(api->pool_close(pool));
  finish(s);
}
