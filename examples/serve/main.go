// Command serve is a small inference server on gpumem. It predicts the next byte
// of each session's text, with transformers whose weights are random. Two models share
// one limit, and memory moves to whichever has the load.
//
//	go run ./examples/serve       # needs a GPU, and libcublas on the loader's path
//	go run ./examples/serve -sim  # needs neither
//
//	curl -d 'hello' localhost:8080/sessions/a      # append text; get the prediction
//	curl -d 'hi' localhost:8080/sessions/a?model=1 # each model has its own sessions
//	curl -X DELETE localhost:8080/sessions/a
//	curl -X POST localhost:8080/reload             # new weights, while serving
//	curl localhost:8080/metrics                    # a browser finds the live report at localhost:8080
//
// To see how it uses gpumem, read:
//
//   - fleet.go for the budget, and for who gives up memory when it is short;
//   - kvstore.go for a KV cache in an elastic buffer;
//   - engine.go for read-only weights, and for putting a model to sleep;
//   - lane.go and forward.go for a graph for each batch size, and prompts in lent scratch;
//   - server.go for a leased stream for each request, and the reload;
//   - kvcache.go for moving an idle session's pages to the host in one batch.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/cublas"
)

func defaultConfig() config {
	return config{
		shape: shape{width: 256, layers: 4}, models: 2, lanes: 8, resident: 64, maxSessions: 1024,
		scratch: cachedScratch{}, openBLAS: func() (blas, error) { return cublas.Open() },
	}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, args []string, out io.Writer) (err error) {
	c := defaultConfig()
	flags := flag.NewFlagSet("serve", flag.ExitOnError)
	port := flags.Int("port", 8080, "the port on the loopback interface, or 0 for any")
	simulated := flags.Bool("sim", false, "use the simulated device")
	limit := flags.Int64("limit", 0, "the MiB that the models share, or 0 for the whole device")
	flags.IntVar(&c.models, "models", c.models, "the number of models")
	flags.IntVar(&c.width, "width", c.width, "the model's channels")
	flags.IntVar(&c.layers, "layers", c.layers, "the model's layers")
	flags.IntVar(&c.lanes, "lanes", c.lanes, "the requests on the device at once")
	flags.IntVar(&c.resident, "resident", c.resident, "the idle sessions that stay on the device")
	flags.BoolVar(&c.eager, "eager", false, "use no graphs")
	if err := flags.Parse(args); err != nil {
		return err
	}

	memory := alloc.Config{Limit: *limit << 20, Stacks: alloc.SampledStacks, History: 100_000}
	if *simulated {
		device := sim.New(sim.Config{})
		memory.Driver, c.openBLAS = device, simulate(device)
	}
	a, err := alloc.Open(memory)
	if errors.Is(err, cuda.ErrNoDriver) {
		return fmt.Errorf("%w; with no GPU, pass -sim", err)
	} else if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.Close()) }() // reports any leak
	models, err := newFleet(ctx, a, c)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, models.close()) }()

	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(*port)))
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(out, "listening on http://%s with %d MiB for KV caches\n", listener.Addr(), models.budget>>20)
	web := &http.Server{Handler: models.handler(), ReadTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	return errors.Join(err, web.Shutdown(context.Background()))
}
