package heap

import (
	"context"

	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Owner is the allocator that a heap is a part of.
type Owner interface {
	// Explain makes the error for a request that has failed for lack of memory. No lock is held.
	Explain(Failure) error
}

// Captures is all that the heap knows of graph captures. Except for the last two, its methods
// are called only while a capture may be open.
type Captures interface {
	// Route returns the stream's part in an open capture, or nil if the stream's work runs on the device.
	Route(*lease.Stream) (Part, error)
	// Allocated is told of each new buffer that is not a capture's own, before the buffer is
	// returned to the user.
	Allocated(Buffer)
	// Freeing is told that a buffer is about to be freed, so that a capture can hold
	// it. It must not wait for the heap's lock.
	Freeing(Buffer)
	// MayLetGo reports whether an open capture has held a freed buffer provisionally.
	MayLetGo() bool
	// LaunchesOver returns fences that follow all launches so far of the graphs that hold a block.
	LaunchesOver(*State, Block) timeline.Fences
	// CheckIdle fails if a capture or a launch is in progress.
	CheckIdle(*State) error
}

// Part is one stream's share of an open capture.
type Part interface {
	// Cache returns the cache that serves the stream's allocations in the capture.
	Cache(plain bool) (*Cache, error)
	// Use notes that the stream's captured work uses a buffer.
	Use(Buffer) error
	// ReadNodes lets go of the freed buffers whose addresses appear in none of the capture's
	// nodes. Only the goroutine that adds those nodes may call it.
	ReadNodes()
	// Context ends the capture's waits for memory. It may be nil.
	Context() context.Context
}

// A Loan serves a stream's allocations, in place of the default pool, while the stream runs lent work.
type Loan interface {
	// Cache returns the cache to allocate from.
	Cache(plain bool) *Cache
	// Allocated is told of each new buffer. If it fails, it has freed the buffer.
	Allocated(Buffer) error
}

// BeginLoan sends the stream's allocations to a loan, and keeps its lease from ending.
func (s Stream) BeginLoan(loan *Loan) error {
	return s.state.While(s.lease, func() error {
		if !s.state.loan.CompareAndSwap(nil, loan) {
			return lease.ErrLent
		}
		s.state.SetLent(true)
		return nil
	})
}

// Loan returns the loan that serves the stream, or nil.
func (s Stream) Loan() Loan {
	if open := s.state.loan.Load(); open != nil {
		return *open
	}
	return nil
}

// EndLoan undoes BeginLoan.
func (s Stream) EndLoan() {
	_ = s.state.While(s.lease, func() error { // the lease cannot have ended
		s.state.loan.Store(nil)
		s.state.SetLent(false)
		return nil
	})
}

// route returns the stream's part in a capture, or nil.
func (s *streamState) route() (Part, error) {
	if !s.Line.MayBeCapturing() {
		return nil, nil
	}
	part, err := s.heap.Captures.Route(&s.Stream)
	if part == nil && err == nil && s.Line.Suspect() {
		s.Line.Recheck()
	}
	return part, err
}

// readNodes lets the stream's capture, if it has one, read the nodes that a call of Do has added.
func (s *streamState) readNodes() {
	if !s.heap.Device.Capturing() {
		return
	}
	if part, _ := s.heap.Captures.Route(&s.Stream); part != nil { // the next call reports an error
		part.ReadNodes()
	}
}
