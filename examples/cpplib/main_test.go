//go:build linux && cgo

package main

import (
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestGoAndTheLibraryShareAnAllocator(t *testing.T) {
	const want = `sequence 0 holds [0 1 2 3 4]
sequence 1 holds [100 101 102 103 104]
sequence 2 holds [200 201 202 203 204]
pool "default" has 96 MiB live
pool "kv cache" has 24 MiB live
past the library's limit: gpumem: out of memory`
	test := func(t *testing.T, d *testdevice.Device) {
		var out strings.Builder
		run(t.Context(), testalloc.Open(t, d, alloc.Config{Poison: true}).Allocator, &out)
		if !strings.HasPrefix(out.String(), want) {
			t.Errorf("got:\n%s\nwant it to start:\n%s", &out, want)
		}
	}
	testdevice.Each(t, test)
	t.Run("lazy", func(t *testing.T) { test(t, testdevice.Sim(t, sim.Config{Lazy: true})) })
}
