// Package transfer copies and fills device buffers, pinned buffers and Go slices.
//
// Every call takes views, checks its bounds before it moves a byte, and notes its
// use of both sides, so a buffer can be freed as soon as the call returns. Work is
// queued on a stream, and the [alloc.Event] that comes back can be polled, waited
// for or dropped. Only [Download] always waits.
//
// [Copy], [Fill] and [Batch] can be captured. [Upload] and [Download] cannot.
package transfer

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/pinned"
)

// The errors of this package. Each also matches one of package alloc.
var (
	// ErrOverlap is a destination that overlaps another, or a source, of the same
	// call. It matches [alloc.ErrInvalid].
	ErrOverlap = fmt.Errorf("%w: copies overlap", alloc.ErrInvalid)
	// ErrSliceInCapture is a Go slice on a capturing stream. It matches
	// [alloc.ErrCapturing].
	ErrSliceInCapture = fmt.Errorf("%w: a graph cannot reach a Go slice at each launch; use Copy with a pinned buffer from AllocPinned", alloc.ErrCapturing)
)

// Memory is a device buffer or a pinned one.
type Memory interface {
	alloc.Buffer | alloc.Pinned
	Size() int64
}

// memoryOf returns m as the allocator sees it, and whether it is on the host.
func memoryOf[M Memory](m M) (_ heap.Buffer, onHost bool) {
	if host, ok := any(m).(alloc.Pinned); ok {
		return pinned.Buffer(host).Memory(), true
	}
	return heap.Buffer(any(m).(alloc.Buffer)), false
}

var errReadOnly = fmt.Errorf("%w: the destination was pinned as read-only", alloc.ErrInvalid)

// writable refuses memory that the device may only read.
func writable[M Memory](m M) error {
	if host, ok := any(m).(alloc.Pinned); ok && pinned.Buffer(host).ReadOnly() {
		return errReadOnly
	}
	return nil
}

func sameSize(dst, src int64) error {
	if dst != src {
		return fmt.Errorf("%w: the destination has %d bytes and the source %d; slice the longer", alloc.ErrBounds, dst, src)
	}
	return nil
}

// Copy queues a copy of src to dst, which have the same size and do not overlap.
func Copy[D, S Memory](s alloc.Stream, dst D, src S) (alloc.Event, error) {
	return Batch(s, Whole(dst, src))
}

// CopyPeer is Copy between two allocators, usually of different devices. Each
// buffer comes with a stream of its own allocator, and the copy takes its place in
// the order of both. The devices need not be peers, but it is faster if they are.
// Neither stream may be capturing.
func CopyPeer(to alloc.Stream, dst alloc.Buffer, from alloc.Stream, src alloc.Buffer) (alloc.Event, error) {
	refusal := fmt.Errorf("%w: copy between two allocators", alloc.ErrCapturing)
	if err := cmp.Or(running(to, refusal), running(from, refusal), sameSize(dst.Size(), src.Size())); err != nil {
		return alloc.Event{}, err
	}
	size := src.Size()
	target, dstErr := dst.On(to)
	source, srcErr := src.On(from)
	if err := cmp.Or(dstErr, srcErr); err != nil {
		return alloc.Event{}, err
	}
	if target < source.Add(size) && source < target.Add(size) {
		return alloc.Event{}, fmt.Errorf("%w: the destination is over the source", ErrOverlap)
	}
	ready, err := from.Record()
	if err == nil {
		err = to.Wait(ready)
	}
	a := to.Allocator()
	if err == nil && size > 0 {
		err = to.Do(func(raw cuda.Stream) error {
			return a.Driver().MemcpyPeerAsync(target, a.Context(), source, from.Allocator().Context(), size, raw)
		})
	}
	if err != nil {
		return alloc.Event{}, fmt.Errorf("gpumem: copy between devices: %w", err)
	}
	// The source's allocator knows only its own streams, so from stands in for the copy.
	done, err := to.Record()
	if err == nil {
		err = from.Wait(done)
	}
	if err != nil {
		// Nothing else would keep the source from being reused too soon.
		return alloc.Event{}, errors.Join(err, to.Do(a.Driver().StreamSynchronize))
	}
	return done, nil
}

// running returns refusal if s is capturing, and an error if its lease has ended.
func running(s alloc.Stream, refusal error) error {
	capturing, err := s.Capturing()
	if capturing {
		return refusal
	}
	return err
}
