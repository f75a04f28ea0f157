// Package launch makes the launches of a pool's graphs run one at a time, since the graphs
// share their scratch memory. A [Turn] orders them on the host, and an [Order] on the device.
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
	read timeline.Fences // other work that the next launch must follow; guarded by the pool's turn

	mu      sync.Mutex // a leaf; guards the fields below, and those of each Member
	tried   uint64     // counts launches, including those whose Begin failed
	begun   uint64     // the number of the latest launch whose Begin succeeded
	latest  timeline.Fence
	readers []*timeline.Timeline // streams that have used a transient output since the latest launch
}

// A Member is one graph in an order. It is the [arena.Guard] of the graph's transient outputs.
type Member struct {
	Order *Order

	last    timeline.Fence // after its latest launch
	validAt uint64         // its outputs are valid while this is the order's latest launch
}

var errStale = fmt.Errorf("%w: its pool has had another launch or lent work since; launch its own graph again first", fault.ErrTransient)

// Join is called when the graph's capture ends. It marks the graph's transient outputs as
// valid, so that the user can take their addresses before the first launch, whatever the pool
// has launched earlier.
func (m *Member) Join() {
	m.Order.mu.Lock()
	defer m.Order.mu.Unlock()
	m.validAt = m.Order.begun
}

// Admit lets a stream use a transient output, unless another launch has overwritten it. It
// records the stream as a reader even when it refuses, since the next launch overwrites the
// output and must wait for the stream either way.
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

// Begin makes line wait for the pool's previous launch and for the readers of that launch's
// outputs. If the previous launch was on the same stream, this usually takes no driver call.
// The caller has the pool's turn.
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

// Queued notes that fence follows all that the current launch has queued so far.
func (m *Member) Queued(fence timeline.Fence) {
	m.Order.mu.Lock()
	defer m.Order.mu.Unlock()
	m.Order.latest, m.last = fence, fence
}

// QueuedOn is Queued for all of line's work so far.
func (m *Member) QueuedOn(line *timeline.Timeline) {
	fence := line.Now()
	// Usually the event is recorded later, and only if another stream needs it. Record it now if the
	// stream may go on to a collective or a capture. If that fails, the other stream tries again.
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
