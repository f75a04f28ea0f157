// Allocates and frees one buffer. docs/c.md says how to build it.
#include <stdio.h>
#include <stdlib.h>

#include "gpumem.h"

static const gpumem_api *api;

static void check(gpumem_status status) {
  if (status == GPUMEM_OK) return;
  fprintf(stderr, "%s\n", api->last_error());
  exit(1);
}

int main(void) {
  api = gpumem_get_api(GPUMEM_VERSION);
  if (!api) return 1; // the library is older than the header
  check(api->open(&(gpumem_config){.simulated_devices = 1})); // pass NULL to use the real GPUs

  gpumem_stream s;
  check(api->stream_create(0, &s)); // s.handle is a cudaStream_t of device 0

  void *p;
  check(api->alloc(s, 64 << 20, /* pool */ 0, /* tag */ 0, &p));
  // Queue kernels that use p on s.handle here.
  check(api->free(p, /* tag */ 0)); // does not wait for the kernels

  gpumem_stats stats;
  check(api->stats(0, &stats));
  printf("%ld MiB live, %ld MiB reserved\n", stats.all.bytes.current >> 20, stats.reserved >> 20);

  check(api->stream_retire(s));
  check(api->close());
}
