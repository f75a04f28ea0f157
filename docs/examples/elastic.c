// Grows and shrinks a buffer whose address never changes.
#include "example.h"

int main(void) {
  gpumem_stream s = start();

  void *kv;
  check(api->elastic_alloc(s, INT64_C(64) << 30, 0, &kv));     // 64 GiB of addresses, and no memory
  check(api->elastic_back(kv, s, 0, 4 * GPUMEM_ELASTIC_UNIT)); // later work on s may use the first 8 MiB
  check(api->elastic_give_back(kv, 0, GPUMEM_ELASTIC_UNIT));   // frees the first 2 MiB, after the queued work
  check(api->free(kv, 0));

  finish(s);
}
