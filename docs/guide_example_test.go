package docs_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/transfer"
)

// guideReLU stands in for the kernel relu of examples/serve, since the simulated device runs no PTX.
func guideReLU(k *sim.Kernel) {
	for i := range int64(k.Arg(1) * k.Arg(2)) {
		p := k.Ptr(0).Add(4 * i)
		if negative := k.Read(p, 4)[3]&0x80 != 0; negative {
			k.Write(p, make([]byte, 4))
		}
	}
}

func Example_ownKernel() {
	ctx := context.Background()
	a, s := start(alloc.Config{})
	a.Driver().(*sim.Driver).Register("relu", []int{8, 4, 4}, guideReLU)
	ptx, err := os.ReadFile("../examples/serve/kernels.ptx")
	check(err)

	driver := a.Driver()
	var relu cuda.Function
	check(a.Do(func() error {
		module, err := driver.ModuleLoadData(ptx)
		if err == nil {
			relu, err = driver.ModuleGetFunction(module, "relu")
		}
		return err
	}))

	values := []float32{-1, 2, -3, 4}
	x, err := s.Alloc(4 * 4)
	check(err)
	_, err = transfer.Upload(ctx, s, x, values)
	check(err)

	p, err := x.On(s) // the address of x, for work on s
	check(err)
	check(s.Do(func(raw cuda.Stream) error {
		shape := cuda.LaunchShape{Grid: [3]uint32{1, 1, 1}, Block: [3]uint32{4, 1, 1}}
		return driver.LaunchKernel(relu, shape, raw, uint64(p), 1, 4) // 1 row, 4 columns
	}))

	check(transfer.Download(ctx, s, values, x), x.Free())
	fmt.Println(values)
	// Output: [0 2 0 4]

	check(a.Close())
}

func Example_twoStreams() {
	ctx := context.Background()
	a, producer := start(alloc.Config{})
	consumer, err := a.Stream(ctx)
	check(err)

	x, err := producer.Alloc(4)
	check(err)
	_, err = transfer.Fill(producer, x, int32(7))
	check(err)
	written, err := producer.Record()
	check(err)

	check(consumer.Wait(written)) // the consumer's later work follows the fill
	p, err := x.On(consumer)      // x's memory is not reused until the consumer has read it
	check(err)
	got := make([]byte, 1)
	check(consumer.Do(func(raw cuda.Stream) error { return a.Driver().MemcpyDtoHAsync(got, p, raw) }))
	check(x.Free())

	fmt.Println(got[0])
	check(a.Close())
	// Output: 7
}

func Example_endOfUse() {
	a, compute := start(alloc.Config{})
	comm, err := a.Stream(context.Background())
	check(err)
	x, err := compute.Alloc(16 << 20)
	check(err)
	before, err := x.On(comm)
	check(err)

	check(x.Done(comm)) // comm's later work does not touch x
	gathered, err := comm.Record()
	check(err)
	check(compute.Wait(gathered))
	check(x.Free()) // compute can reuse the memory at once

	y, err := compute.Alloc(16 << 20)
	check(err)
	after, err := y.On(compute)
	fmt.Println("reused:", after == before)
	check(err, y.Free(), a.Close())
	// Output: reused: true
}

func Example_limit() {
	a, s := start(alloc.Config{Limit: 256 << 20})

	x, err := s.Alloc(200 << 20) // the allocator has Config{Limit: 256 << 20}
	check(err)
	_, err = s.Alloc(100 << 20)
	if oom, ok := errors.AsType[*alloc.OutOfMemoryError](err); ok {
		fmt.Println(oom.Requested>>20, "MiB failed:", oom.Reason)
	}
	// Output: 100 MiB failed: the allocator is at its limit

	check(x.Free(), a.Close())
}

func Example_spillToHost() {
	a, s := start(alloc.Config{Limit: 256 << 20, Logger: slog.New(slog.DiscardHandler)})

	check(a.SetSpill(1 << 30))   // or set Config.Spill
	x, err := s.Alloc(300 << 20) // the limit is 256 MiB
	check(err)
	fmt.Println(a.Stats().Spilled>>20, "MiB on the host")
	// Output: 44 MiB on the host

	check(x.Free(), a.Close())
}

func Example_cleanup() {
	a, s := start(alloc.Config{Limit: 256 << 20, OnOutOfMemory: alloc.CollectGarbage})

	type tensor struct{ data alloc.Buffer }
	for range 10 { // the limit has room for only one of these
		b, err := s.Alloc(200 << 20)
		check(err)
		runtime.AddCleanup(&tensor{b}, func(b alloc.Buffer) { _ = b.Free() }, b)
	}

	alloc.CollectGarbage(0)
	fmt.Println(a.Stats().Allocs, "tensors")
	check(a.Close())
	// Output: 10 tensors
}

func Example_poolSleep() {
	ctx := context.Background()
	a, s := start(alloc.Config{})

	weights, err := a.NewPool("weights", alloc.Sleepable())
	check(err)
	w, err := weights.Alloc(s, 64<<20)
	check(err)

	check(weights.Sleep(ctx, alloc.KeepContents)) // or alloc.DiscardContents
	fmt.Println(weights.Stats().Reserved>>20, "MiB asleep")
	check(weights.Wake())
	fmt.Println(weights.Stats().Reserved>>20, "MiB awake")
	// Output:
	// 0 MiB asleep
	// 64 MiB awake

	check(w.Free(), weights.Close(), a.Close())
}

func Example_allocatorSleep() {
	ctx := context.Background()
	a, s := start(alloc.Config{})
	kv, err := a.NewPool("kv", alloc.Sleepable())
	check(err)
	cache, err := kv.Alloc(s, 128<<20)
	check(err)
	w, err := s.Alloc(64 << 20)
	check(err)

	slept, err := a.Sleep(ctx, kv.ID()) // saves the contents of every pool except kv
	check(err)
	fmt.Println(slept.Released>>20, "MiB released,", slept.Saved>>20, "MiB saved")
	check(a.Wake(ctx))
	// Output: 192 MiB released, 64 MiB saved

	check(w.Free(), cache.Free(), kv.Close(), a.Close())
}

func Example_managed() {
	ctx := context.Background()
	a, s := start(alloc.Config{})

	pool, err := a.NewPool("results", alloc.Managed(alloc.PreferDevice)) // the advice is optional
	check(err)
	b, err := pool.Alloc(s, 4)
	check(err)
	_, err = transfer.Fill(s, b, byte(7))
	check(err)

	check(b.Prefetch(s, alloc.ToHost)) // optional: it avoids page faults
	bytes, err := b.HostBytes(ctx)     // waits for the streams and graphs that use b
	check(err)
	fmt.Printf("%d\n", bytes)
	// Output: [7 7 7 7]

	check(b.Free(), pool.Close(), a.Close())
}

func Example_sharePages() {
	ctx := context.Background()
	a, s := start(alloc.Config{})
	importer, err := alloc.Open(alloc.Config{Driver: a.Driver()})
	check(err)
	b, err := s.Alloc(4 << 20)
	check(err)

	// In the exporting process:
	check(s.Sync(ctx)) // or make the importer wait for an IPC event
	pages, err := b.ExportPages()
	check(err)

	// In the importing process, which has received pages and has its own allocator:
	m, err := importer.ImportPages(pages)
	check(err, pages.Close())      // each process closes its own copy of the files
	fmt.Println(m.Size>>20, "MiB") // m.Addr is the buffer's address
	check(m.Close())

	check(b.Free(), importer.Close(), a.Close())
	// Output: 4 MiB
}
