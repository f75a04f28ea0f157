package timeline

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// wholeDevice is a timeline of all the work of a device and its peers, including work on streams
// that we do not know. There are three ways to learn that one of its epochs has finished:
//
//   - The program itself waits for the device, through [Device.Synchronize].
//   - We record a context event. The host does not stall, but any capture that we do not know of
//     breaks. So Seal and Poll never record one. Only [Fence.Insist], [Fence.Order] and
//     [Fence.OrderIfRunning] do.
//   - We free some memory, which the driver does only after all earlier work. That breaks no
//     capture, but stalls the host. [Fence.Wait] does this if no event covers the fence.
type wholeDevice struct {
	*Timeline
	contexts []member // the device's own and then its peers'; guarded by the timeline's mu
	blocks   atomic.Int64

	// synchronizing is read-locked around cuCtxSynchronize, which would break a capture that began
	// during the call. It comes before gate in the lock order.
	synchronizing sync.RWMutex
	// gate is held from the search for captures until the context event has been used, so that no
	// capture of ours begins in between. In the lock order it comes after the whole device's
	// timeline, and before the timelines of streams.
	gate     sync.Mutex
	captures int // the captures that are open, or not known to have ended
}

// A member is a context whose kernels can reach the device's memory.
type member struct {
	context cuda.Context
	waited  uint64 // the latest epoch for which the host has waited in this context
}

// Whole returns the timeline of all work that can reach the device's memory.
func (d *Device) Whole() *Timeline { return d.whole.Timeline }

// IsWhole reports whether t is what [Device.Whole] returns.
func (t *Timeline) IsWhole() bool { return t != nil && t == t.device.whole.Timeline }

// ForMemory returns the timeline of the work that may use the stream's buffers without a declared
// use. That is the stream's own timeline or, if the stream has undeclared uses, the whole device's.
func (t *Timeline) ForMemory() *Timeline {
	if t != nil && t.Undeclared && t.lane == nil {
		return t.device.Whole()
	}
	return t
}

// ExpectUnseenWork records that the device's memory may be used by streams whose work we cannot
// track. NewTimeline does the same for a stream that is fleeting or has undeclared uses.
func (d *Device) ExpectUnseenWork() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unseenWork = true
}

// UnseenWork returns a fence after the whole device's work so far. It returns the zero Fence if the
// streams' own timelines cover all work.
func (d *Device) UnseenWork() Fence {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.unseenWork {
		return Fence{}
	}
	return d.whole.Now()
}

// HostWaits returns how many times we have stalled the host for the whole device.
func (d *Device) HostWaits() int64 { return d.whole.blocks.Load() }

func (d *Device) addContext(ctx cuda.Context) {
	w := &d.whole
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.ContainsFunc(w.contexts, func(m member) bool { return m.context == ctx }) {
		w.contexts = append(w.contexts, member{ctx, w.epoch.Load() - 1})
	}
}

func (d *Device) members() []member {
	d.whole.mu.Lock()
	defer d.whole.mu.Unlock()
	return slices.Clone(d.whole.contexts)
}

// Insist is Seal for when memory is short: it records a context event if nothing else will do.
func (f Fence) Insist() error {
	f, err := f.withinReach()
	if err != nil {
		return err
	}
	return f.Seal()
}

// withinReach returns a fence, no earlier than f, that Seal can handle. If that takes the whole
// device's timeline and no event covers the epoch yet, it records a context event.
func (f Fence) withinReach() (Fence, error) {
	if f = f.widened(); f.Passed() || !f.Line.IsWhole() {
		return f, nil
	}
	return f, f.Line.locked(func() (err error) {
		if _, found := f.Line.markFor(f.Epoch); !found {
			_, err = f.Line.seal()
		}
		return err
	})
}

// markWhole ends an epoch with context events. The caller holds the timeline's mu, inside Do.
func (d *Device) markWhole(epoch uint64) error {
	w := &d.whole
	record := func(event cuda.Event) error { return d.recordContext(d.Context, event) }
	if len(w.contexts) > 1 {
		record = d.recordWithPeers
	}
	event, err := d.recordBy(record)
	if err == nil {
		w.marks = append(w.marks, mark{epoch: epoch, event: event, work: epoch})
	}
	return err
}

func (d *Device) recordContext(ctx cuda.Context, event cuda.Event) error {
	return d.unlessCapturing(ctx, func() error { return d.Driver.CtxRecordEvent(ctx, event) })
}

// recordWithPeers records one event after the work of the device and all its peers. It records a context
// event in each context, and then records event on a temporary stream that waits for all of those.
func (d *Device) recordWithPeers(event cuda.Event) error {
	joiner, err := d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	if err != nil {
		return withoutEvents(err)
	}
	defer d.Undo(func() error { return d.Driver.StreamDestroy(joiner) })
	for _, m := range d.whole.contexts {
		var part cuda.Event
		err := d.doIn(m.context, func() (err error) { // an event must belong to the context that records it
			if part, err = d.Driver.EventCreate(cuda.EventDisableTiming); err != nil {
				return err
			}
			return d.recordContext(m.context, part)
		})
		if err == nil {
			err = d.Driver.StreamWaitEvent(joiner, part)
		}
		if part != 0 {
			d.Undo(func() error { return d.Driver.EventDestroy(part) })
		}
		if err != nil {
			return err
		}
	}
	return d.Driver.EventRecord(event, joiner)
}

// withoutEvents returns errOutOfReach for the errors that mean that context events cannot be used:
// an old driver, a full device, or a capture that we could not see. The caller then waits on the
// host instead.
func withoutEvents(err error) error {
	if errors.Is(err, cuda.ErrNotSupported) || errors.Is(err, cuda.ErrCaptureUnsupported) || cuda.IsOutOfMemory(err) {
		return errOutOfReach
	}
	return err
}

// waitEverywhere makes all later work of the device and its peers wait for a mark of a timeline.
func (d *Device) waitEverywhere(line *Timeline, m mark) error {
	for _, each := range d.members() {
		err := d.Do(func() error {
			return d.unlessCapturing(each.context, func() error { return d.Driver.CtxWaitEvent(each.context, m.event) })
		})
		if err != nil {
			return err
		}
	}
	d.whole.learn(line, m)
	return nil
}

// blockOnWhole stalls the host until the work so far of the device and its peers has finished.
func (d *Device) blockOnWhole() error {
	if err := d.Err(); err != nil {
		return err
	}
	d.whole.blocks.Inc()
	epoch := d.whole.epoch.Inc() - 1
	for _, m := range d.members() {
		if err := d.doIn(m.context, d.AwaitEveryStream); err != nil {
			return fmt.Errorf("gpumem: wait for the whole device: %w", err)
		}
		d.noteWaited(m.context, epoch)
	}
	return nil
}

// AwaitEveryStream waits for all work in the current context, including that of destroyed streams.
// It allocates and frees a few bytes, because cuMemFree waits for that work and, unlike
// cuCtxSynchronize, breaks no capture. If the device is too full for the allocation, it uses host
// memory and cuMemFreeHost, which waits for other devices too.
func (d *Device) AwaitEveryStream() error {
	const size = 256
	p, err := d.Driver.MemAlloc(size)
	free := func() error { return d.Driver.MemFree(p) }
	if cuda.IsOutOfMemory(err) {
		var host unsafe.Pointer
		host, err = d.Driver.MemHostAlloc(size)
		free = func() error { return d.Driver.MemFreeHost(host) }
	}
	if err != nil || free() == nil {
		return err
	}
	if err = free(); err != nil { // try twice, as Undo does
		d.fail(err)
	}
	return err
}

func (d *Device) noteWaited(ctx cuda.Context, epoch uint64) {
	w := &d.whole
	w.mu.Lock()
	defer w.mu.Unlock()
	everywhere := epoch
	for i := range w.contexts {
		m := &w.contexts[i]
		if m.context == ctx {
			m.waited = max(m.waited, epoch)
		}
		everywhere = min(everywhere, m.waited)
	}
	w.finish(everywhere)
}

// Synchronize waits for this one device, at the program's request. Every allocator whose memory the device
// can reach takes note of the wait, but only for memory that was freed before the wait began.
func (d *Device) Synchronize() error {
	d.whole.synchronizing.RLock()
	if d.MayBeCapturing() {
		d.whole.synchronizing.RUnlock()
		if d.Capturing() {
			return fmt.Errorf("%w: wait for the whole device", fault.ErrCapturing)
		}
		// The capture was never announced to us, and may have ended long ago. So do not fail, but
		// wait in a way that breaks no capture.
		return d.Whole().Now().Wait(context.Background())
	}
	defer d.whole.synchronizing.RUnlock()
	epochs := map[*Device]uint64{}
	for _, other := range d.siblings() {
		epochs[other] = other.whole.epoch.Inc() - 1
	}
	if err := d.Do(d.Driver.CtxSynchronize); err != nil {
		return err
	}
	for other, epoch := range epochs {
		other.noteWaited(d.Context, epoch)
	}
	return nil
}

// ExpectCapture prepares for a capture to begin. It waits for any cuCtxSynchronize in progress,
// which would break the capture, and keeps Synchronize from starting another until done is called.
// The caller must hold no lock, unless an earlier ExpectCapture of its own is not done yet.
func (d *Device) ExpectCapture() (done func()) {
	d.NoteCapture(1)
	d.whole.synchronizing.Lock()
	defer d.whole.synchronizing.Unlock()
	return func() { d.NoteCapture(-1) }
}
