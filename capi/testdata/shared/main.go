// This program links a C library that allocates through the table.
package main

/*
#cgo CFLAGS: -I${SRCDIR}/../..
#include "gpumem.h"

static uintptr_t library_alloc(const gpumem_api *api, uintptr_t stream, size_t size) {
	void *address;
	api->alloc((gpumem_stream){.handle = stream}, size, 0, 0, &address);
	return (uintptr_t)address;
}
*/
import "C"

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi"
	"github.com/gpumem/gpumem/cuda/sim"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	a := must(alloc.Open(alloc.Config{Driver: sim.New(sim.Config{})}))
	s := must(a.Stream(context.Background()))
	c := must(capi.Open(a))
	raw := must(c.Lend(s))

	x := must(s.Alloc(2 << 20))
	old := must(x.On(s))
	must(0, x.Free())
	fmt.Println("C reused Go's block:", uint64(C.library_alloc((*C.gpumem_api)(c.Table()), C.uintptr_t(raw), 2<<20)) == uint64(old))
	must(s.Alloc(1 << 20))
	fmt.Println("live in one allocator:", a.Stats().Live)
	must(0, c.TakeBack(s))
	if errors.Is(c.Close(), capi.ErrLeaked) {
		fmt.Println("after Close:", a.Stats().Live)
	}
}
