package heap

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/scope"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// Stream is one lease of a stream.
type Stream struct {
	state *streamState
	lease lease.Number
}

// A streamState is an entry of the table of streams, with the stream's caches.
type streamState struct {
	cache *Cache // the default pool's
	lease.Stream
	heap   *Heap
	scopes scope.Stack[Buffer]
	loan   atomic.Pointer[Loan]
	recent [64]atomic.Pointer[Cache] // of named pools, by pool ID
	caches map[cacheKey]*Cache       // guarded by the heap's lock
}

type cacheKey struct {
	pool    *Pool
	backing Backing
}

// stateOf returns the heap's record of an entry of the table.
func (h *Heap) stateOf(entry *lease.Stream) *streamState {
	s, _ := h.streams.Load(entry)
	return s.(*streamState)
}

// recentOf returns the slot in which the stream remembers its cache of a pool. Pools can share
// a slot, so the caller must check the cache's pool.
func (s *streamState) recentOf(p *Pool) *atomic.Pointer[Cache] {
	return &s.recent[uint64(p.account.Pool)%uint64(len(s.recent))]
}

// cacheOf returns the stream's cache for eager work from a pool.
func (s *streamState) cacheOf(p *Pool, plain bool) (c *Cache, err error) {
	key, recent := cacheKey{p, p.backing(plain)}, s.recentOf(p)
	if c := recent.Load(); c != nil && c.Pool == p && c.backing == key.backing {
		return c, nil
	}
	err = s.heap.Exclusive(func(st *State) error {
		switch {
		case p.dead:
			return fault.ErrClosed
		case s.Line.Retired():
			return fault.ErrReleased
		case s.caches[key] == nil:
			s.addCache(st, key)
		}
		c = s.caches[key]
		recent.Store(c)
		return nil
	})
	return c, err
}

// CacheOn returns a stream's cache for eager work from the pool.
func (p *Pool) CacheOn(stream *lease.Stream, plain bool) (*Cache, error) {
	return p.heap.stateOf(stream).cacheOf(p, plain)
}

func (s *streamState) addCache(st *State, key cacheKey) *Cache {
	c := st.addCache(key.pool, key.pool.Role, key.backing, s.Line)
	c.direct, s.caches[key] = s, c
	return c
}

func (s *streamState) forget(c *Cache) {
	delete(s.caches, cacheKey{c.Pool, c.backing})
	s.recentOf(c.Pool).CompareAndSwap(c, nil)
}

// Lease returns a stream of ours that has no other holder.
func (h *Heap) Lease(ctx context.Context, options lease.Options) (Stream, error) {
	if err := fault.RequireContext(ctx); err != nil {
		return Stream{}, err
	}
	if err := cmp.Or(context.Cause(ctx), h.Err()); err != nil {
		return Stream{}, err
	}
	idle, surplus, err := h.Leases.Acquire(ctx, h.open, options)
	switch {
	case err != nil:
		return Stream{}, err
	case idle != nil:
		return Stream{h.stateOf(idle), idle.Begin()}, nil
	}
	h.retire(surplus)
	s, err := h.addStream(func(s *lease.Stream) error { return h.Leases.Create(s, options) })
	if err != nil {
		h.Leases.Forfeit()
	}
	return s, err
}

// Adopt leases a stream that other code owns.
func (h *Heap) Adopt(raw cuda.Stream, options lease.Options, neverCaptured bool) (Stream, error) {
	if err := h.Err(); err != nil {
		return Stream{}, err
	}
	foreign, err := h.Leases.Identify(raw, options, !neverCaptured)
	if err != nil {
		return Stream{}, err
	}
	if again := h.Leases.Readopt(foreign); again != nil {
		return Stream{h.stateOf(again), again.Begin()}, nil
	}
	return h.addStream(func(s *lease.Stream) error { return h.Leases.Adopt(s, foreign) })
}

// AdoptFleeting leases a stream that its owner may destroy at any time: see [lease.Fleeting].
func (h *Heap) AdoptFleeting(raw cuda.Stream, options lease.Options) (Stream, error) {
	return h.addStream(func(s *lease.Stream) error { return h.Leases.Adopt(s, lease.Fleeting(raw, options)) })
}

// addStream calls enter to put a new stream in the table, and leases that stream.
func (h *Heap) addStream(enter func(*lease.Stream) error) (leased Stream, err error) {
	s := &streamState{heap: h, caches: map[cacheKey]*Cache{}}
	err = h.Exclusive(func(st *State) error {
		if err := enter(&s.Stream); err != nil {
			return err
		}
		s.cache = s.addCache(st, cacheKey{st.defaultPool, st.defaultPool.backing(false)})
		h.streams.Store(&s.Stream, s)
		leased = Stream{s, s.Begin()}
		return nil
	})
	return leased, err
}

// Release ends the lease. The stream's work goes on.
func (s Stream) Release() error {
	if err := s.Check(); err != nil {
		return err
	}
	surplus, err := s.state.End(s.lease)
	s.state.heap.retire(surplus)
	return err
}

// retire forgets a stream that the table no longer needs. surplus may be nil. The stream's
// caches are removed once their buffers have been freed.
func (h *Heap) retire(surplus *lease.Stream) {
	if surplus == nil {
		return
	}
	_ = h.Exclusive(func(st *State) error { // if the heap is closed, Close sees to the stream
		h.Leases.Remove(surplus)
		caches := slices.Collect(maps.Values(h.stateOf(surplus).caches))
		h.streams.Delete(surplus)
		for _, c := range caches {
			st.Retire(c, nil)
		}
		st.Sweep()
		if surplus.Line.Fleeting {
			st.noteAbandoned(caches)
		}
		return nil
	})
}

// AllWork returns fences after all the work so far that may touch the heap's memory.
func (h *Heap) AllWork() timeline.Fences {
	if whole := h.Device.UnseenWork(); whole.Line != nil {
		return timeline.Fences{whole}
	}
	return append(h.Device.Fences(), h.peersWork()...)
}

// NotePeersGraph says that a graph of another device uses the heap's memory.
func (h *Heap) NotePeersGraph() { h.peersGraph.Store(true) }

// peersWork returns a fence that follows the launches of other devices' graphs, if any has
// used the heap's memory. We do not see those launches, so the fence is for the whole device.
func (h *Heap) peersWork() (fences timeline.Fences) {
	if h.peersGraph.Load() {
		fences.Add(h.Device.Whole().Now())
	}
	return fences
}

// fast reports whether the lease is current and nothing calls for a slow path.
func (s Stream) fast() bool { return s.state != nil && s.state.Fast(s.lease) }

// Check returns an error unless the lease is current.
func (s Stream) Check() error {
	if s.state == nil {
		return fault.ErrReleased
	}
	if h := s.state.heap; !h.Device.Calm() {
		if err := h.Err(); err != nil {
			return err
		}
	}
	if s.state.Current() != s.lease {
		return fault.ErrReleased
	}
	return nil
}

// Route checks the lease, and returns the stream's part in a capture or nil.
func (s Stream) Route() (Part, error) {
	if err := s.Check(); err != nil {
		return nil, err
	}
	return s.state.route()
}

// Running returns an error unless the lease is current and the stream is not capturing. what
// names the refused action in the error.
func (s Stream) Running(what string) error {
	part, err := s.Route()
	if part != nil {
		return fmt.Errorf("%w: %s", fault.ErrCapturing, what)
	}
	return err
}

// While runs f if the lease is current, and keeps the lease from ending until f returns.
func (s Stream) While(f func() error) error { return s.state.While(s.lease, f) }

// Entry returns the table's entry for the stream, which must not be the zero Stream.
func (s Stream) Entry() *lease.Stream { return &s.state.Stream }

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
	return s.state.Line.ID
}

// Do runs f on a thread that is set up for driver calls.
func (s Stream) Do(f func(cuda.Stream) error) error {
	if err := cmp.Or(s.Check(), fault.Require("the function", f != nil)); err != nil {
		return err
	}
	h, line := s.state.heap, s.state.Line
	s.state.Slow(1) // f may begin a capture, which only the driver can tell us
	defer s.state.Slow(-1)
	line.Lend()
	defer line.TakeBack()
	if err := h.Admit(); err != nil {
		return err
	}
	defer s.state.readNodes()
	return h.Device.Do(func() error { return f(line.Raw) })
}

// Sync waits for the stream's work.
func (s Stream) Sync(ctx context.Context) error {
	if err := cmp.Or(fault.RequireContext(ctx), s.Running("wait for a stream")); err != nil {
		return err
	}
	if err := s.state.Line.Now().Wait(ctx); err != nil {
		return err
	}
	h := s.state.heap
	h.Events.Add(snapshot.Event{Action: snapshot.Sync, Stream: s.ID()})
	if h.plainToKeep.Load() == 0 {
		return nil
	}
	return h.Exclusive(func(st *State) error { // this may be the only time that all streams are idle
		st.shedOutgrown()
		return nil
	})
}

// Scope runs f, and then frees what was allocated on s meanwhile and not kept.
func (s Stream) Scope(f func(*scope.Scope[Buffer]) error) error {
	if err := s.Check(); err != nil {
		return err
	}
	s.state.Slow(1) // the fast path does not add buffers to scopes
	defer s.state.Slow(-1)
	return s.state.scopes.Run(s.lease, f)
}
