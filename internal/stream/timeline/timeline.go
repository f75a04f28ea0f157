package timeline

import (
	"cmp"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/snapshot"
)

// Traits are what never changes about a stream.
type Traits struct {
	// Collectives marks a stream that runs collectives, such as an all-reduce. They depend on other
	// processes, so nobody may wait for the stream just to get its memory.
	Collectives bool
	// Undeclared marks a stream whose buffers any stream may use without telling us.
	Undeclared bool
	// Exposed marks a stream that other code may capture without telling us.
	Exposed bool
	// Adopted marks a stream that other code created, and so gets work that we do not see.
	Adopted bool
	// Fleeting marks a stream that may be destroyed at any moment outside a visit: see fleeting.go.
	Fleeting bool
}

// Timeline divides a stream's work into epochs. A Free only reads the number of the open epoch,
// which needs no driver call. Whoever later needs to know whether an epoch has finished seals it by
// recording an event.
//
// A frozen timeline takes no new work, because its stream is capturing, idle or
// gone. Its open epoch is already sealed, so nobody needs to touch the stream.
type Timeline struct {
	// epoch is the open epoch. It starts at 1 or more; epoch 0 has always finished.
	epoch *atomic.Uint64
	ID    snapshot.StreamID
	Raw   cuda.Stream
	Traits

	device   *Device
	slow     *atomic.Uint64 // if set, a counter that we keep 1 higher while suspect is true
	ownEpoch atomic.Uint64  // what epoch points to, unless the stream is fleeting
	visits   atomic.Int32   // the visits in progress, if fleeting; decremented only under mu
	finished atomic.Uint64  // the latest epoch known to have finished
	retired  atomic.Bool
	lastWork atomic.Uint64 // the latest epoch in which we saw it get work
	lentOut  atomic.Int32  // the calls in which the user's code has its handle
	suspect  atomic.Bool   // one of those calls left the stream capturing
	waits    waits
	lane     *lane // set if this is a stream's part in a capture

	mu     sync.Mutex // guards the fields below; only Device.mu nests inside
	frozen bool
	wanted bool         // someone tried to seal the open epoch outside a visit
	marks  []mark       // the sealed epochs that may be unfinished or whose events are in lent, oldest first
	lent   []cuda.Event // the events in use outside the lock, once for each user
	left   sync.Cond    // signalled when lent shrinks
}

// A mark is a sealed epoch, and the event that ends it.
type mark struct {
	epoch    uint64
	event    cuda.Event
	frontier []cuda.GraphNode // in a lane, the nodes that end the epoch
	clock    clock            // what the event follows on other streams
	work     uint64           // the last epoch up to this one in which the stream may have got work
}

// pollAfter is the number of marks from which sealing an epoch also polls for finished marks.
const pollAfter = 16

// NewTimeline returns the timeline of a running stream.
func (d *Device) NewTimeline(id snapshot.StreamID, raw cuda.Stream, traits Traits) *Timeline {
	t := d.newTimeline(id, raw)
	if t.Traits = traits; t.Fleeting {
		t.epoch = d.whole.epoch
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lines[t], d.unseenWork = struct{}{}, d.unseenWork || t.Undeclared || t.Fleeting
	return t
}

func (d *Device) newTimeline(id snapshot.StreamID, raw cuda.Stream) *Timeline {
	t := &Timeline{ID: id, Raw: raw, device: d}
	t.left.L, t.epoch = &t.mu, &t.ownEpoch
	t.epoch.Store(1)
	return t
}

// Counter returns the counter that holds the open epoch, for callers that read it at every free.
func (t *Timeline) Counter() *atomic.Uint64 { return t.epoch }

// Device returns the stream's device.
func (t *Timeline) Device() *Device { return t.device }

// Now returns a fence after all work queued so far. It makes no driver call.
func (t *Timeline) Now() Fence { return Fence{t, t.epoch.Load()} }

// SetRetired says whether the stream has gone back to other code, or is destroyed.
func (t *Timeline) SetRetired(retired bool) { t.retired.Store(retired) }

// Retired reports whether the stream takes no more work, and its handle must not be used.
func (t *Timeline) Retired() bool { return t.retired.Load() }

// Gone reports whether the stream is retired and its work known to have finished.
func (t *Timeline) Gone() bool { return t.Retired() && t.Now().Passed() }

// mark records the event that ends an epoch. The caller holds mu, inside Do.
func (t *Timeline) mark(epoch uint64) error {
	if t.lane != nil {
		return t.markLane(epoch)
	}
	if len(t.marks) >= pollAfter {
		if err := t.poll(); err != nil {
			return err
		}
	}
	if t.IsWhole() {
		return t.device.markWhole(epoch)
	}
	if err := t.checkRunning(); err != nil {
		return err
	}
	follows := t.clock() // read first, so that it includes no wait queued after the event
	event, err := t.device.record(t.Raw)
	if err != nil {
		return err
	}
	// A capture may have begun since the check. The event is then part of it,
	// which is harmless as long as nobody queries it.
	if err := t.checkRunning(); err != nil {
		t.device.recycle(event)
		return err
	}
	t.marks = append(t.marks, mark{epoch: epoch, event: event, clock: follows, work: t.lastWorkBefore(epoch)})
	return nil
}

// cover returns the first mark at or after an unfinished epoch, sealing the open
// epoch if there is none, or the zero mark if that epoch turns out to have
// finished. The caller holds mu, inside Do.
func (t *Timeline) cover(epoch uint64) (mark, error) {
	if m, found := t.markFor(epoch); found {
		return m, nil
	}
	if t.IsWhole() || t.absent() {
		t.wanted = true
		return mark{}, errOutOfReach
	}
	return t.seal()
}

// markFor is cover without sealing: found is false if no mark covers the epoch yet.
func (t *Timeline) markFor(epoch uint64) (m mark, found bool) {
	if epoch <= t.finished.Load() {
		return mark{}, true
	}
	i, _ := slices.BinarySearchFunc(t.marks, epoch, func(m mark, e uint64) int { return cmp.Compare(m.epoch, e) })
	if i < len(t.marks) {
		return t.marks[i], true
	}
	return mark{}, false
}

// seal ends the open epoch, and returns its mark. The caller holds mu, inside Do.
func (t *Timeline) seal() (mark, error) {
	// Advance the epoch first. Anyone who read the old number has then queued their work before the
	// event. If recording fails, the next mark covers this epoch too.
	if err := t.mark(t.epoch.Inc() - 1); err != nil {
		return mark{}, err
	}
	t.wanted = false
	return t.marks[len(t.marks)-1], nil
}

// poll learns which marks have finished. The caller holds mu, inside Do.
func (t *Timeline) poll() error {
	passed := len(t.marks)
	if passed == 0 {
		return nil
	}
	done, err := t.device.Driver.EventQuery(t.marks[passed-1].event)
	if !done {
		for passed = 0; err == nil && passed < len(t.marks)-1; passed++ {
			if done, err = t.device.Driver.EventQuery(t.marks[passed].event); !done {
				break
			}
		}
	}
	if passed > 0 {
		t.finish(t.marks[passed-1].epoch)
	}
	return err
}

// finish notes that an epoch has finished. The caller holds mu.
func (t *Timeline) finish(epoch uint64) {
	epoch = max(epoch, t.finished.Load())
	t.finished.Store(epoch)
	n, kept := 0, 0
	for ; n < len(t.marks) && t.marks[n].epoch <= epoch; n++ {
		if m := t.marks[n]; slices.Contains(t.lent, m.event) {
			t.marks[kept], kept = m, kept+1
		} else {
			t.device.recycle(m.event)
		}
	}
	if kept == 0 && n < len(t.marks)/2 { // moving a long list up at each poll would be quadratic
		clear(t.marks[:n])
		t.marks = t.marks[n:]
	} else {
		t.marks = slices.Delete(t.marks, kept, n)
	}
}

// locked runs f with mu held, inside Do.
func (t *Timeline) locked(f func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.device.Do(f)
}

// Freeze seals the open epoch without starting a new one. Only the stream's holder may call it, and
// the holder must queue no more work until Thaw.
func (t *Timeline) Freeze() error {
	return t.locked(func() error {
		if t.frozen {
			return fault.ErrCapturing
		}
		var err error
		if !t.Fleeting { // a fleeting stream shares the whole device's epochs, which cannot stop
			err = t.mark(t.epoch.Load())
		}
		t.frozen = err == nil
		return err
	})
}

// Frozen reports whether the timeline takes no work now.
func (t *Timeline) Frozen() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.frozen
}

// Thaw opens a new epoch if the timeline is frozen.
func (t *Timeline) Thaw() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.frozen {
		t.frozen = false
		t.epoch.Inc()
	}
}

// Enqueue runs f, which queues work on the stream, for a caller that might not hold the stream's
// lease. It fails with ErrCapturing if the stream cannot take work now.
func (t *Timeline) Enqueue(f func() error) error {
	return t.locked(func() error {
		if t.frozen || t.absent() {
			return fault.ErrCapturing
		}
		if err := t.checkRunning(); err != nil {
			return err
		}
		return f()
	})
}

// Abandon treats all work so far as finished. If over is true, the timeline is Gone from then on.
// Otherwise it continues with a new epoch.
func (t *Timeline) Abandon(over bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.lent) > 0 { // the borrowers wait for work that has finished, so they return soon
		t.left.Wait()
	}
	t.finish(t.epoch.Load())
	if t.retired.Store(over); !over {
		t.epoch.Inc()
	}
	if t.lane != nil {
		clear(t.lane.ancestors)
	}
}

// borrowMark is cover for a caller that does not hold mu. If the mark has an event, the caller must
// pass the mark to returnMark, and the event is not recycled until then.
func (t *Timeline) borrowMark(epoch uint64) (m mark, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := len(t.marks); n > 0 && t.marks[n-1].epoch >= epoch { // it needs no driver call
		m, err = t.cover(epoch)
	} else {
		m, err = Call(t.device, func() (mark, error) { return t.cover(epoch) })
	}
	if m.event != 0 {
		t.lent = append(t.lent, m.event)
	}
	return m, err
}

func (t *Timeline) returnMark(m mark) {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := slices.Index(t.lent, m.event)
	t.lent = slices.Delete(t.lent, i, i+1)
	t.left.Broadcast()
}
