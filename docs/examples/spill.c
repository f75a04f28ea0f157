// Lets a buffer that does not fit use host memory, but only after the program has tried to make room.
#include "example.h"

int main(void) {
  gpumem_stream s = start();
  const size_t size = 96 << 20;
  check(api->set_limit(0, 64 << 20));

  check(api->set_spill(1 << 30));
  s.flags |= GPUMEM_STREAM_ASK_BEFORE_SPILL;
  void *p;
  gpumem_status status = api->alloc(s, size, 0, 0, &p);
  if (status == GPUMEM_ERROR_WOULD_SPILL) {
    // Free whatever the program can do without, and then try again.
    status = api->alloc_spilling(s, size, 0, 0, "attention scores", &p);
  }
  check(status);

  gpumem_spill_stats stats;
  check(api->spill_stats(0, &stats));
  printf("%ld MiB on the host\n", stats.spilled >> 20);
  check(api->free(p, 0));
  finish(s);
}
