package trace_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/trace"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleRecord() {
	ctx, config := context.Background(), alloc.Config{Driver: sim.New(sim.Config{})}
	a, err := alloc.Open(config)
	check(err)
	s, err := a.Stream(ctx)
	check(err)

	recorder, err := trace.Record(a, 1_000_000)
	check(err)
	x, err := s.Alloc(64 << 20)
	check(err)
	check(x.Free())
	t, err := recorder.Stop()
	check(err)
	check(a.Close())
	check(t.Write(os.Stdout)) // or t.Save("run.trace.gz")

	result, err := t.Replay(ctx, trace.Options{Config: config, Passes: 1})
	check(err)
	reserved, _ := result.PeakReserved()
	fmt.Println(reserved>>20, "MiB reserved")
	// Output:
	// a 0 67108864 0
	// f 0
	// 64 MiB reserved
}
