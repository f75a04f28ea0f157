package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/trace"
)

const mib = 1 << 20

// The figures of a replay, named as the peers' program prints them.
const (
	warm         = "warm_ns"
	cold         = "cold_ns"
	secondHalf   = "second_half_ns"
	p999         = "p999_us"
	slowest      = "slowest_us"
	coldReserved = "peak_reserved_MiB"
	graphPool    = "graph_pool_MiB"
)

// The figures that only gpumem has.
const (
	reserved   = "reserved"
	lastCalls  = "last_calls"
	perCapture = "capture_ms"
)

// bundledTraces returns the path of every trace in the repository, in the order of the tables' rows.
func bundledTraces() (paths []string) {
	for _, name := range []string{
		"bert-streams", "gpt2-train", "llama-finetune", "llama-generate", "resnet-multiscale", "long-finetune", "long-prefill",
		"vit-serve", "generated/six-streams", "generated/pipeline", "graphs-ascending", "graphs-descending",
	} {
		paths = append(paths, filepath.Join("trace", "testdata", name+".trace.gz"))
	}
	return paths
}

// contest is one trace, and how each side did on it.
type contest struct {
	name       string
	trace      *trace.Trace
	ours, busy figures
	peers      []figures // in the order of replayPeers
}

func (b *bench) traces() error {
	paths := b.Traces
	if len(paths) == 0 {
		paths = bundledTraces()
	}
	peers := replayPeers()
	defer b.stop(peers...)
	var eager, graphs []contest
	for _, path := range paths {
		c, err := b.contest(path, peers)
		switch {
		case err != nil:
			b.fail(path, err)
		case c.trace.Captures() > 0:
			graphs = append(graphs, c)
		default:
			eager = append(eager, c)
		}
	}
	var err error
	if eager != nil {
		err = errors.Join(b.timeTable(eager), b.latencyTable(eager), b.wasteTable(eager))
	}
	if graphs != nil {
		err = errors.Join(err, b.graphTable(graphs))
	}
	return err
}

func (b *bench) contest(path string, peers []*peer) (c contest, err error) {
	c.name, _, _ = strings.Cut(filepath.Base(path), ".")
	if c.trace, err = trace.Open(path); err != nil {
		return c, err
	}
	var request strings.Builder
	if err := c.trace.Write(&request); err != nil {
		return c, err
	}
	fmt.Fprintln(&request, "run", b.Passes)

	if c.trace.Captures() > 0 { // only memory is compared, which one pass settles
		for _, p := range peers[:torchModes] {
			c.peers = append(c.peers, b.ask(p, request.String()))
			b.stop(p) // which frees PyTorch's private pools
		}
		c.ours, err = b.replay(c.trace, trace.Options{Passes: 1})
		return c, err
	}

	if c.busy, err = b.replay(c.trace, trace.Options{Passes: b.Passes, Busy: true}); err != nil {
		return c, err
	}
	c.ours = figures{}
	for range peers {
		c.peers = append(c.peers, figures{})
	}
	for range b.Rounds {
		round, err := b.replay(c.trace, trace.Options{Passes: b.Passes})
		if err != nil {
			return c, err
		}
		latency, err := c.trace.ColdLatency(context.Background(), trace.Options{Config: b.config()})
		if err != nil {
			return c, err
		}
		round[p999], round[slowest] = microseconds(latency.P999), microseconds(latency.Slowest)
		c.ours.keepLeast(round)
		for i, p := range peers {
			c.peers[i].keepLeast(b.ask(p, request.String()))
		}
	}
	return c, nil
}

func (b *bench) config() alloc.Config { return alloc.Config{Driver: b.driver} }

func (b *bench) replay(t *trace.Trace, options trace.Options) (figures, error) {
	options.Config = b.config()
	runtime.GC() // of what parsing left
	result, err := t.Replay(context.Background(), options)
	if err != nil {
		return nil, err
	}
	all, graphs := result.PeakReserved()
	first := result.Passes[0]
	f := figures{
		warm: result.WarmNanoseconds(), coldReserved: float64(first.PeakReserved) / mib,
		reserved: float64(all) / mib, graphPool: float64(graphs) / mib,
		lastCalls: float64(result.Passes[len(result.Passes)-1].MemoryCalls),
	}
	f[cold], f[secondHalf] = result.ColdNanoseconds()
	for _, took := range first.Captures {
		f[perCapture] += took.Seconds() * 1e3 / float64(len(first.Captures))
	}
	return f, nil
}
