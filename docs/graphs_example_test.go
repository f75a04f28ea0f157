package docs_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/transfer"
)

// graphsStart is start with a graph pool.
func graphsStart() (context.Context, *alloc.Allocator, alloc.Stream, *capture.Pool) {
	a, s := start(alloc.Config{})
	pool, err := capture.NewPool(a, "decode")
	check(err)
	return context.Background(), a, s, pool
}

// graphsFilled returns a new buffer in which every byte has one value.
func graphsFilled(s alloc.Stream, size int64, value byte) alloc.Buffer {
	b, err := s.Alloc(size)
	check(err)
	_, err = transfer.Fill(s, b, value)
	check(err)
	return b
}

// graphsFirstByte waits for s, and returns the first byte of b.
func graphsFirstByte(s alloc.Stream, b alloc.Buffer) byte {
	head, err := b.Slice(0, 1)
	got := make([]byte, 1)
	check(err, transfer.Download(context.Background(), s, got, head))
	return got[0]
}

func Example_graphForEachBatchSize() {
	ctx, a, s, pool := graphsStart()
	input := graphsFilled(s, 4096, 7)

	graphs, outputs := map[int64]*capture.Graph{}, map[int64]alloc.Buffer{}
	for _, batch := range []int64{1, 2, 4} {
		g, err := capture.Run(ctx, s, pool, func(*capture.Scope) error {
			hidden, err := s.Alloc(batch * 128 << 20)
			check(err)
			outputs[batch], err = s.Alloc(4096)
			check(err)
			return errors.Join(layer(s, hidden, input), layer(s, outputs[batch], hidden), hidden.Free())
		})
		check(err)
		graphs[batch] = g
	}
	check(graphs[4].Launch(s), graphs[1].Launch(s), graphs[2].Launch(s)) // in any order
	fmt.Println(pool.Stats().Reserved>>20, "MiB")
	// Output: 518 MiB

	for _, output := range outputs {
		check(output.Free())
	}
	check(input.Free(), a.Close())
}

func Example_swapAdapters() {
	ctx, a, s, pool := graphsStart()
	device := a.Driver().(*sim.Driver)
	device.Register("forward", []int{8, 8}, func(k *sim.Kernel) { k.Copy(k.Ptr(0), cuda.DevicePtr(k.Uint64(k.Ptr(1))), 4) })
	output, table := graphsFilled(s, 4, 0), graphsFilled(s, 8, 0)
	forward := func(s alloc.Stream, table alloc.Buffer) error {
		to, outputErr := output.On(s)
		from, tableErr := table.On(s)
		check(outputErr, tableErr)
		return s.Do(func(raw cuda.Stream) error { return device.Launch(raw, "forward", uint64(to), uint64(from)) })
	}
	load, err := a.Stream(ctx)
	check(err)

	adapters, err := a.NewPool("adapters")
	check(err)
	g, err := capture.Run(ctx, s, pool, func(c *capture.Scope) error {
		return errors.Join(c.KeepPool(adapters), forward(s, table))
	})
	check(err)

	var previous alloc.Buffer
	for _, weights := range [][]byte{{1, 1, 1, 1}, {2, 2, 2, 2}} {
		next, err := adapters.Alloc(load, int64(len(weights))) // load is a second stream
		check(err)
		filled, err := transfer.Upload(ctx, load, next, weights)
		check(err)
		p, err := next.On(load)
		check(err, s.Wait(filled))
		_, err = transfer.Upload(ctx, s, table, []uint64{uint64(p)}) // in order with the launches on s
		check(err)
		check(previous.Free()) // its memory is reused after the launches queued so far
		check(g.Launch(s))
		previous = next
	}

	fmt.Println(graphsFirstByte(s, output))
	check(previous.Free(), table.Free(), output.Free(), a.Close())
	// Output: 2
}

func Example_lend() {
	ctx, a, s, pool := graphsStart()
	prompt := graphsFilled(s, 4096, 7)
	decode, err := capture.Run(ctx, s, pool, func(*capture.Scope) error { return graphsFilled(s, 256<<20, 0).Free() })
	check(err)

	var logits alloc.Buffer
	check(pool.Lend(s, func(l *capture.Lent) error {
		hidden, err := s.Alloc(200 << 20) // from the graphs' scratch; freed on return
		check(err)
		logits, err = s.Alloc(4096)
		check(err)
		return errors.Join(layer(s, hidden, prompt), layer(s, logits, hidden), l.Transient(logits))
	}))

	fmt.Println(graphsFirstByte(s, logits), "in", pool.Stats().Reserved>>20, "MiB")
	check(decode.Launch(s))
	_, err = logits.On(s)
	fmt.Println(errors.Is(err, alloc.ErrTransient))
	check(logits.Free(), prompt.Free(), a.Close())
	// Output:
	// 7 in 256 MiB
	// true
}

func Example_pieces() {
	ctx, a, s, pool := graphsStart()
	input, qkv, attended, output := graphsFilled(s, 4, 7), graphsFilled(s, 4, 0), graphsFilled(s, 4, 0), graphsFilled(s, 4, 0)
	attention := func(s alloc.Stream, dst, src cuda.DevicePtr) error {
		return s.Do(func(raw cuda.Stream) error { return a.Driver().MemcpyAsync(dst, src, 4, raw) })
	}

	g, err := capture.Run(ctx, s, pool, func(c *capture.Scope) error {
		check(layer(s, qkv, input)) // the first piece

		src, srcErr := qkv.On(s) // take the addresses during the capture
		dst, dstErr := attended.On(s)
		check(srcErr, dstErr)
		check(c.Eager(func(s alloc.Stream) error { return attention(s, dst, src) }))

		return layer(s, output, attended) // the second piece
	})

	check(err, g.Launch(s))
	fmt.Println(graphsFirstByte(s, output))
	check(input.Free(), qkv.Free(), attended.Free(), output.Free(), a.Close())
	// Output: 7
}

func Example_fork() {
	ctx, a, s, pool := graphsStart()
	input, left, right := graphsFilled(s, 4, 7), graphsFilled(s, 4, 0), graphsFilled(s, 4, 0)

	side, err := a.Stream(ctx)
	check(err)
	g, err := capture.Run(ctx, s, pool, func(*capture.Scope) error {
		forked, err := s.Record()
		check(err, side.Wait(forked)) // side is part of the capture from here

		check(layer(s, left, input), layer(side, right, input))

		joined, err := side.Record()
		return errors.Join(err, s.Wait(joined))
	})

	check(err, g.Launch(s))
	fmt.Println(graphsFirstByte(s, left), graphsFirstByte(s, right))
	check(input.Free(), left.Free(), right.Free(), a.Close())
	// Output: 7 7
}

func Example_measureGraphs() {
	ctx, a, s, pool := graphsStart()
	captureAll := func(pool *capture.Pool) error {
		_, err := capture.Run(ctx, s, pool, func(*capture.Scope) error { return graphsFilled(s, 256<<20, 0).Free() })
		return err
	}

	cost, err := capture.Measure(a, captureAll) // calls captureAll with a temporary pool
	check(err)
	check(pool.Reserve(cost.Pool))
	check(captureAll(pool)) // at any later time
	check(pool.Reserve(0))  // a pool needs a little more during a capture than after it

	fmt.Println(cost.Pool>>20, "MiB")
	check(a.Close())
	// Output: 256 MiB
}

func Example_announce() {
	_, a, s, pool := graphsStart()
	driver := a.Driver()
	input, output := graphsFilled(s, 4, 7), graphsFilled(s, 4, 0)

	f, err := capture.Announce(s, pool)
	check(err)
	check(s.Do(func(raw cuda.Stream) error { // the driver calls stand for the library's
		check(driver.StreamBeginCapture(raw, cuda.CaptureGlobal))
		check(layer(s, output, input)) // s.Alloc would take memory from pool here
		graph, err := driver.StreamEndCapture(raw)
		check(err)
		check(f.End(graph)) // before the first launch

		exec, err := driver.GraphInstantiate(graph)
		check(err)
		return errors.Join(driver.GraphLaunch(exec, raw), driver.GraphExecDestroy(exec), driver.GraphDestroy(graph))
	}))
	check(f.Close()) // after the last launch

	fmt.Println(graphsFirstByte(s, output))
	check(input.Free(), output.Free(), a.Close())
	// Output: 7
}

// layer stands in for a kernel, as in examples/graph.
func layer(s alloc.Stream, dst, src alloc.Buffer) error {
	to, dstErr := dst.On(s)
	from, srcErr := src.On(s)
	check(errors.Join(dstErr, srcErr))
	return s.Do(func(raw cuda.Stream) error {
		return s.Allocator().Driver().MemcpyAsync(to, from, min(dst.Size(), src.Size()), raw)
	})
}
