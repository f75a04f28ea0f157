// Package heap is the allocator behind packages alloc and capture: what happens
// when a call cannot be served by one arena alone.
//
// Locks go heap, then arenas, then leaves. A cache hit takes only its arena's; a
// miss drops that, takes the heap's and tries again. No lock is held across user
// code or a call that waits for the device.
package heap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/pages"
	"github.com/gpumem/gpumem/internal/place"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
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
	Monitor         cuda.Monitor
	Log             *slog.Logger
	// Relieve is the user's out-of-memory hook, or nil.
	Relieve func(size int64)
	// Failure makes the error for a request that failed. No lock is held.
	Failure func(Failure) error
}

// Heap is one device's allocator.
type Heap struct {
	device   streams.Device
	config   Config
	info     snapshot.Device
	uuid     cuda.UUID
	access   []cuda.Device // this device and its peers
	retained []cuda.Device // those whose primary contexts we hold
	// plainGraphs is set if other code may hold on to a captured buffer's pages.
	plainGraphs bool
	arenas      arena.Shared
	leases      leases
	hints       hints
	// era numbers the captures, and their pieces, as they begin.
	era atomic.Uint32
	// open ends when Close begins.
	open  context.Context
	close context.CancelCauseFunc
	// closing is set before Close looks for launches, and cleared if it gives up.
	closing atomic.Bool

	mu         sync.Mutex // guards all that follows, and everything in segments
	outside    int        // calls that have dropped mu to wait for the driver
	returned   sync.Cond  // signalled when outside falls
	store      pages.Store
	space      *pages.Space
	home       place.Region
	idlePlain  []segments.Span // plain segments that no arena owns
	donors     []*arena.Arena
	holes      []arena.Hole // scratch
	landing    landing
	unfinished streams.Blockers // as found by the latest sweep
	host       host

	defaultPool *Pool
	pools       map[pools.ID]*Pool
	graphs      map[snapshot.GraphID]*Graph // until their memory is gone
	captures    []*Graph                    // those that are open
	lastGraph   snapshot.GraphID
	attachments map[any]Attachment

	observers
	graphPools       pages.Account  // all of them together
	retiredTally     snapshot.Tally // of the pools that are gone
	misses, failures int64
}

func newHeap(config Config) *Heap {
	h := &Heap{
		config:      config,
		access:      append([]cuda.Device{config.Device}, config.Peers...),
		pools:       map[pools.ID]*Pool{},
		graphs:      map[snapshot.GraphID]*Graph{},
		attachments: map[any]Attachment{},
	}
	h.device.Driver, h.device.Ordinal, h.device.Log = config.Driver, config.Device, config.Log
	h.device.Failed = make(chan struct{})
	h.returned.L = &h.mu
	h.store = pages.Store{Device: &h.device, Headroom: config.Headroom, Changed: h.logReserved}
	h.open, h.close = context.WithCancelCause(context.Background())
	h.arenas.Index = segments.NewIndex[arena.Tenure]()
	h.host.init(h)
	return h
}

// Open makes a heap. It takes no device memory yet.
func Open(config Config) (*Heap, error) {
	h := newHeap(config)
	if err := h.connect(); err != nil {
		return nil, errors.Join(fmt.Errorf("gpumem: open device %d: %w", config.Device, err), h.disconnect())
	}
	h.plainGraphs = !pagesMayChange()
	h.store.Limit = config.Limit
	if share := int64(config.Fraction * float64(h.info.Total)); config.Fraction > 0 && (config.Limit == 0 || share < config.Limit) {
		h.store.Limit = max(share, 1)
	}
	if config.Poison {
		h.device.Alerts.Inc()
	}

	// One reservation has room for the home range, an open capture, and the
	// windows and stitched buffers of ordinary use.
	h.space = pages.NewSpace(&h.device, 5*h.info.Total)
	h.home.Range = pages.NewRange(h.space, h.info.Total+h.info.Total/4, h.access)
	h.home.Addresses, h.home.Index = h.space, h.arenas.Index
	h.defaultPool = h.newPool(nil, "default", snapshot.EagerPool, PoolOptions{})
	h.leases.init(config.MaxStreams)
	return h, nil
}

// Err returns why the heap cannot be used, or nil.
func (h *Heap) Err() error {
	if h.open.Err() != nil {
		return context.Cause(h.open)
	}
	return h.device.Failure()
}

// Device returns the heap's way to the driver.
func (h *Heap) Device() *streams.Device { return &h.device }

// Do runs f on a thread that is set up for driver calls.
func (h *Heap) Do(f func() error) error {
	if err := cmp.Or(h.Err(), Require("the function", f != nil)); err != nil {
		return err
	}
	return h.device.Do(f)
}

// lock takes mu unless the heap cannot be used.
func (h *Heap) lock() error {
	h.mu.Lock()
	err := h.Err()
	if err != nil {
		h.mu.Unlock()
	}
	return err
}

// unlocked runs f, which may wait for the device, without mu. Close waits for it.
func (h *Heap) unlocked(f func()) {
	h.outside++
	h.mu.Unlock()
	defer func() {
		h.mu.Lock()
		h.outside--
		h.returned.Broadcast()
	}()
	f()
}

// Attachment is driver state that another package keeps with a heap.
type Attachment interface {
	// Detach is called at Close, on a thread set up for driver calls, once all
	// work has finished.
	Detach() error
}

// Attach returns the attachment for key, making it with open if there is none.
// open runs under the heap's lock, so it must not call the heap or the driver.
func (h *Heap) Attach(key any, open func() Attachment) (Attachment, error) {
	if err := h.lock(); err != nil {
		return nil, err
	}
	defer h.mu.Unlock()
	if h.attachments[key] == nil {
		h.attachments[key] = open()
	}
	return h.attachments[key], nil
}
