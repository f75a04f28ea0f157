// Allocates on a stream of the program's own, and uses the buffer on a second stream.
#include "example.h"

int main(void) {
  gpumem_stream copies = start();
  void *my_stream = NULL; // a cudaStream_t; NULL is the legacy default stream

  gpumem_stream s = {.handle = (uintptr_t)my_stream, .device = 0, .flags = GPUMEM_STREAM_ANNOUNCED};
  void *p;
  check(api->alloc(s, 1 << 20, 0, 0, &p));
  check(api->use(p, copies));   // the stream `copies` works on p too
  check(api->free(p, 0));       // p is reused only after the work of both streams
  check(api->stream_retire(s)); // before cudaStreamDestroy

  finish(copies);
}
