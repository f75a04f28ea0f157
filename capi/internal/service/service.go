//go:build linux

// Package service implements the C interface in pure Go, and package capi adds the cgo glue. gpumem.h documents
// each call.
//
// C refers to everything by plain numbers: addresses, stream handles and ids. The service maps those numbers to
// the allocators of several devices. It keeps only the numbers, the names of pools and each device's table of
// streams. All that is known about a buffer is kept by the allocator itself, which comments here call the core.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/shelf"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
)

// ErrLeaked is Close's report of buffers that were never freed.
var ErrLeaked = errors.New("gpumem: buffers were never freed")

// Service holds the state of the C interface: the devices, and the pools, graphs and streams that C has opened.
type Service struct {
	// driver is used to open each device on first use. It is nil if a Go program owns the allocators, and so opens
	// and closes them itself.
	driver cuda.Driver
	// Monitor is optional, and must be set before the first call. It returns a monitor that lists the other
	// processes on the devices, or nil. A query takes milliseconds, so only a failed allocation asks the monitor,
	// and snapshots do not.
	Monitor func() cuda.Monitor
	devices []*device // by ordinal
	finder  heap.Finder
	objects sync.Map // by ID; an entry changes under its device's lock
	closed  atomic.Bool
	history atomic.Int64 // the events to keep for each device
	// captures counts the open captures on all devices, apart from unannounced ones.
	captures atomic.Int32
	sharing  sharing
	// sleeping is held during SleepAll and WakeAll. asleep is set from the start of SleepAll until WakeAll has
	// succeeded.
	sleeping  sync.Mutex
	asleep    atomic.Bool
	hostCache atomic.Pointer[int64] // nil until it is set
	// spill is how many bytes each device may spill to the host. No allocation spills while spillPauses is above
	// 0.
	spill       atomic.Int64
	spillPauses atomic.Int32
}

// ID names a pool, a graph or a checkpoint.
type ID uint64

// lastID is global so that no two services use the same id. A graph's destructor may run after its service has
// closed, and pass the graph's id to a later service.
var lastID atomic.Uint64

type device struct {
	service *Service
	ordinal cuda.Device
	// shelves is nil if a Go program owns the allocator, since the program's own calls would never take shelved
	// buffers back.
	shelves *shelf.Shelves
	// These are set once, under mu, before opened is set.
	*alloc.Allocator
	heap   *heap.Heap
	opened atomic.Bool

	recent    atomic.Pointer[stream] // the stream used last, which saves taking mu to look in streams
	failures  atomic.Int64
	room      shelfRoom
	lastUsers atomic.Pointer[users]
	// hadElastic is set once C has allocated an elastic buffer. The counts of external buffers leave elastic
	// buffers out.
	hadElastic atomic.Bool
	// scratchCalls counts the calls in progress that record, lend or launch. Close fails while there are any. The
	// count rises only under mu.
	scratchCalls atomic.Int32
	// budgeting is set from BeginBudget until EndBudget. Both calls hold budgetMu.
	budgeting atomic.Bool
	budgetMu  sync.Mutex
	backlog

	// mu guards the fields below and the device's objects. It is taken before the core's locks, and is never held
	// across an allocation or a wait for the device.
	mu sync.Mutex
	// These settings are remembered so that they can be applied when the device is opened.
	limit, defaultLimit, headroom int64

	streams  map[cuda.Stream]*stream // the streams that last until they are retired
	fleeting map[fleetingKey]*stream
	captures []*openCapture
	visits   uint64

	pools       map[string]*pool        // the open pools, by name
	unannounced map[uint64]*unannounced // by the driver's number for the capture
	maybeOpen   map[*unannounced]struct{}
	works       []work // the C callbacks that are running
}

func newService(devices int, room *shelf.Room) *Service {
	s := &Service{sharing: sharing{imports: map[cuda.DevicePtr][]imported{}}}
	for ordinal := range cuda.Device(devices) {
		s.devices = append(s.devices, &device{
			service: s, ordinal: ordinal,
			streams: map[cuda.Stream]*stream{}, fleeting: map[fleetingKey]*stream{},
			pools: map[string]*pool{}, unannounced: map[uint64]*unannounced{}, maybeOpen: map[*unannounced]struct{}{},
		})
		s.devices[ordinal].shelves = shelf.New(room, ordinal, shelved{s.devices[ordinal]})
	}
	return s
}

func (d *device) attach(a *alloc.Allocator) {
	d.Allocator, d.heap = a, (*core.Allocator)(a).Heap()
	if d.shelves != nil {
		d.heap.KeepExternalsIn(d.shelves.Counts())
	}
	d.heap.Externals().Tallies(func(c *Counter) { *c = Counter{} }) // an earlier service may have counted
	d.opened.Store(true)
}

// Open returns a service with allocators of its own. room may be nil.
func Open(driver cuda.Driver, room *shelf.Room) (*Service, error) {
	count, err := driver.DeviceGetCount()
	if err != nil {
		return nil, err
	}
	s := newService(count, room)
	s.driver = driver
	return s, s.spillFromEnvironment()
}

// Over returns a service over a Go program's allocators.
func Over(allocators []*alloc.Allocator) (*Service, error) {
	byOrdinal, count := map[cuda.Device]*alloc.Allocator{}, 0
	for _, a := range allocators {
		h := core.OrRefusing((*core.Allocator)(a)).Heap()
		if err := h.Err(); err != nil {
			return nil, err
		}
		if byOrdinal[h.Device.Ordinal] != nil {
			return nil, fmt.Errorf("%w: two allocators are of device %d", alloc.ErrInvalid, h.Device.Ordinal)
		}
		byOrdinal[h.Device.Ordinal], count = a, max(count, int(h.Device.Ordinal)+1)
	}
	s := newService(count, nil)
	for ordinal, a := range byOrdinal {
		s.devices[ordinal].attach(a)
	}
	return s, nil
}

// Standalone reports whether the allocators are the service's own, and not a Go program's.
func (s *Service) Standalone() bool { return s.driver != nil }

// device returns a device, which may not be open yet. It does not run the device's backlog.
func (s *Service) device(ordinal cuda.Device) (*device, error) {
	if uint(ordinal) >= uint(len(s.devices)) || !s.Standalone() && !s.devices[ordinal].opened.Load() {
		return nil, fmt.Errorf("%w: there is no device %d", alloc.ErrInvalid, ordinal)
	}
	if s.closed.Load() {
		return nil, alloc.ErrClosed
	}
	return s.devices[ordinal], nil
}

// open returns a device, and opens it if this is its first use. It calls keepUp, so small buffers stay on their
// shelves.
func (s *Service) open(ordinal cuda.Device) (*device, error) {
	d, err := s.device(ordinal)
	if err != nil {
		return nil, err
	}
	d.keepUp()
	if d.opened.Load() {
		return d, nil
	}
	return d, d.locked(func() error {
		if d.opened.Load() {
			return nil
		}
		if s.asleep.Load() {
			return alloc.ErrAsleep
		}
		config := alloc.Config{Driver: s.driver, Device: d.ordinal, History: int(s.history.Load()), Limit: d.limit, Headroom: d.headroom, Spill: s.spill.Load()}
		if keep := s.hostCache.Load(); keep != nil {
			config.PinnedCache = cmp.Or(*keep, -1)
		}
		a, err := alloc.Open(config)
		if err == nil {
			err = (*core.Allocator)(a).Heap().SetDefaultLimit(d.defaultLimit)
			d.attach(a)
		}
		return err
	})
}

// locked runs f with mu held, unless the service is closed.
func (d *device) locked(f func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.service.closed.Load() {
		return alloc.ErrClosed
	}
	return f()
}

// ifInUse runs f under the device's lock if the device is open, and otherwise does nothing. It is for calls
// such as queries, which should not create a CUDA context on a device that nothing has used.
func (s *Service) ifInUse(ordinal cuda.Device, f func(*device) error) error {
	d, err := s.device(ordinal)
	if err != nil || !d.opened.Load() {
		return err
	}
	d.catchUp()
	return d.locked(func() error { return f(d) })
}

// inUseOrOpening is like inUse, but waits for any device that is being opened. Such a device may have missed a
// setting that the caller has just changed.
func (s *Service) inUseOrOpening(yield func(*device) bool) {
	for _, d := range s.devices {
		d.mu.Lock()
		opened := d.opened.Load()
		d.mu.Unlock()
		if opened && !yield(d) {
			return
		}
	}
}

// inUse yields the devices that are open.
func (s *Service) inUse(yield func(*device) bool) {
	for _, d := range s.devices {
		if d.opened.Load() && !yield(d) {
			return
		}
	}
}

// An object is the part common to everything that an ID names: pools, graphs and checkpoints.
type object struct {
	id     ID
	device *device
}

func (o object) home() *device { return o.device }

func (d *device) newObject() object { return object{ID(lastID.Inc()), d} }

// onObject runs f on the object with the given id, under its device's lock. If there is no such object of type
// T, it returns missing(id).
func onObject[T interface{ home() *device }](s *Service, id ID, missing func(ID) error, f func(T) error) error {
	stored, _ := s.objects.Load(id)
	found, ok := stored.(T)
	if !ok {
		return missing(id)
	}
	found.home().catchUp()
	return found.home().locked(func() error {
		if _, still := s.objects.Load(id); !still {
			return missing(id)
		}
		return f(found)
	})
}

// objectOf returns the object with the given id. It replaces onObject in calls that may wait, which must not
// hold the device's lock.
func objectOf[T interface{ home() *device }](s *Service, id ID, missing func(ID) error) (found T, err error) {
	err = onObject(s, id, missing, func(object T) error {
		found = object
		return nil
	})
	return found, err
}

// report logs an error that has no caller to return to, such as that of a deferred job.
func report(err error) {
	if err != nil {
		slog.Warn("gpumem: a deferred call failed", "error", err)
	}
}

// Close gives back all that C callers hold. During a capture it changes nothing
// and returns ErrBusy.
func (s *Service) Close() (closed bool, err error) {
	if err := s.shut(); err != nil {
		return false, err
	}
	for _, d := range s.devices {
		d.shelves.Close()
	}
	errs := []error{s.sharing.close()}
	for d := range s.inUse {
		d.catchUp()
		errs = append(errs, d.empty())
	}
	for d := range s.inUse {
		if s.Standalone() {
			errs = append(errs, d.Close())
		} else if unseen := d.heap.Device.UnseenWork(); unseen.Line != nil && !d.heap.Device.Capturing() {
			errs = append(errs, unseen.Wait(context.Background())) // so that the Go program can reuse all that C had
		}
	}
	return true, errors.Join(errs...)
}

// shut marks the service closed, so that every later call fails. It refuses while a capture, lent work or a
// launch is in progress.
func (s *Service) shut() error {
	for _, d := range s.devices {
		d.mu.Lock()
		defer d.mu.Unlock()
	}
	switch {
	case s.captures.Load() > 0:
		return fmt.Errorf("%w: a capture is open", alloc.ErrBusy)
	case slices.ContainsFunc(s.devices, func(d *device) bool { return d.scratchCalls.Load() > 0 }):
		return fmt.Errorf("%w: lent work or a launch is in progress", alloc.ErrBusy)
	case s.closed.Swap(true):
		return alloc.ErrClosed
	}
	return nil
}

// empty frees C's buffers on the device, which it reports as leaked, and closes C's pools and streams.
func (d *device) empty() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	var errs []error
	leaked := slices.DeleteFunc(d.heap.LiveBuffers(nil), func(b heap.Buffer) bool { return !b.External() })
	if len(leaked) > 0 {
		errs = append(errs, fmt.Errorf("%w: %d from the C interface on device %d", ErrLeaked, len(leaked), d.ordinal))
	}
	for _, b := range leaked {
		// A call that began before Close may have freed the buffer meanwhile.
		if err := b.Free(); !errors.Is(err, alloc.ErrFreed) {
			errs = append(errs, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(d.pools)) {
		errs = append(errs, d.pools[name].retire())
	}
	for _, u := range d.unannounced {
		errs = append(errs, u.close(true))
	}
	for _, st := range d.streams {
		errs = append(errs, d.retire(st))
	}
	for _, st := range d.fleeting {
		errs = append(errs, st.lease.Release())
	}
	if d.budgeting.Load() {
		d.heap.CancelBudget()
	}
	if d.defaultLimit > 0 { // a Go program would have no way to remove this limit
		errs = append(errs, d.heap.SetDefaultLimit(0))
	}
	return errors.Join(errs...)
}
