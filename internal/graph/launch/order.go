// Package launch puts the launches of a pool's graphs in one order, since they share
// scratch: on the host with a [Turn], and on the device with an [Order].
package launch

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Order is the order of one pool's launches on the device.
type Order struct {
	read timeline.Fences // after the readers that no launch follows yet; guarded by the pool's turn

	mu      sync.Mutex // a leaf; guards the fields below, and those of each Member
	tried   uint64     // counts launches, also those that could not be ordered
	begun   uint64     // the number of the latest that could
	latest  timeline.Fence
	readers []*timeline.Timeline // streams that have used a transient output since then
}

// A Member is one graph in an order. It is the [arena.Guard] of the graph's transient outputs.
type Member struct {
	Order *Order

	last    timeline.Fence // after its latest launch
	validAt uint64         // its outputs are valid while this is the order's latest launch
}

var errStale = fmt.Errorf("%w: its pool has had another launch or lent work since; launch its own graph again first", fault.ErrTransient)

// Join is called when the graph's capture ends. Earlier launches did not overwrite its
// outputs, so their addresses can be taken before its first.
func (m *Member) Join() {
	m.Order.mu.Lock()
	defer m.Order.mu.Unlock()
	m.validAt = m.Order.begun
}

// Admit lets a stream use a transient output, unless another graph has overwritten it.
// The next launch will, so it must wait for the stream either way.
func (m *Member) Admit(reader *timeline.Timeline) error {
	o := m.Order
	o.mu.Lock()
	defer o.mu.Unlock()
	if !slices.Contains(o.readers, reader) {
		o.readers = append(slices.DeleteFunc(o.readers, (*timeline.Timeline).Gone), reader)
	}
	if m.validAt != o.begun {
		return errStale
	}
	return nil
}

// Begin makes line wait for the pool's previous launch and for the readers of its
// outputs. On the stream of that launch this usually takes no driver call. The caller
// has the pool's turn.
func (m *Member) Begin(line *timeline.Timeline) error {
	o := m.Order
	o.mu.Lock()
	latest := o.latest
	for _, reader := range o.readers {
		o.read.Add(reader.Now())
	}
	o.readers = slices.Delete(o.readers, 0, len(o.readers))
	begun, validAt := o.begun, m.validAt
	o.tried++
	o.begun, m.validAt = o.tried, o.tried
	o.mu.Unlock()
	if err := cmp.Or(latest.Order(line), o.read.Order(line)); err != nil {
		o.mu.Lock() // nothing will be overwritten after all
		defer o.mu.Unlock()
		o.begun, m.validAt = begun, validAt
		return err
	}
	o.read = o.read[:0]
	return nil
}

// Queued notes that all of the launch that has been queued so far is before a fence.
func (m *Member) Queued(fence timeline.Fence) {
	m.Order.mu.Lock()
	defer m.Order.mu.Unlock()
	m.Order.latest, m.last = fence, fence
}

// QueuedOn is Queued for all of line's work so far.
func (m *Member) QueuedOn(line *timeline.Timeline) {
	fence := line.Now()
	// Otherwise the event is recorded only if another stream needs it. Should
	// recording fail now, that stream tries again.
	if line.Collectives || line.MayBeCapturing() {
		_ = fence.Seal()
	}
	m.Queued(fence)
}

// Follow makes the next launch wait for more work. The caller has the pool's turn.
func (o *Order) Follow(work timeline.Fences) { o.read.Merge(work) }

// Last returns the fence after the graph's launches.
func (m *Member) Last() timeline.Fence {
	m.Order.mu.Lock()
	defer m.Order.mu.Unlock()
	return m.last
}
