package trace

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

// DefaultPasses is one cold pass and five warm ones.
const DefaultPasses = 6

// Options say how to replay. The zero Options replay on GPU 0.
type Options struct {
	// Config is that of the allocator, which the replay opens and closes.
	Config alloc.Config
	// Passes is DefaultPasses if 0. Between passes the trace's buffers are freed, the
	// graphs are destroyed, and the cache is kept. One small buffer stays live from the
	// end of the first pass, since a running program never frees everything.
	Passes int
	// Verify fills each buffer when it is allocated and checks all of it when it is
	// freed, by work on its stream, and launches each graph once. Times include this.
	Verify bool
	// Busy makes all work look unfinished to the allocator, until the next sync of its stream or of a stream that
	// has waited for that stream.
	Busy bool
	// UndeclaredUses replays as under PyTorch, where any stream may use a buffer without saying so: see
	// [alloc.UndeclaredUses]. Only a sync of all streams then counts as a wait for the device. A trace that was
	// made from a PyTorch history is always replayed this way.
	UndeclaredUses bool
	// Progress, if set, is called now and then with how far the replay is. Its time is not measured.
	Progress func(done, total int64)
}

// Result is what a replay measured.
type Result struct {
	// Device is the device's name.
	Device string
	// Calls is the number of allocations and frees in each pass.
	Calls int
	// Passes begin with the cold one.
	Passes []Pass
}

// Pass is one run through a trace.
type Pass struct {
	Time time.Duration
	// SecondHalf is the part of Time that came after half of the calls.
	SecondHalf time.Duration
	// Captures holds the part of Time that each capture took, with its allocations.
	Captures []time.Duration
	// PeakReserved is the most physical bytes held from the driver, and
	// GraphPeakReserved the most held by graph pools.
	PeakReserved, GraphPeakReserved int64
	// PeakHost is the most host memory held for spilling.
	PeakHost int64
	// MemoryCalls counts the driver calls that take, map or give back device memory
	// or addresses, including those of the work between this pass and the next.
	MemoryCalls int64
}

// PeakReserved returns the most bytes reserved in any pass, and the most by graph pools.
func (r *Result) PeakReserved() (all, graphs int64) {
	for _, p := range r.Passes {
		all, graphs = max(all, p.PeakReserved), max(graphs, p.GraphPeakReserved)
	}
	return all, graphs
}

// ColdNanoseconds returns the time per call in the whole first pass and in its second half, or zeros if there
// is no call.
func (r *Result) ColdNanoseconds() (whole, secondHalf float64) {
	if len(r.Passes) == 0 || r.Calls == 0 {
		return 0, 0
	}
	first := r.Passes[0]
	return float64(first.Time) / float64(r.Calls), float64(first.SecondHalf) / float64(r.Calls-r.Calls/2)
}

// WarmNanoseconds returns the time per call in the median pass after the first, or 0 if there is no such pass
// or no call.
func (r *Result) WarmNanoseconds() float64 {
	if len(r.Passes) < 2 || r.Calls == 0 {
		return 0
	}
	warm := slices.SortedFunc(slices.Values(r.Passes[1:]), func(a, b Pass) int { return cmp.Compare(a.Time, b.Time) })
	middle := warm[(len(warm)-1)/2].Time + warm[len(warm)/2].Time
	return float64(middle) / 2 / float64(r.Calls)
}

// Replay runs the trace through a new allocator. An operation that fails gives a
// [*LineError] that wraps the allocator's error.
func (t *Trace) Replay(ctx context.Context, options Options) (*Result, error) {
	if options.Passes = cmp.Or(options.Passes, DefaultPasses); options.Passes < 0 {
		return nil, fmt.Errorf("%w: %d passes", alloc.ErrInvalid, options.Passes)
	}
	result := &Result{Calls: t.calls}
	err := t.withPlayer(ctx, options, func(p *player) (err error) {
		if result.Device, err = p.meter.DeviceGetName(options.Config.Device); err != nil {
			return err
		}
		for range options.Passes {
			pass, err := p.runPass()
			if err != nil {
				return err
			}
			result.Passes = append(result.Passes, pass)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}
