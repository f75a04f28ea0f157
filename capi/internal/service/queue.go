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

// unlocked returns the state once C is not adding an address, which takes one store.
func (q *Queue) unlocked() uint64 {
	for {
		if state := q.State.Load(); state&queueLocked == 0 {
			return state
		}
		runtime.Gosched()
	}
}

// drain frees what is queued. C only appends, so it need not be locked out meanwhile.
func (s *Service) drain() {
	for done := uint64(0); ; {
		state := s.queue.unlocked()
		for ; done < state/queueOne; done++ {
			report(s.free(s.queue.Addresses[done], 0))
		}
		if s.queue.State.CompareAndSwap(state, state&queueOpen) {
			return
		}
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
	for {
		if state := s.queue.unlocked(); s.queue.State.CompareAndSwap(state, state^queueOpen) {
			break
		}
	}
	s.drain()
}
