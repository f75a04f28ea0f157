//go:build linux

package service

import (
	"runtime"
	"sync/atomic"

	"github.com/gpumem/gpumem/cuda"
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

// lock returns the state. C holds the lock only to store one address.
func (q *Queue) lock() uint64 {
	for {
		if state := q.State.Load() &^ queueLocked; q.State.CompareAndSwap(state, state|queueLocked) {
			return state
		}
		runtime.Gosched()
	}
}

// drain frees what is queued. Meanwhile C finds the queue locked, and enters Go.
func (s *Service) drain() {
	state := s.queue.lock()
	defer s.queue.State.Store(state & queueOpen)
	for _, p := range s.queue.Addresses[:state/queueOne] {
		report(s.free(p, 0))
	}
}

// updateQueue opens the queue only while the time of a free makes no difference.
// It does for a capture, for a history, for a buffer that other streams must be
// done with, and for a Go program, whose own calls would not drain the queue.
func (s *Service) updateQueue() {
	open := s.driver != nil && !s.closed && s.captures == 0 && s.history == 0 && s.multiStream == 0
	if open == (s.queue.State.Load()&queueOpen != 0) {
		return
	}
	s.queue.State.Store(s.queue.lock() ^ queueOpen)
	if !open {
		s.drain()
	}
}
