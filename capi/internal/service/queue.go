//go:build linux

package service

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// Queue holds the addresses that C has freed without entering Go, which costs more
// than the free itself. It lies in C's memory, and table.c has the other side.
// The zero Queue is closed.
type Queue struct {
	// State is the number of addresses times queueOne, plus the two flags.
	State     atomic.Uint64
	Addresses [64]cuda.DevicePtr
}

const (
	queueLocked = 1
	queueOpen   = 2
	queueOne    = 4
)

func (q *Queue) waiting() bool { return q.State.Load() >= queueOne }
func (q *Queue) open() bool    { return q.State.Load()&queueOpen != 0 }

// unlocked returns the state once C is not adding an address, which takes one store.
func (q *Queue) unlocked() uint64 {
	for {
		if state := q.State.Load(); state&queueLocked == 0 {
			return state
		}
		runtime.Gosched()
	}
}

// A backlog is what callers have left for a device's next call.
type backlog struct {
	// behind is set until all of jobs are done.
	behind atomic.Bool
	jobsMu sync.Mutex // a leaf, since the driver's own threads take it
	jobs   []func() error
	// catchingUp is held while they run, and comes before the device's lock.
	catchingUp sync.Mutex
}

func (b *backlog) later(job func() error) {
	b.jobsMu.Lock()
	defer b.jobsMu.Unlock()
	b.jobs = append(b.jobs, job)
	b.behind.Store(true)
}

// catchUp does what callers have left for later, and reports whether there was anything.
func (d *device) catchUp() (did bool) {
	s := d.service
	if did = s.queue.waiting(); did {
		s.draining.Lock()
		s.drain()
		s.draining.Unlock()
	}
	if !d.behind.Load() {
		return did
	}
	d.catchingUp.Lock()
	defer d.catchingUp.Unlock()
	for {
		d.jobsMu.Lock()
		jobs := d.jobs
		d.jobs = nil
		d.behind.Store(len(jobs) > 0)
		d.jobsMu.Unlock()
		if len(jobs) == 0 {
			return true
		}
		for _, job := range jobs {
			report(job())
		}
	}
}

// catchUpWithPeers is catchUp for a call that wants memory, which a peer's finished graph may hold.
func (d *device) catchUpWithPeers() (did bool) {
	for other := range d.service.inUse {
		if other == d || other.heap.Device.Reaches(d.heap.Device) {
			did = other.catchUp() || did
		}
	}
	return did
}

// withRetry calls f, and again if it lacked memory that others have freed meanwhile.
func (d *device) withRetry(f func() error) error {
	err := f()
	if errors.Is(err, alloc.ErrOutOfMemory) && d.catchUpWithPeers() {
		return f()
	}
	return err
}

// drain empties the queue. A free that would have to wait goes to its device's backlog. C only
// appends, so it need not be locked out meanwhile. The caller holds draining.
func (s *Service) drain() {
	for done := uint64(0); !s.leftQueue; {
		state := s.queue.unlocked()
		for ; done < state/queueOne; done++ {
			p := s.queue.Addresses[done]
			if s.finder.FreeFast(p, arena.Freeing{OnlyExternal: true, AtOnce: true}) {
				continue
			}
			if c := s.finder.Near(p); c == nil {
				report(errNoBuffer(p))
			} else {
				s.deviceOf(c).later(func() error { return s.free(p, 0) })
			}
		}
		if s.queue.State.CompareAndSwap(state, state&queueOpen) {
			return
		}
	}
}

// mayQueue reports whether the time of a free makes no difference. It does for a capture, for a
// history, for a buffer that other streams must be done with, and for a Go program, whose own
// calls would not drain the queue.
func (s *Service) mayQueue() bool {
	if s.driver == nil || s.closed.Load() || s.captures.Load() > 0 || s.history.Load() > 0 {
		return false
	}
	for d := range s.inUse {
		if d.heap.Externals().AnyMultiStream() {
			return false
		}
	}
	return true
}

// updateQueue opens or closes the queue after a change to what mayQueue reports.
func (s *Service) updateQueue() {
	s.draining.Lock()
	defer s.draining.Unlock()
	for !s.leftQueue && s.mayQueue() != s.queue.open() { // asked again after each change, for callers that take no lock
		if state := s.queue.unlocked(); s.queue.State.CompareAndSwap(state, state^queueOpen) {
			s.drain()
		}
	}
}

// leaveQueue closes and empties the queue for a service that has closed, and never touches it again.
func (s *Service) leaveQueue() {
	s.updateQueue()
	s.draining.Lock()
	defer s.draining.Unlock()
	s.leftQueue = true
}

// reopenQueue is updateQueue after a change that can only open it.
func (s *Service) reopenQueue() {
	if !s.queue.open() && s.mayQueue() {
		s.updateQueue()
	}
}
