// Gives the GPU's memory back to the driver for a while.
#include "example.h"

int main(void) {
  gpumem_stream s = start();
  void *weights;
  check(api->alloc(s, 64 << 20, 0, 0, &weights));

  gpumem_slept slept;
  check(api->sleep(NULL, 0, &slept)); // no pool's contents are discarded
  printf("%ld MiB released, %ld MiB saved on the host\n", slept.released >> 20, slept.saved >> 20);
  // Another process can use the GPU here.
  check(api->wake(NULL, 0)); // no pool is left asleep

  check(api->free(weights, 0));
  finish(s);
}
