package docs_test

import (
	"context"
	"errors"
	"log"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

// check stops an example at its first error.
func check(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		log.Fatal(err)
	}
}

// start opens an allocator on the simulated device, and leases a stream.
func start(config alloc.Config) (*alloc.Allocator, alloc.Stream) {
	config.Driver = sim.New(sim.Config{})
	a, err := alloc.Open(config)
	check(err)
	s, err := a.Stream(context.Background())
	check(err)
	return a, s
}
