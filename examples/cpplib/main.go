//go:build linux && cgo

// Command cpplib drives a C++ library that allocates through package capi. The library and
// Go share one cache, one stream and one snapshot. It needs cgo and a C++ compiler.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/transfer"
)

const (
	mib        = 1 << 20
	cacheLimit = 64 * mib
	sequences  = 3
	steps      = 5
)

func main() {
	a, err := alloc.Open(alloc.Config{})
	if errors.Is(err, cuda.ErrNoDriver) {
		log.Print("no GPU: using the simulated device")
		a, err = alloc.Open(alloc.Config{Driver: sim.New(sim.Config{})})
	}
	check(err)
	run(context.Background(), a, os.Stdout)
	check(a.Close()) // fails if a buffer was never freed
}

func run(ctx context.Context, a *alloc.Allocator, out io.Writer) {
	s, err := a.Stream(ctx)
	check(err)
	kv, err := openKVCache(s, cacheLimit)
	check(err)
	weights, err := s.Alloc(96 * mib)
	check(err)

	// Go makes each step's rows, and the library keeps them. Neither waits for the device.
	for step := range steps {
		for sequence := range sequences {
			rows, err := s.Alloc(mib)
			check(err)
			_, err = transfer.Fill(s, rows, int32(100*sequence+step))
			check(err)
			check(kv.Append(sequence, rows))
			check(rows.Free())
		}
	}

	// Go reads the library's buffers as it does its own.
	for sequence := range sequences {
		contents, err := kv.Contents(sequence)
		check(err)
		values := make([]int32, contents.Size()/4)
		check(transfer.Download(ctx, s, values, contents))
		report(out, "sequence %d holds %v", sequence, slices.Compact(values))
	}

	snap := a.Snapshot() // snapfile.Save would write it for the gpumem command
	for _, pool := range snap.Pools {
		report(out, "pool %q has %d MiB live", pool.Name, snap.Pool(pool.ID).Live()/mib)
	}
	report(out, "past the library's limit: %v", kv.Append(0, weights))

	check(errors.Join(kv.Close(), weights.Free(), s.Release()))
}

func report(out io.Writer, format string, args ...any) {
	_, err := fmt.Fprintf(out, format+"\n", args...)
	check(err)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
