package trace

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
)

var update = flag.Bool("update", false, "write the traces of testdata/generated again")

// generated holds the writers of the traces in testdata/generated.
var generated = map[string]func(*workload){"six-streams": (*workload).sixStreams, "pipeline": (*workload).pipeline}

// sixStreams serves requests of varied length on six streams at once. The streams
// advance a transformer layer at a time, in random order.
func (w *workload) sixStreams() {
	const streams, layers, requests, tokenBytes = 6, 24, 180, 4096
	type request struct {
		size           float64 // of the hidden state
		hidden, layers int
	}
	for range layers {
		w.alloc(96*mib, 0) // weights
	}
	var running [streams]request
	for finished := 0; finished < requests; {
		stream := w.IntN(streams)
		r := &running[stream]
		if r.layers == 0 {
			r.size = float64(int(w.between(16, 8192)) * tokenBytes)
			r.hidden = w.alloc(r.size, stream)
		}
		for _, widening := range []float64{3, 4} { // attention, then the feed-forward block
			statistics, normed := w.alloc(r.size/1024, stream), w.alloc(r.size, stream)
			wide, mixed := w.alloc(widening*r.size, stream), w.alloc(r.size, stream)
			w.free(statistics, normed, wide)
			sum := w.alloc(r.size, stream)
			w.free(mixed, r.hidden)
			r.hidden = sum
		}
		r.layers++
		if r.layers == layers {
			w.free(r.hidden)
			*r = request{}
			finished++
		}
	}
}

// pipeline is sharded training's forward pass: while one stream computes a layer,
// another gathers the next layer's weights. The host waits only at the end of a step.
func (w *workload) pipeline() {
	const compute, gather, steps, layers = 0, 1, 3, 32
	const layerBytes, activationBytes = 400 * mib, 32 * mib
	prefetch := func() int {
		weights := w.alloc(layerBytes, compute)
		fmt.Fprintln(&w.text, "wait", gather, compute)
		fmt.Fprintln(&w.text, "u", weights, gather)
		fmt.Fprintln(&w.text, "done", weights, gather)
		return weights
	}
	for range steps {
		next, input := prefetch(), w.alloc(activationBytes, compute)
		for layer := range layers {
			weights := next
			fmt.Fprintln(&w.text, "wait", compute, gather)
			if layer+1 < layers {
				next = prefetch()
			}
			output := w.alloc(activationBytes, compute)
			w.free(input, weights)
			input = output
		}
		w.free(input)
		fmt.Fprintln(&w.text, "sync", compute)
	}
}

func TestGeneratedTracesAreCurrent(t *testing.T) {
	for name, write := range generated {
		w := &workload{Rand: rand.New(rand.NewPCG(0, 0))}
		write(w)
		fresh := mustRead(t, w.text.String())
		if *update {
			if err := fresh.Save("testdata/generated/" + name + ".trace.gz"); err != nil {
				t.Fatal(err)
			}
		}
		if textOf(t, recording(t, "generated/"+name)) != textOf(t, fresh) {
			t.Errorf("%s is not what its writer gives: run this test with -update", name)
		}
	}
}

// Under a limit, busy streams must pass memory to each other, and in the right order.
func TestGeneratedTracesKeepTheirBytes(t *testing.T) {
	longTest(t)
	for name := range generated {
		t.Run(name, func(t *testing.T) {
			tr := recording(t, "generated/"+name)
			options := Options{Passes: 1, Busy: true}
			t.Logf("%d MiB live, %d wasted with busy streams", tr.PeakLive()/mib, wasteMiB(tr, replay(t, nil, tr, options)))
			options.Verify, options.Config.Limit = true, tr.PeakLive()+tr.PeakLive()/4
			if peak, _ := replay(t, nil, tr, options).PeakReserved(); peak > options.Config.Limit {
				t.Errorf("it reserves %d, past its limit of %d", peak, options.Config.Limit)
			}
		})
	}
}
