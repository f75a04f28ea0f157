package heap

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/snapshot"
)

// Stream is one lease of a stream.
type Stream struct {
	state *stream
	lease uint64
}

// A stream outlives its leases, and its caches with it.
type stream struct {
	heap  *Heap
	cache *cache // the default pool's
	// fast is the current lease if its calls may take their fast paths, else 0.
	fast  atomic.Uint64
	lease atomic.Uint64 // the current lease, or the next one while idle
	line  *streams.Timeline
	class StreamOptions
	ours  bool

	part      atomic.Pointer[part]  // set while it is known to be in one of our captures
	announced atomic.Pointer[Graph] // set while other code may capture it
	scope     atomic.Pointer[Scope]
	recent    [64]atomic.Pointer[cache] // of named pools, by pool ID

	mu     sync.Mutex          // makes a release happen once; taken before the heap's lock
	caches map[*cache]struct{} // its eager ones, guarded by the heap's lock
}

// quiet reports whether the lease is current and nothing calls for a slow path.
func (s Stream) quiet() bool {
	st := s.state
	return st != nil && st.fast.Load() == s.lease && st.heap.device.Alerts.Load() == 0
}

// Check returns an error unless the lease is current.
func (s Stream) Check() error {
	if s.state == nil {
		return fault.ErrReleased
	}
	if s.state.heap.device.Alerts.Load() != 0 {
		if err := s.state.heap.Err(); err != nil {
			return err
		}
	}
	if s.state.lease.Load() != s.lease {
		return fault.ErrReleased
	}
	return nil
}

// setScope changes the scope of the current lease, and allows or forbids its
// fast paths to match.
func (s Stream) setScope(scope *Scope) {
	st := s.state
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.lease.Load() != s.lease {
		return
	}
	st.scope.Store(scope)
	if scope == nil && !st.line.Exposed {
		st.fast.Store(s.lease)
	} else {
		st.fast.Store(0)
	}
}

// route checks the lease, and returns the stream's part in a capture or nil.
func (s Stream) route() (*part, error) {
	if err := s.Check(); err != nil {
		return nil, err
	}
	st := s.state
	if p := st.part.Load(); p != nil || !st.line.MayBeCapturing() {
		return p, nil
	}
	if capturing, err := st.line.Capturing(); !capturing {
		return nil, err
	}
	return st.heap.discover(st)
}

// running returns an error unless the lease is current and the stream is not capturing.
func (s Stream) running(what string) error {
	p, err := s.route()
	if p != nil {
		return fmt.Errorf("%w: %s", fault.ErrCapturing, what)
	}
	return err
}

// Heap returns the stream's heap, or nil for the zero Stream.
func (s Stream) Heap() *Heap {
	if s.state == nil {
		return nil
	}
	return s.state.heap
}

// ID returns the stream's ID, or NoStream for the zero Stream.
func (s Stream) ID() snapshot.StreamID {
	if s.state == nil {
		return snapshot.NoStream
	}
	return s.state.line.ID
}

// Capturing reports whether work queued on the stream now goes into a graph.
func (s Stream) Capturing() (bool, error) {
	p, err := s.route()
	return p != nil, err
}

// Do runs f on a thread that is set up for driver calls.
func (s Stream) Do(f func(cuda.Stream) error) error {
	if err := cmp.Or(s.Check(), Require("the function", f != nil)); err != nil {
		return err
	}
	return s.state.heap.device.Do(func() error { return f(s.state.line.Raw) })
}

// Sync waits for the stream's work.
func (s Stream) Sync(ctx context.Context) error {
	if err := cmp.Or(checkContext(ctx), s.running("wait for a stream")); err != nil {
		return err
	}
	if err := s.state.line.Now().Wait(ctx); err != nil {
		return err
	}
	s.state.heap.logEvent(snapshot.Event{Action: snapshot.Sync, Stream: s.ID()})
	return nil
}
