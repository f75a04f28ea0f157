package heap

import (
	"fmt"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Managed memory has the same address on the host and the device, and the driver moves each
// page to the side that touches it.
//
// It comes in whole segments, as plain memory does. Advice applies to pages, which buffers
// share and reuse. Advice is therefore a property of the pool, and is applied to each segment
// when it joins the pool.

// Advice is a set of hints, which package alloc documents.
type Advice uint8

// The hints.
const (
	ReadMostly Advice = 1 << iota
	PreferDevice
	PreferHost
	AccessedByDevice
	AccessedByHost
	allAdvice = 1<<iota - 1
)

// Managed is the backing of managed memory with some advice. Pools with the same advice have equal
// backings, and so hand segments straight to each other.
type Managed struct {
	Plain
	Advice Advice
}

// Check fails unless the advice makes sense and the device has managed memory.
func (b Managed) Check(d *timeline.Device) error {
	if both := PreferDevice | PreferHost; b.Advice&both == both || b.Advice&^allAdvice != 0 {
		return fmt.Errorf("%w: the advice %#x is unknown, or prefers both the host and the device", fault.ErrInvalid, b.Advice)
	}
	supported, err := has(d, cuda.AttrManagedMemory)
	if err == nil && !supported {
		err = fmt.Errorf("%w: the device has no managed memory", fault.ErrUnsupported)
	}
	return err
}

func has(d *timeline.Device, attribute cuda.Attribute) (bool, error) {
	var value int
	err := d.Do(func() (err error) {
		value, err = d.Driver.DeviceGetAttribute(attribute, d.Ordinal)
		return err
	})
	return value != 0, err
}

// Traits implements [Backing].
func (Managed) Traits(*Pool) arena.Traits {
	return arena.Traits{Kind: snapshot.Managed, Grain: pages.UnitSize, Whole: true}
}

// Place implements [Backing].
func (b Managed) Place(st *State, c *Cache, request arena.Request, effort Effort) (arena.Ref, error) {
	advise := func(span segments.Span) error { return b.advise(st.heap.Device, span) }
	return st.placeWhole(c, request, effort, advise)
}

// advise gives a segment the backing's advice, in place of any that it had.
func (b Managed) advise(d *timeline.Device, span segments.Span) error {
	// A device that cannot move pages on demand gets all managed memory at each launch, and
	// refuses advice about itself.
	if onDemand, err := has(d, cuda.AttrConcurrentManagedAccess); !onDemand {
		return err
	}
	preferred := d.Ordinal
	if b.Advice&PreferHost != 0 {
		preferred = cuda.DeviceCPU
	}
	hints := [...]struct {
		asked      Advice
		set, unset cuda.Advice
		place      cuda.Device
	}{
		{ReadMostly, cuda.AdviseReadMostly, cuda.AdviseUnsetReadMostly, d.Ordinal},
		{PreferDevice | PreferHost, cuda.AdvisePreferredLocation, cuda.AdviseUnsetPreferredLocation, preferred},
		{AccessedByDevice, cuda.AdviseAccessedBy, cuda.AdviseUnsetAccessedBy, d.Ordinal},
		{AccessedByHost, cuda.AdviseAccessedBy, cuda.AdviseUnsetAccessedBy, cuda.DeviceCPU},
	}
	return d.Do(func() error {
		for _, hint := range hints {
			advice := hint.unset
			if b.Advice&hint.asked != 0 {
				advice = hint.set
			}
			if err := d.Driver.MemAdvise(span.Addr, span.Size, advice, hint.place); err != nil {
				return fmt.Errorf("advise on managed memory: %w", err)
			}
		}
		return nil
	})
}
