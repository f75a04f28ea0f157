package trace

import (
	"context"
	"slices"
	"time"
)

// Latency describes the slowest allocations and frees of a pass.
type Latency struct {
	// P999 is the 99.9th percentile: one call in a thousand took longer.
	P999    time.Duration
	Slowest time.Duration
}

// ColdLatency replays one cold pass and times each allocation and free. Reading the
// clock costs as much as a cache hit, which is why [Trace.Replay] does not do this.
func (t *Trace) ColdLatency(ctx context.Context, options Options) (Latency, error) {
	options.Passes = 1
	slowest := &longest{keep: t.calls/1000 + 1}
	err := t.withPlayer(ctx, options, func(p *player) error {
		p.slowest = slowest
		_, err := p.runPass()
		return err
	})
	if err != nil || t.calls == 0 {
		return Latency{}, err
	}
	times := slowest.sorted()
	return Latency{P999: times[0], Slowest: times[len(times)-1]}, nil
}

// longest keeps the longest of many times, without the memory for all of them.
type longest struct {
	keep  int
	times []time.Duration
	floor time.Duration // no shorter time is among the longest
}

func (l *longest) add(took time.Duration) {
	if took < l.floor {
		return
	}
	l.times = append(l.times, took)
	if len(l.times) == 2*l.keep {
		l.floor = l.sorted()[0]
	}
}

// sorted drops all but the times to keep, and returns those, shortest first.
func (l *longest) sorted() []time.Duration {
	slices.Sort(l.times)
	l.times = slices.Delete(l.times, 0, max(0, len(l.times)-l.keep))
	return l.times
}
