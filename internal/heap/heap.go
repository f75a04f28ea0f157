// Package heap is the middle of the allocator: pools, their caches, and all that happens on a
// miss, which is a request that one cache cannot serve alone.
//
// A [Pool] has a [Cache] for each stream. A cache is an arena, which serves hits
// under a lock of its own, and a [Backing], which is where its memory comes from.
// Everything that caches share is in [State], under the heap's lock.
//
//	allocate.go   a request, from its hit to its miss
//	backing.go    the Backing interface; mapped.go, plain.go and others implement it
//	donors.go     how caches give each other memory
//	demand.go     any need for memory; pressure.go has the steps when there is too little, and spill.go the last
//	supply.go     what graphs, elastic buffers and sharing may do with pages; sleep.go has the same for sleep
//
// The heap knows what each cache's memory is for, by its [Role], and whether a pool is asleep. It does
// not capture or launch graphs, or save a sleeping pool's contents. Higher packages do that, and the
// heap calls them only through [Captures], [Part], [Loan], [Tenant] and [Launcher].
//
// docs/design.md defines words such as hole, fence and pending.
package heap

import (
	"cmp"
	"context"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// Config is the part of alloc.Config that the heap needs.
type Config struct {
	// Device is connected already.
	Device          *timeline.Device
	Limit, Headroom int64
	MaxStreams      int
	Poison          bool
	// OnOutOfMemory is the user's hook, or nil.
	OnOutOfMemory func(size int64)
}

// Heap is one device's memory.
type Heap struct {
	// Captures and Owner are set once, before the heap's first use.
	Captures Captures
	Owner    Owner
	// Device is the way to the driver, and Leases the table of its streams.
	Device *timeline.Device
	Leases *lease.Table
	// Events takes the history's events that belong to no arena.
	Events history.Common
	// Sites are the call stacks and labels of buffers.
	Sites history.Sites

	config  Config
	finder  Finder
	streams sync.Map // the streamState of each entry of Leases
	// plainToKeep is how many bytes of idle plain segments to keep when there are too many,
	// and otherwise 0. See noteOutgrown.
	plainToKeep atomic.Int64
	peersGraph  atomic.Bool
	everSpilled atomic.Bool
	// inDo counts the calls of Do, and closing is set before Close looks for work in progress.
	inDo    atomic.Int32
	closing atomic.Bool
	open    context.Context // ends when the allocator begins to close
	shut    context.CancelCauseFunc

	mu       sync.Mutex // guards state and the two fields below
	state    State
	outside  int       // calls that have dropped mu to wait for the driver
	returned sync.Cond // signalled when outside falls
}

// State is all that the heap's lock guards. Only [Heap.Exclusive] and [Heap.Inspect]
// hand it out, so a function that has one holds the lock. It must not be kept.
type State struct {
	// store is the physical memory, and space is the reserved addresses. home is the range of
	// addresses that all mapped caches share.
	store pages.Store
	space *pages.Space
	home  place.Region
	// annexes are the caller-ordered pools' own sets of stitched mappings over the home range.
	annexes []*place.Region
	// index has the btree of all segments.
	index *Index
	donors
	// idlePlain are the plain segments that no cache owns, and idleManaged the managed ones.
	idlePlain, idleManaged place.IdlePlain
	// promised is what the user has reserved ahead, and not trimmed since.
	promised int64
	regrowth regrowth
	spills   spills
	// pools are those that are in use or still hold memory.
	pools       map[pools.ID]*Pool
	defaultPool *Pool
	// graphPools and eagerPools count the bytes of all pools of each kind, except for elastic
	// buffers. They have meters while a budget is being measured.
	graphPools, eagerPools pages.Account
	// workingSet is the most that a budget expects graphPools and eagerPools to hold together,
	// or 0 with no budget.
	workingSet int64
	// patience is how long a demand waits for memory that an earlier demand has claimed, or
	// that an open capture holds provisionally. The wait is bounded since either may be stuck.
	patience   time.Duration
	progressed chan struct{} // see pause
	// past keeps the counters of the pools that are gone.
	past             arena.Counters
	misses, failures int64
	external         externalCounts
	// peakRequest is the request that last raised the store's peak, and failedRequest is the
	// latest to fail. latestFailure has the figures from that failure, or is nil.
	peakRequest, failedRequest Request
	latestFailure              *snapshot.Failure
	// log is the history, or nil. One allocation in stackEvery records its stack, and
	// sparsestStacks is the highest value that stackEvery has had.
	log                        *history.Log
	stackEvery, sparsestStacks int

	heap         *Heap
	leavingPlain int // calls of cuMemFree that have not returned
	abandoned    abandoned
}

// New makes a heap. It takes no device memory yet.
func New(config Config) *Heap {
	d := config.Device
	h := &Heap{Device: d, Leases: lease.NewTable(d, config.MaxStreams), config: config}
	h.returned.L = &h.mu
	h.open, h.shut = context.WithCancelCause(context.Background())
	if config.Poison {
		d.Alert()
	}
	st := &h.state
	st.heap, st.pools, st.patience, st.progressed = h, map[pools.ID]*Pool{}, time.Second, make(chan struct{})
	st.donors = newDonors()
	st.store = pages.Store{Device: d, Paged: d.Granularity > 0 && pages.UnitSize%d.Granularity == 0, Headroom: config.Headroom, Events: &h.Events}
	st.store.SetLimit(config.Limit)
	st.index = h.NewIndex()
	// One reservation has room for the home range, an open capture, and the
	// windows and stitched buffers of ordinary use.
	st.space = pages.NewSpace(d, 5*d.Total)
	st.home.Init(pages.NewRange(d, st.space, d.Total+d.Total/4), st.space, st.index.shared.Index)
	st.defaultPool = st.newPool(nil, "default", snapshot.EagerPool, PoolOptions{})
	return h
}

// DefaultPool returns the pool of the allocations that name none.
func (h *Heap) DefaultPool() *Pool { return h.state.defaultPool }

// Err returns why the heap cannot be used, or nil.
func (h *Heap) Err() error { return cmp.Or(h.Closed(), h.Device.Failure()) }

// Closed returns why the heap was shut, or nil.
func (h *Heap) Closed() error {
	if h.open.Err() != nil {
		return context.Cause(h.open)
	}
	return nil
}

// Do runs f on a thread that is set up for driver calls.
func (h *Heap) Do(f func() error) error {
	h.inDo.Inc()
	defer h.inDo.Dec()
	if err := cmp.Or(h.Admit(), fault.Require("the function", f != nil)); err != nil {
		return err
	}
	return h.Device.Do(f)
}

// Exclusive runs f under the heap's lock, unless the heap cannot be used.
func (h *Heap) Exclusive(f func(*State) error) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.Err(); err != nil {
		return err
	}
	return f(&h.state)
}

// Inspect runs f under the heap's lock, even if the heap is closed or has failed.
func (h *Heap) Inspect(f func(*State)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f(&h.state)
}

// Heap returns the heap whose state this is.
func (st *State) Heap() *Heap { return st.heap }

// Unlocked runs f, which may wait for the device, without the heap's lock. Anything
// may change meanwhile, but the allocator does not finish closing before f returns.
func (st *State) Unlocked(f func()) {
	h := st.heap
	h.outside++
	defer func() {
		h.outside--
		h.returned.Broadcast()
	}()
	st.inUserCode(f)
}

// inUserCode runs f without the heap's lock. Unlike Unlocked it lets f close the allocator.
func (st *State) inUserCode(f func()) {
	st.heap.mu.Unlock()
	defer st.heap.mu.Lock()
	f()
}

// DeviceUse returns the device's free bytes and those that others hold, or -1 for
// both with an error.
func (st *State) DeviceUse() (free, outside int64, err error) {
	_, onDevice, err := st.store.Room(nil)
	if err != nil {
		return -1, -1, err
	}
	free = max(0, onDevice+st.store.Headroom) // managed memory can be owed more than is free
	return free, max(0, st.heap.Device.Total-free-st.store.Reserved()), nil
}

// Miniaturize lets a single-goroutine fuzzer reach every path on a tiny device. Pages are
// sized as if the device had roomScale times the room, no demand waits for another caller, and
// two trims are enough to start a regrowth.
func (st *State) Miniaturize(roomScale int64) {
	st.store.ScaleRoom(roomScale)
	st.patience, st.regrowth.eager = 0, true
}
