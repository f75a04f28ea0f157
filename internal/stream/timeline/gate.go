package timeline

import (
	"reflect"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/cuda"
)

// A context event (cuCtxRecordEvent) covers all work in a context, but recording one breaks every
// capture that is open there. This file looks for such captures first. A capture may belong to
// another allocator, such as a peer device's, so the file keeps a list of all open devices.

var enrolled = struct {
	mu       sync.Mutex        // only Device.mu nests inside
	byDriver map[any][]*Device // each list is replaced and never changed, so a copy needs no lock
}{byDriver: map[any][]*Device{}}

// driverKey returns d's key in enrolled.byDriver. That is d's driver or, if the driver's type
// cannot be a map key, d itself.
func (d *Device) driverKey() any {
	if reflect.ValueOf(d.Driver).Comparable() {
		return d.Driver
	}
	return d
}

func (d *Device) enrol() {
	enrolled.mu.Lock()
	defer enrolled.mu.Unlock()
	key := d.driverKey()
	enrolled.byDriver[key] = append(slices.Clip(enrolled.byDriver[key]), d)
}

// Withdraw takes a device that is closing off the list of open ones.
func (d *Device) Withdraw() {
	enrolled.mu.Lock()
	defer enrolled.mu.Unlock()
	key := d.driverKey()
	enrolled.byDriver[key] = slices.DeleteFunc(slices.Clone(enrolled.byDriver[key]), func(other *Device) bool { return other == d })
	if len(enrolled.byDriver[key]) == 0 {
		delete(enrolled.byDriver, key)
	}
}

// siblings returns the open devices that use d's driver, including d, oldest first.
func (d *Device) siblings() []*Device {
	enrolled.mu.Lock()
	defer enrolled.mu.Unlock()
	return enrolled.byDriver[d.driverKey()]
}

// Reaches reports whether d can access another device's memory, because other has made d its peer.
func (d *Device) Reaches(other *Device) bool {
	return other.Ordinal != d.Ordinal && other.driverKey() == d.driverKey() && slices.Contains(other.Access(), d.Ordinal)
}

// Watched reports whether an open capture, on this device or on a peer, may use this device's memory. Such
// a capture must be told of each allocation and free, so those calls take their slow paths.
func (d *Device) Watched() bool { return d.watchers.Load() > 0 }

// countWatchers brings Watched up to date on all of d's siblings.
func (d *Device) countWatchers() {
	enrolled.mu.Lock()
	defer enrolled.mu.Unlock()
	all := enrolled.byDriver[d.driverKey()]
	for _, owner := range all {
		var count int32
		for _, user := range all {
			if user.Capturing() && (user == owner || user.Reaches(owner)) {
				count++
			}
		}
		owner.alerts.Add(count - owner.watchers.Swap(count))
	}
}

// NoteCapture adds delta to the captures that a context event must not break. Once it has
// returned, a capture can safely begin.
func (d *Device) NoteCapture(delta int32) {
	d.whole.gate.Lock()
	defer d.whole.gate.Unlock()
	d.whole.captures += int(delta)
}

func (d *Device) knowsOfCapture() bool {
	d.whole.gate.Lock()
	defer d.whole.gate.Unlock()
	return d.whole.captures > 0
}

// MayBeCapturing reports whether we can find a capture on the device, announced or not.
func (d *Device) MayBeCapturing() bool { return d.knowsOfCapture() || d.anyStreamCapturing() }

// unlessCapturing runs call, which would break any capture in ctx. If it finds a capture there, it
// returns errOutOfReach instead.
func (d *Device) unlessCapturing(ctx cuda.Context, call func() error) error {
	for _, other := range d.siblings() {
		if other.Context != ctx {
			continue
		}
		other.whole.gate.Lock()
		defer other.whole.gate.Unlock()
		if other.whole.captures > 0 || other.anyStreamCapturing() {
			return errOutOfReach
		}
	}
	return d.doIn(ctx, func() error {
		// This query fails while any blocking stream is being captured, even one that we do not know.
		if _, err := d.Driver.StreamIsCapturing(cuda.StreamLegacy); err != nil {
			return errOutOfReach
		}
		return withoutEvents(call())
	})
}

// anyStreamCapturing asks the driver whether any stream that we may touch is capturing. A stream
// for which the query fails counts as capturing.
func (d *Device) anyStreamCapturing() bool {
	return slices.ContainsFunc(d.allLines(), func(t *Timeline) bool {
		t.mu.Lock() // keeps its lease, or its visit, from ending
		defer t.mu.Unlock()
		return !t.frozen && t.checkRunning() != nil
	})
}
