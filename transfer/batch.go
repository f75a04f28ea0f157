package transfer

import (
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/heap"
)

// Span is one copy of a [Group]: Size bytes, from offset Src to offset Dst.
type Span struct{ Dst, Src, Size int64 }

// Group is the copies of a batch that go from one buffer to one other. The zero
// Group copies nothing.
type Group struct {
	dst, src heap.Buffer
	spans    []Span
	whole    bool
	route    route
	ready    bool
	refusal  error // why dst cannot be written
}

// A route says which of a copy's sides are host memory, with a bit for each.
type route uint8

const (
	withinDevice route = iota
	toHost
	fromHost
	withinHost
)

// Parts describes copies within the bounds of dst and src, which may be the same
// buffer. It keeps spans, which [Batch] reads and does not change.
func Parts[D, S Memory](dst D, src S, spans []Span) Group {
	to, dstOnHost := memoryOf(dst)
	from, srcOnHost := memoryOf(src)
	g := Group{dst: to, src: from, spans: spans, refusal: writable(dst)}
	if dstOnHost {
		g.route |= toHost
	}
	if srcOnHost {
		g.route |= fromHost
	}
	return g
}

// Whole describes one copy of src to dst, which have the same size.
func Whole[D, S Memory](dst D, src S) Group {
	g := Parts(dst, src, nil)
	g.whole = true
	return g
}

// SourceReady returns g with a promise: its source holds the right bytes already,
// and no queued work writes them. The driver may then read them out of turn.
func (g Group) SourceReady() Group {
	g.ready = true
	return g
}

// Method is a way to run a batch. All give the same bytes.
type Method int

const (
	// Auto chooses the fastest way for each copy.
	Auto Method = iota
	// Kernel gives every copy to our own kernel, which takes a few multiprocessors
	// from other kernels while it runs.
	Kernel
	// DriverBatch never runs our kernel. It is one cuMemcpyBatchAsync, or Singles
	// where the driver has none to offer: before 12.8, in a capture, and on the
	// legacy stream.
	DriverBatch
	// Singles is one cuMemcpyAsync for each copy.
	Singles
)

func (m Method) String() string {
	if m < Auto || m > Singles {
		return fmt.Sprintf("Method(%d)", int(m))
	}
	return [...]string{"Auto", "Kernel", "DriverBatch", "Singles"}[m]
}

// Batch queues many copies at once, in the fastest way. They have no order among
// themselves, so if a destination overlaps another or a source, the error is
// [ErrOverlap]. After that error, or one about a buffer or its bounds, nothing has
// been copied. A copy that continues the one before it, on both sides, is merged
// with it.
func Batch(s alloc.Stream, groups ...Group) (alloc.Event, error) { return Auto.Batch(s, groups...) }

// Batch is the function [Batch], run by a chosen method.
func (m Method) Batch(s alloc.Stream, groups ...Group) (alloc.Event, error) {
	if err := m.queue(s, groups...); err != nil {
		return alloc.Event{}, err
	}
	return s.Record()
}

func (m Method) queue(s alloc.Stream, groups ...Group) error {
	if m < Auto || m > Singles {
		return fmt.Errorf("%w: %v", alloc.ErrInvalid, m)
	}
	capturing, err := s.Capturing()
	if err != nil {
		return err
	}
	for i := range groups {
		if groups[i].refusal != nil {
			return groups[i].refusal
		}
	}
	p := newPlan(groups)
	defer p.release()
	if err := p.make(s); err != nil {
		return err
	}
	if err := p.run(s, m, capturing); err != nil {
		return fmt.Errorf("gpumem: copy: %w", err)
	}
	return nil
}
