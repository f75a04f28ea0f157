// Package lease is the table of an allocator's streams, and says who holds each.
//
// A CUDA stream is costly to create, and has memory cached for it, so the table keeps streams for
// reuse. A lease is one holder's exclusive use of a stream, and each lease has a new [Number]. A
// call with an old number is refused, which catches the use of a stream after its release. A stream
// that other code created can be leased too, which is called adopting it.
package lease

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Options never change for a stream, so only an idle one with the same options can
// serve a new lease.
type Options struct {
	Priority    int
	Collectives bool
	Undeclared  bool
}

// Table is the streams of one device.
type Table struct {
	device  *timeline.Device
	permits chan struct{} // one for each lease of our own streams, or nil if unbounded

	mu       sync.Mutex // guards the fields below
	lastID   snapshot.StreamID
	all      map[*Stream]struct{}
	byHandle map[cuda.Stream]*Stream // leaves out fleeting streams, and adopted streams that were released
	// idle lists our own streams that have no holder. returned lists adopted streams that were
	// released, and that their owners may have destroyed since. In both lists the most recently
	// used stream is last.
	idle, returned []*Stream
	// forgotten lists the streams most recently dropped from returned. cameBack counts how often a
	// stream in that list was adopted again.
	forgotten []Foreign
	cameBack  int
}

// NewTable returns an empty table. most bounds how many of its own streams can be leased at once,
// and 0 means no bound.
func NewTable(device *timeline.Device, most int) *Table {
	t := &Table{device: device, all: map[*Stream]struct{}{}, byHandle: map[cuda.Stream]*Stream{}}
	if most > 0 {
		t.permits = make(chan struct{}, most)
	}
	return t
}

// Acquire waits for a permit to lease one of our own streams, unless ctx or open ends first.
//
// It returns the most recently used idle stream with the same options, since that stream's cache is the
// likeliest to be full. If idle is nil, the caller must Create a stream or Forfeit the permit. Before that
// it must Remove surplus, if not nil, which is an idle stream that makes way for the new one.
func (t *Table) Acquire(ctx, open context.Context, options Options) (idle, surplus *Stream, err error) {
	if t.permits != nil {
		select {
		case t.permits <- struct{}{}:
		case <-ctx.Done():
			return nil, nil, context.Cause(ctx)
		case <-open.Done():
			return nil, nil, context.Cause(open)
		case <-t.device.Failed:
			return nil, nil, t.device.Failure()
		}
	}
	options = t.normalize(options)
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, s := range slices.Backward(t.idle) {
		if s.options == options {
			t.idle = slices.Delete(t.idle, i, i+1)
			return s, nil, nil
		}
	}
	if t.permits != nil && len(t.idle) > 0 && len(t.idle)+len(t.permits) > cap(t.permits) {
		surplus, t.idle = t.idle[0], t.idle[1:]
	}
	return nil, surplus, nil
}

func (t *Table) normalize(options Options) Options {
	options.Priority = min(max(options.Priority, t.device.GreatestPriority), t.device.LeastPriority)
	return options
}

// Forfeit returns the permit that Acquire took.
func (t *Table) Forfeit() {
	if t.permits != nil {
		<-t.permits
	}
}

// Create creates a CUDA stream, and initializes s, which must be zero, as its entry in the table.
func (t *Table) Create(s *Stream, options Options) error {
	d := t.device
	s.options, s.ours = t.normalize(options), true
	raw, err := timeline.Call(d, func() (cuda.Stream, error) {
		return d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, s.options.Priority)
	})
	if err != nil {
		return fmt.Errorf("gpumem: create a stream: %w", err)
	}
	if !t.add(s, raw) {
		d.Undo(func() error { return d.Driver.StreamDestroy(raw) })
		return fmt.Errorf("%w: an adopted stream was destroyed before its release", fault.ErrBusy)
	}
	return nil
}

// add enters s in the table, unless its handle is there already.
func (t *Table) add(s *Stream, raw cuda.Stream) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !s.foreign.fleeting { // the driver may reuse a fleeting stream's handle at any time
		if t.byHandle[raw] != nil {
			return false
		}
		t.byHandle[raw] = s
	}
	t.lastID++
	s.table, s.device = t, t.device
	s.Line = t.device.NewTimeline(t.lastID, raw, timeline.Traits{
		Collectives: s.options.Collectives, Undeclared: s.options.Undeclared,
		Exposed: s.foreign.exposed, Adopted: !s.ours, Fleeting: s.foreign.fleeting,
	})
	s.Line.CountSuspicionIn(&s.state)
	s.state.Store(oneLease)
	if s.foreign.exposed {
		s.Slow(1)
	}
	t.all[s] = struct{}{}
	return true
}

func (t *Table) putIdle(s *Stream) {
	t.mu.Lock()
	t.idle = append(t.idle, s)
	t.mu.Unlock()
	t.Forfeit()
}

// Remove forgets a stream that has no holder, so that a new stream may have the same handle. It
// destroys the stream if the stream is ours.
func (t *Table) Remove(s *Stream) {
	t.mu.Lock()
	delete(t.all, s)
	if s.ours {
		delete(t.byHandle, s.Line.Raw)
	}
	t.mu.Unlock()
	t.device.Retire(s.Line)
	if s.ours {
		t.destroy(s)
	}
}

func (t *Table) destroy(s *Stream) {
	t.device.Undo(func() error { return t.device.Driver.StreamDestroy(s.Line.Raw) })
}

// Capturing asks the driver which leased streams are in a capture, and returns their handles,
// sorted. A stream for which the query fails counts as capturing.
func (t *Table) Capturing() (handles []cuda.Stream) {
	t.mu.Lock()
	known := slices.Collect(maps.Keys(t.all))
	t.mu.Unlock()
	for _, s := range known {
		_ = s.While(s.Current(), func() error { // the stream may be destroyed once its lease ends
			if s.held.Load() && s.Line.Raw != cuda.StreamLegacy {
				if capturing, err := s.Line.Capturing(); capturing || err != nil {
					handles = append(handles, s.Line.Raw)
				}
			}
			return nil
		})
	}
	slices.Sort(handles)
	return slices.Compact(handles)
}

// Count returns the number of streams, and how many of them are leased.
func (t *Table) Count() (all, leased int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byHandle), len(t.byHandle) - len(t.idle)
}

// Close empties the table, and destroys the streams that are ours.
func (t *Table) Close() {
	t.mu.Lock()
	all := t.all
	t.all, t.byHandle, t.idle, t.returned = nil, nil, nil, nil
	t.mu.Unlock()
	for s := range all {
		if s.ours {
			t.destroy(s)
		}
	}
}
