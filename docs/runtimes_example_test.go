package docs_test

import (
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/gputest"
)

func Example_anyBinding() {
	a, s := start(alloc.Config{})
	launch := func(_, _ uintptr) error { // stands in for a call of the library
		fmt.Println("launched")
		return nil
	}

	x, err := s.Alloc(1 << 20)
	check(err)
	p, err := x.On(s) // the device address, for work that you are about to queue on s
	check(err)
	check(s.Do(func(raw cuda.Stream) error { return launch(uintptr(raw), uintptr(p)) }))
	check(x.Free())

	check(s.Release(), a.Close())
	// Output: launched
}

func TestKernel(t *testing.T) {
	d := gputest.Open(t, alloc.Config{})
	s := d.Lease()
	x, err := s.Alloc(1 << 20)
	check(err)
	p, err := x.On(s)
	check(err)
	check(s.Do(func(raw cuda.Stream) error {
		return d.Sim.Enqueue(raw, sim.Write(p, x.Size())) // stands in for a kernel that writes x
	}))
	check(x.Free()) // without this line, the test fails
}
