//go:build linux

// Package service is all of the C interface but the C. It puts the allocators of
// several devices behind plain numbers: addresses, stream handles and ids.
// gpumem.h documents each call.
package service

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	graphs "github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// ErrLeaked is Close's report of buffers that were never freed.
var ErrLeaked = errors.New("gpumem: buffers were never freed")

// Service is what C callers have allocated, opened and captured.
type Service struct {
	// driver opens each device on first use. It is nil if the allocators are a Go
	// program's, which then closes them too.
	driver cuda.Driver
	queue  *Queue

	// mu guards the fields below and all that they point to. It is never held
	// across a call that may wait for the device, such as an allocation.
	mu          sync.Mutex
	closed      bool
	devices     []*device // by ordinal; nil until used
	buffers     map[cuda.DevicePtr]buffer
	limits      map[cuda.Device]int64 // for the devices that are opened later
	unannounced map[ID]*unannounced
	pools       map[ID]*pool // the open ones
	graphs      map[ID]*graph
	recorded    map[ID]recordedGraph
	checkpoints map[ID]*checkpoint
	imports     map[cuda.DevicePtr]imported
	exports     *exporter
	lastID      ID
	captures    int // that are open
	multiStream int // live buffers that other streams use
	history     int // the events to keep for each device

	anyFinished atomic.Bool
	finishedMu  sync.Mutex // a leaf, since the driver's own threads take it
	finished    []ID       // graphs to close
}

// ID names a pool, a graph or a checkpoint.
type ID uint64

type device struct {
	*alloc.Allocator
	heap    *heap.Heap
	ordinal cuda.Device

	streams     map[cuda.Stream]*stream // those that last until they are retired
	recent      *stream                 // with its flags, saves looking in streams
	recentFlags StreamFlags
	fleeting    map[fleetingKey]*stream
	inCapture   map[cuda.Stream]*stream // the fleeting ones that captures keep
	visits      uint64

	pools       map[string][]*pool // those that are open or have buffers, oldest first
	captures    []*graph
	unannounced map[uint64]*unannounced // by the driver's number for the capture
	maybeOpen   map[*unannounced]struct{}
	works       []*work // those in progress

	counts               counts
	freeBlocks, stranded Counter
	atReset              totals
	notes                []note
}

// wholeNow returns a fence after all the work that the device has now.
func (d *device) wholeNow() timeline.Fences { return timeline.Fences{d.heap.Device.Whole().Now()} }

func newService(devices int, queue *Queue) *Service {
	return &Service{
		queue: queue, devices: make([]*device, devices),
		buffers: map[cuda.DevicePtr]buffer{}, limits: map[cuda.Device]int64{}, unannounced: map[ID]*unannounced{}, imports: map[cuda.DevicePtr]imported{},
		pools: map[ID]*pool{}, graphs: map[ID]*graph{}, recorded: map[ID]recordedGraph{}, checkpoints: map[ID]*checkpoint{},
	}
}

func newDevice(a *alloc.Allocator, ordinal cuda.Device) *device {
	return &device{
		Allocator: a, heap: (*core.Allocator)(a).Heap(), ordinal: ordinal,
		streams: map[cuda.Stream]*stream{}, fleeting: map[fleetingKey]*stream{}, inCapture: map[cuda.Stream]*stream{},
		pools: map[string][]*pool{}, unannounced: map[uint64]*unannounced{}, maybeOpen: map[*unannounced]struct{}{},
	}
}

// Open returns a service with allocators of its own.
func Open(driver cuda.Driver, queue *Queue) (*Service, error) {
	count, err := driver.DeviceGetCount()
	if err != nil {
		return nil, err
	}
	s := newService(count, queue)
	s.driver = driver
	s.updateQueue()
	return s, nil
}

// Over returns a service over a Go program's allocators.
func Over(allocators []*alloc.Allocator, queue *Queue) (*Service, error) {
	s := newService(0, queue)
	for _, a := range allocators {
		var ordinal cuda.Device
		err := a.Do(func() (err error) {
			ordinal, err = a.Driver().CtxGetDevice()
			return err
		})
		if err != nil {
			return nil, err
		}
		s.devices = append(s.devices, make([]*device, max(0, int(ordinal)+1-len(s.devices)))...)
		if s.devices[ordinal] != nil {
			return nil, fmt.Errorf("%w: two allocators are of device %d", alloc.ErrInvalid, ordinal)
		}
		s.devices[ordinal] = newDevice(a, ordinal)
	}
	return s, nil
}

// catchUp does what callers have left for later. It comes first whenever mu is taken.
func (s *Service) catchUp() error {
	if s.closed {
		return alloc.ErrClosed
	}
	if s.queue.waiting() {
		s.drain()
	}
	if s.anyFinished.Load() {
		s.closeFinishedGraphs()
	}
	return nil
}

// locked runs f with mu held.
func (s *Service) locked(f func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.catchUp(); err != nil {
		return err
	}
	return f()
}

// onDevice runs f with mu held, opening the device if need be.
func (s *Service) onDevice(ordinal cuda.Device, f func(*device) error) error {
	return s.locked(func() error {
		d, err := s.device(ordinal)
		if err != nil {
			return err
		}
		return f(d)
	})
}

// open returns a device, for a call that may wait and so must not hold mu.
func (s *Service) open(ordinal cuda.Device) (opened *device, err error) {
	err = s.onDevice(ordinal, func(d *device) error {
		opened = d
		return nil
	})
	return opened, err
}

// ifInUse is onDevice for questions, which should not make a context on a device
// that nothing has used: there it does nothing.
func (s *Service) ifInUse(ordinal cuda.Device, f func(*device) error) error {
	return s.locked(func() error {
		if err := s.checkOrdinal(ordinal); err != nil || s.devices[ordinal] == nil {
			return err
		}
		return f(s.devices[ordinal])
	})
}

func (s *Service) checkOrdinal(ordinal cuda.Device) error {
	if ordinal < 0 || int(ordinal) >= len(s.devices) || s.driver == nil && s.devices[ordinal] == nil {
		return fmt.Errorf("%w: there is no device %d", alloc.ErrInvalid, ordinal)
	}
	return nil
}

func (s *Service) device(ordinal cuda.Device) (*device, error) {
	if err := s.checkOrdinal(ordinal); err != nil {
		return nil, err
	}
	if s.devices[ordinal] == nil {
		a, err := alloc.Open(alloc.Config{Driver: s.driver, Device: ordinal, History: s.history, Limit: s.limits[ordinal]})
		if err != nil {
			return nil, err
		}
		s.devices[ordinal] = newDevice(a, ordinal)
	}
	return s.devices[ordinal], nil
}

func (s *Service) devicesInUse() (used []*device) {
	for _, d := range s.devices {
		if d != nil {
			used = append(used, d)
		}
	}
	return used
}

func (s *Service) newID() ID {
	s.lastID++
	return s.lastID
}

// report logs the failure of work that its caller is no longer there to hear of.
func report(err error) {
	if err != nil {
		slog.Warn("gpumem: a deferred call failed", "error", err)
	}
}

// Close gives back all that C callers hold. During a capture it changes nothing
// and returns ErrBusy.
func (s *Service) Close() (closed bool, err error) {
	var errs []error
	var devices []*device
	err = s.locked(func() error {
		if s.captures > 0 {
			return fmt.Errorf("%w: a capture is open", alloc.ErrBusy)
		}
		if slices.ContainsFunc(s.devicesInUse(), func(d *device) bool { return len(d.works) > 0 }) {
			return fmt.Errorf("%w: lent work is running", alloc.ErrBusy)
		}
		s.closed, devices = true, s.devicesInUse()
		s.updateQueue()
		s.exports.stop()
		if len(s.buffers) > 0 {
			errs = append(errs, fmt.Errorf("%w: %d from the C interface", ErrLeaked, len(s.buffers)))
		}
		for p := range s.buffers {
			errs = append(errs, s.free(p, 0))
		}
		for _, p := range s.pools {
			errs = append(errs, s.retirePool(p))
		}
		for _, u := range s.unannounced {
			errs = append(errs, (*graphs.Pool)(u.pool).FollowWholeDevice(), s.closeUnannounced(u))
		}
		for _, d := range devices {
			for _, st := range d.streams {
				errs = append(errs, d.retire(st))
			}
			for _, st := range d.fleeting {
				errs = append(errs, st.lease.Release())
			}
		}
		return nil
	})
	if err != nil {
		return false, err
	}
	for _, m := range s.imports { // nothing changes them any more
		errs = append(errs, m.close())
	}
	for _, d := range devices { // so that a Go program's allocator can reuse all that C had
		if d.heap.Device.UnseenWork().Line != nil && s.driver == nil {
			errs = append(errs, d.Synchronize())
		}
	}
	if s.driver != nil {
		for _, d := range devices {
			errs = append(errs, d.Close())
		}
	}
	return true, errors.Join(errs...)
}
