//go:build gorgonia

package gorgonia_test

import (
	"fmt"
	"log"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"
	"gorgonia.org/tensor"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/interop/gorgonia"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	runtime.LockOSThread() // for cu's sake
	defer runtime.UnlockOSThread()
	ctx, err := cu.Device(0).MakeContext(cu.SchedAuto)
	check(err)
	stream, err := cu.MakeStream(cu.NonBlocking)
	check(err)

	a, err := gorgonia.Open(ctx, alloc.Config{})
	check(err)
	s, err := gorgonia.Adopt(a, stream, alloc.NeverCaptured())
	check(err)

	engine := gorgonia.NewEngine(s)
	x := tensor.New(tensor.WithEngine(engine), tensor.Of(tensor.Float32), tensor.WithShape(3))
	check(engine.Memset(x, float32(1.5))) // or launch a kernel on cu.DevicePtr(x.Uintptr())
	host := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(3))
	check(engine.Memcpy(host, x))
	check(engine.Free(x, int64(x.MemSize())))
	fmt.Println(host.Float32s())

	check(a.Close())
	check(ctx.Destroy())
	// Output: [1.5 1.5 1.5]
}

// This example needs a kernel of your own, so it is only compiled.
func ExampleMemAlloc() {
	var ( // what the program has already made with cu
		ctx    cu.CUContext
		stream cu.Stream
		kernel cu.Function
	)
	const blocks, threads = 1024, 256

	a, err := gorgonia.Open(ctx, alloc.Config{}) // ctx is your cu.CUContext
	check(err)
	s, err := gorgonia.Adopt(a, stream, alloc.NeverCaptured()) // your cu.Stream, or cu.NoStream
	check(err)

	p, err := gorgonia.MemAlloc(s, 1<<20) // in place of cu.MemAlloc
	check(err)
	check(kernel.Launch(blocks, 1, 1, threads, 1, 1, 0, stream, []unsafe.Pointer{unsafe.Pointer(&p)}))
	check(gorgonia.MemFree(a, p)) // in place of cu.MemFree

	check(a.Close())
}
