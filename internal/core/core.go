// Package core puts an allocator together from its parts, and takes it apart again.
// It has no algorithm of its own.
package core

import (
	"fmt"
	"log/slog"
	"sync"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/pinned"
	"github.com/gpumem/gpumem/internal/share"
	"github.com/gpumem/gpumem/internal/sleep"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Config is alloc.Config with its defaults filled in.
type Config struct {
	Driver          cuda.Driver
	Device          cuda.Device
	Context         cuda.Context
	Peers           []cuda.Device
	Limit, Headroom int64
	Fraction        float64
	MaxStreams      int
	PinnedCache     int64
	Poison          bool
	NoVirtualMemory bool
	Monitor         cuda.Monitor
	Log             *slog.Logger
	// OnOutOfMemory is the user's hook, or nil.
	OnOutOfMemory func(size int64)
	Explainer     Explainer
}

// An Explainer makes the public error for a request that failed. No lock is held.
type Explainer interface {
	OutOfMemory(*Allocator, heap.Failure) error
}

// Allocator is the parts of one device's allocator.
type Allocator struct {
	config  Config
	heap    *heap.Heap
	host    *pinned.Cache
	graphs  *graph.Set
	sleeper *sleep.Sleeper
	imports *share.Imports

	attachments map[any]Attachment // guarded by the heap's lock
}

// Open makes an allocator. It takes no device memory yet.
func Open(config Config) (*Allocator, error) {
	device := timeline.NewDevice(config.Driver, config.Device, config.Context, config.Log)
	if err := device.Connect(config.Peers); err != nil {
		return nil, err
	}
	if config.NoVirtualMemory {
		device.Granularity = 0
	}
	if share := int64(config.Fraction * float64(device.Total)); config.Fraction > 0 && (config.Limit == 0 || share < config.Limit) {
		config.Limit = max(share, 1)
	}
	return assemble(config, device), nil
}

func assemble(config Config, device *timeline.Device) *Allocator {
	a := &Allocator{config: config, attachments: map[any]Attachment{}}
	a.heap = heap.New(heap.Config{
		Device: device, Limit: config.Limit, Headroom: config.Headroom, MaxStreams: config.MaxStreams,
		Poison: config.Poison, OnOutOfMemory: config.OnOutOfMemory,
	})
	a.heap.Owner = a
	a.host = pinned.New(a.heap, config.PinnedCache)
	a.graphs = graph.NewSet(a.heap, a.host)
	a.sleeper = sleep.New(a.graphs, a.host)
	a.imports = share.NewImports(a.heap)
	return a
}

// refusing stands in for a nil or zero allocator. It is closed from the start, so every method
// fails on it without needing a nil check.
var refusing = sync.OnceValue(func() *Allocator {
	a := assemble(Config{}, timeline.NewDevice(nil, 0, 0, nil))
	a.heap.Inspect(func(st *heap.State) {
		_ = st.Shut(fmt.Errorf("%w: the allocator is nil or zero", fault.ErrInvalid)) // nobody has it yet
		st.Empty()
	})
	a.heap.Device.Close()
	return a
})

// OrRefusing returns a if Open made it. For a nil or zero a, it returns an allocator that
// refuses every call.
func OrRefusing(a *Allocator) *Allocator {
	if a == nil || a.heap == nil {
		return refusing()
	}
	return a
}

// Of returns the allocator that h is part of, or nil if h is nil.
func Of(h *heap.Heap) *Allocator {
	if h == nil {
		return nil
	}
	return h.Owner.(*Allocator)
}

// SleeperOf returns the Sleeper of the handle's allocator. For a nil or zero handle, it
// returns one that refuses every call.
func SleeperOf(handle *heap.Handle) *sleep.Sleeper {
	if p := handle.Pool(); p != nil {
		return Of(p.Heap()).sleeper
	}
	return refusing().sleeper
}

// ClosePool closes a handle of any kind of pool.
func ClosePool(handle *heap.Handle) error {
	return handle.Exclusive(func(st *heap.State, p *heap.Pool) error {
		st.CloseHandle(handle)
		Of(p.Heap()).sleeper.DropUnneeded(st, p)
		return nil
	})
}

// Heap returns the device memory and the streams.
func (a *Allocator) Heap() *heap.Heap { return a.heap }

// Host returns the pinned memory.
func (a *Allocator) Host() *pinned.Cache { return a.host }

// Sleeper returns what puts the allocator and its pools to sleep.
func (a *Allocator) Sleeper() *sleep.Sleeper { return a.sleeper }

// Graphs returns the captures and graphs.
func (a *Allocator) Graphs() *graph.Set { return a.graphs }

// Imports returns the memory of other processes that is open here.
func (a *Allocator) Imports() *share.Imports { return a.imports }

// Attachment is driver state that lasts until the allocator closes.
type Attachment interface {
	// Detach is called at Close, on a thread set up for driver calls, once all
	// work has finished.
	Detach() error
}

// Attach returns the attachment for key, making it with open if there is none.
// open runs under the heap's lock, so it must not call the allocator or the driver.
func (a *Allocator) Attach(key any, open func() Attachment) (attached Attachment, err error) {
	err = a.heap.Exclusive(func(*heap.State) error {
		if a.attachments[key] == nil {
			a.attachments[key] = open()
		}
		attached = a.attachments[key]
		return nil
	})
	return attached, err
}
