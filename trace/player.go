package trace

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/pools"
)

// pauseEvery is the number of operations between reports of progress.
const pauseEvery = 1 << 13

// player runs a trace. Its slices are indexed as the trace's operations are.
type player struct {
	ctx     context.Context
	trace   *Trace
	options Options
	watcher *watcher // nil unless the replay is for a snapshot
	slowest *longest // nil unless each call is timed

	allocator *alloc.Allocator
	meter     *meter
	busy      *busyDriver // nil unless options.Busy
	verifier  *verifier   // nil unless options.Verify

	streams []alloc.Stream
	raw     []cuda.Stream
	buffers []alloc.Buffer
	pools   []*capture.Pool
	graphs  []graph
	// poolIndexes has the index in pools of every pool that the replay has made.
	poolIndexes map[pools.ID]int
	// resident is live from the end of the first pass, as a program's weights would be.
	resident alloc.Buffer

	passesDone    int
	pass          Pass
	next, pauseAt int
	// origin is the start time of the pass, moved later by any time that should not be measured.
	origin    time.Time
	firstHalf time.Duration
}

// withPlayer opens an allocator for f, and releases everything afterwards.
func (t *Trace) withPlayer(ctx context.Context, options Options, f func(*player) error) (err error) {
	config := options.Config
	options.UndeclaredUses = options.UndeclaredUses || t.past != nil && t.past.pyTorch
	if config.Driver == nil {
		if config.Driver, err = cuda.Load(); err != nil {
			return err
		}
	}
	p := &player{
		ctx: ctx, trace: t, options: options, meter: &meter{Driver: config.Driver},
		buffers: make([]alloc.Buffer, t.slots), pools: make([]*capture.Pool, len(t.pools)), poolIndexes: map[pools.ID]int{},
	}
	if config.Driver = p.meter; options.Busy {
		p.busy = newBusyDriver(p.meter)
		config.Driver = p.busy
	}
	if p.allocator, err = alloc.Open(config); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.close()) }()
	for range t.streams {
		if err := p.addStream(); err != nil {
			return err
		}
	}
	if options.Verify && len(p.streams) > 0 {
		p.verifier = &verifier{
			driver: p.meter.Driver, streams: p.streams, marks: make([]mark, t.slots), origins: map[graph]alloc.Stream{},
		}
		if err := p.verifier.load(); err != nil {
			return fmt.Errorf("loading the kernel that verifies: %w", err)
		}
	}
	return f(p)
}

func (p *player) addStream() error {
	var traits []alloc.StreamOption
	if p.options.UndeclaredUses {
		traits = append(traits, alloc.UndeclaredUses())
	}
	s, err := p.allocator.Stream(p.ctx, traits...)
	if err != nil {
		return err
	}
	return s.Do(func(raw cuda.Stream) error {
		p.streams, p.raw = append(p.streams, s), append(p.raw, raw)
		return nil
	})
}

func (p *player) close() error {
	// After a failure buffers are live, or stale if their capture failed. Freeing
	// them only keeps Close from reporting a leak.
	for _, b := range p.buffers {
		_ = b.Free()
	}
	_ = p.resident.Free()
	for graph := range p.graphs { // Close would not destroy the announced ones
		_ = p.destroy(graph)
	}
	var err error
	if p.verifier != nil {
		p.ctx = context.WithoutCancel(p.ctx) // its work must end before it goes
		err = errors.Join(p.syncAll(), p.verifier.unload())
	}
	for stream := range p.streams {
		p.await(stream, true)
	}
	return errors.Join(err, p.allocator.Close())
}

func (p *player) runPass() (Pass, error) {
	p.pass, p.next, p.pauseAt = Pass{Captures: make([]time.Duration, 0, p.trace.graphs)}, 0, 0
	callsBefore := p.meter.calls.Load()
	p.origin = time.Now()
	err := p.play(len(p.trace.ops))
	p.pass.Time = time.Since(p.origin)
	p.pass.SecondHalf = p.pass.Time - p.firstHalf
	stats := p.allocator.Stats()
	if err == nil {
		err = p.freeAll()
	}
	p.allocator.ResetPeaks()
	p.pass.PeakReserved, p.pass.GraphPeakReserved, p.pass.PeakHost = stats.PeakReserved, stats.GraphPeakReserved, stats.PeakSpillReserved
	p.pass.MemoryCalls = p.meter.calls.Load() - callsBefore
	p.passesDone++
	return p.pass, err
}

// play runs the operations from next up to end.
func (p *player) play(end int) error {
	for {
		if p.next >= p.pauseAt {
			if err := p.pause(); err != nil {
				return err
			}
		}
		if p.next == end {
			return nil
		}
		var err error
		if o := p.trace.ops[p.next]; o.kind.isCall() && p.verifier == nil && p.watcher == nil && p.slowest == nil {
			err = p.allocsAndFrees(min(end, p.pauseAt))
		} else {
			err = p.step(o)
		}
		if err != nil {
			if inner, located := errors.AsType[*LineError](err); located {
				inner.InHistory = p.trace.past != nil
				return inner
			}
			p.translateError(err)
			return p.trace.errorAt(p.next, err)
		}
	}
}

// step runs one operation, and times it if it is a call and calls are timed.
func (p *player) step(o op) (err error) {
	if p.slowest != nil && o.kind.isCall() {
		began := time.Since(p.origin)
		err = p.do(o)
		p.slowest.add(time.Since(p.origin) - began)
	} else {
		err = p.do(o)
	}
	if err == nil {
		p.next++
	}
	return err
}

// allocsAndFrees is the timed inner loop. It stops at any other operation.
func (p *player) allocsAndFrees(end int) (err error) {
	ops, buffers, streams, i := p.trace.ops[:end], p.buffers, p.streams, p.next
	for ; i < len(ops) && ops[i].kind.isCall(); i++ {
		if o := &ops[i]; o.kind == opAlloc {
			buffers[o.object], err = streams[o.stream].Alloc(o.size)
		} else {
			err = buffers[o.object].Free()
			buffers[o.object] = alloc.Buffer{}
		}
		if err != nil {
			break
		}
	}
	p.next = i
	return err
}

// pauseBy schedules a pause for no later than when ops operations are done. It does nothing if that point has
// passed.
func (p *player) pauseBy(ops int) {
	if ops > p.next {
		p.pauseAt = min(p.pauseAt, ops)
	}
}

func (p *player) pause() error {
	if p.next == p.trace.halfAt {
		p.firstHalf = time.Since(p.origin)
	}
	stopped := time.Now()
	defer func() { p.origin = p.origin.Add(time.Since(stopped)) }() // a pause is no part of the pass's time
	length := len(p.trace.ops)
	p.pauseAt = p.next + pauseEvery
	p.pauseBy(length)
	p.pauseBy(p.trace.halfAt)
	if w := p.watcher; w != nil {
		p.pauseBy(p.trace.peakAt)
		if p.next == p.trace.peakAt || p.next == w.at {
			p.labelLargest()
		}
		if p.next == w.at {
			p.takeSnapshot(w.moment, p.next-1)
		}
	}
	if report := p.options.Progress; report != nil {
		report(int64(p.passesDone)*int64(length)+int64(p.next), int64(p.options.Passes)*int64(length))
	}
	return context.Cause(p.ctx)
}
