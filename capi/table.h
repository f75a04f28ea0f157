/* Declarations that table.c and the Go files share. They are not part of the public interface. */
#pragma once
#include <stdlib.h>

#include "gpumem.h"
#include "shelves.h"

#define GPUMEM_PRIVATE __attribute__((visibility("hidden")))

extern shelf_room gpumem_shelves;

/* The descriptor of the socket on which this process shares buffers, or -1. service.Listening points here. */
extern int32_t gpumem_listening;

GPUMEM_PRIVATE void gpumem_set_error(const char *text, size_t length);
GPUMEM_PRIVATE void gpumem_set_stream_questions(uintptr_t is_capturing, uintptr_t get_id);
