// Command graph captures a CUDA graph, and launches it twice with different inputs.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/transfer"
)

func main() {
	check := func(errs ...error) {
		if err := errors.Join(errs...); err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	a, err := alloc.Open(alloc.Config{Driver: sim.New(sim.Config{})}) // leave Driver out to use GPU 0
	check(err)
	s, err := a.Stream(ctx)
	check(err)
	pool, err := capture.NewPool(a, "decode")
	check(err)

	input, err := s.Alloc(4 * 4) // allocate inputs before the capture
	check(err)
	var output alloc.Buffer
	g, err := capture.Run(ctx, s, pool, func(*capture.Scope) error {
		hidden, err := s.Alloc(input.Size()) // freed in the capture, so it is scratch
		if err != nil {
			return err
		}
		output, err = s.Alloc(input.Size()) // left live, so it is an output
		if err != nil {
			return err
		}
		return errors.Join(layer(s, hidden, input), layer(s, output, hidden), hidden.Free())
	})
	check(err)

	result := make([]float32, 4)
	for _, batch := range [][]float32{{1, 2, 3, 4}, {5, 6, 7, 8}} {
		_, err = transfer.Upload(ctx, s, input, batch) // only other streams need the event that it returns
		check(err)
		check(g.Launch(s))
		check(transfer.Download(ctx, s, result, output)) // waits for the launch
		fmt.Println(result)
	}
	check(g.Close(), output.Free(), input.Free(), pool.Close(), s.Release(), a.Close())
}

// layer queues work that reads src and writes dst. A copy stands in for your kernel.
func layer(s alloc.Stream, dst, src alloc.Buffer) error {
	to, dstErr := dst.On(s) // On returns the address, and notes that s uses the buffer
	from, srcErr := src.On(s)
	if err := errors.Join(dstErr, srcErr); err != nil {
		return err
	}
	return s.Do(func(raw cuda.Stream) error { // make your own CUDA calls inside Do
		return s.Allocator().Driver().MemcpyAsync(to, from, min(dst.Size(), src.Size()), raw)
	})
}
