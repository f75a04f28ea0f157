// Command replay replays a trace from another module, as a user's program would.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/trace"
)

func main() {
	t, err := trace.Open(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	result, err := t.Replay(context.Background(), trace.Options{Config: alloc.Config{Driver: sim.New(sim.Config{})}, Verify: true})
	if err != nil {
		log.Fatal(err)
	}
	reserved, _ := result.PeakReserved()
	fmt.Printf("%d calls, at least %d bytes reserved: %v\n", result.Calls, t.PeakLive(), reserved >= t.PeakLive())
}
