//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/sleep"
	"github.com/gpumem/gpumem/pools"
)

// Sleep puts a pool to sleep.
func (s *Service) Sleep(id ID, contents alloc.Contents) error {
	return s.withPool(id, func(p *pool) error {
		defer p.device.boundPinned()()
		return (*alloc.Pool)(p.handle).Sleep(context.Background(), contents)
	})
}

// Wake wakes a pool.
func (s *Service) Wake(id ID) error {
	return s.withPool(id, func(p *pool) error { return p.device.withRetry((*alloc.Pool)(p.handle).Wake) })
}

// MarkChanged makes a pool's next sleep copy the buffer at an address, or all if that is 0.
func (s *Service) MarkChanged(id ID, address cuda.DevicePtr) error {
	return s.withPool(id, func(p *pool) error {
		if p.graphs != nil {
			return fmt.Errorf("%w: pool %q is for graphs", alloc.ErrInvalid, p.name)
		} else if address == 0 {
			return (*alloc.Pool)(p.handle).MarkChanged()
		}
		b, _, err := s.find(address)
		if err != nil {
			return err
		}
		return (*alloc.Pool)(p.handle).MarkChanged(alloc.Buffer(b))
	})
}

// boundPinned is called before a sleep, and the function that it returns is called afterwards. If the sleep had
// to pin more host memory, the idle pinned buffers did not suit it, and they are released. Otherwise a program
// whose contents keep growing would leave more and more of them behind.
func (d *device) boundPinned() (after func()) {
	host := (*core.Allocator)(d.Allocator).Host()
	before, _ := host.Bytes()
	return func() {
		if now, _ := host.Bytes(); now > before && d.service.Standalone() {
			_, _ = host.Trim(0) // if the device has failed, the next call reports it
		}
	}
}

// coreIDs returns the core's ids of some open pools.
func (s *Service) coreIDs(of []ID) (ids []pools.ID, err error) {
	for _, id := range of {
		p, err := objectOf[*pool](s, id, errNoPool)
		if err != nil {
			return nil, err
		}
		ids = append(ids, p.handle.ID())
	}
	return ids, nil
}

// SleepAll puts every device to sleep, or none.
func (s *Service) SleepAll(discard []ID) (total sleep.Slept, err error) {
	ids, err := s.coreIDs(discard)
	if err != nil {
		return total, err
	}
	s.sleeping.Lock()
	defer s.sleeping.Unlock()
	wasAsleep := s.asleep.Load() // true after a wake that found room on only some devices
	s.setAsleep(true)
	awake := slices.DeleteFunc(slices.Collect(s.inUse), func(d *device) bool { return wasAsleep && d.heap.Asleep() })
	if wasAsleep && len(awake) == 0 {
		return total, alloc.ErrAsleep
	}
	// Each device saves its contents and then recurses to the next device. It releases its memory only once that
	// call has succeeded, so a failure to save leaves every device awake.
	var sleepEach func([]*device) error
	sleepEach = func(rest []*device) error {
		if len(rest) == 0 {
			return nil
		}
		d := rest[0]
		d.catchUpWithPeers()
		defer d.boundPinned()()
		slept, err := (*core.Allocator)(d.Allocator).Sleeper().SleepAll(context.Background(), d.heap, ids, func() error { return sleepEach(rest[1:]) })
		total.Add(slept)
		return err
	}
	if err = sleepEach(awake); err != nil {
		s.setAsleep(wasAsleep)
	}
	return total, err
}

// setAsleep marks the service as asleep or awake. While it is asleep, no device may be opened, and C may not
// allocate from the shelves. The caller holds s.sleeping.
func (s *Service) setAsleep(asleep bool) {
	if s.asleep.Swap(asleep) == asleep {
		return
	}
	pause := -1
	if asleep {
		pause = 1
	}
	for _, d := range s.devices {
		d.mu.Lock() // waits for a device that is being opened, so that inUse yields it afterwards
		d.shelves.Pause(pause)
		d.mu.Unlock()
	}
}

// WakeAll wakes every device that has room.
func (s *Service) WakeAll(leave []ID) error {
	ids, err := s.coreIDs(leave)
	if err != nil {
		return err
	}
	s.sleeping.Lock()
	defer s.sleeping.Unlock()
	for d := range s.inUse {
		d.catchUpWithPeers()
		err = errors.Join(err, d.Wake(context.Background(), ids...))
	}
	if err == nil {
		s.setAsleep(false)
	}
	return err
}

// CheckAwake fails if a launch of the graph would touch memory that is asleep. If id does not name a graph from
// BeginCapture, the graph might use any memory, so CheckAwake fails if any pool in use is asleep.
func (s *Service) CheckAwake(id ID) (err error) {
	stored, _ := s.objects.Load(id)
	if g, known := stored.(*graph); known {
		return g.device.locked(func() error {
			if g.open != nil {
				return fmt.Errorf("%w: the graph's capture has not ended", alloc.ErrCapturing)
			}
			return g.CheckAwake()
		})
	}
	for d := range s.inUse {
		d.keepUp()
		d.heap.Inspect(func(st *heap.State) {
			for _, p := range st.Pools() {
				if p.Awake() || err != nil {
					continue
				}
				if stats := st.PoolStats(p); stats.Handles > 0 {
					err = fmt.Errorf("%w: the graph may use pool %q", alloc.ErrAsleep, p.Name)
				} else if stats.Live > 0 {
					err = fmt.Errorf("%w: the graph may use pool %q, which was closed in its sleep and still has buffers", alloc.ErrAsleep, p.Name)
				}
			}
		})
	}
	return err
}

// SetHostCache bounds each device's idle pinned memory.
func (s *Service) SetHostCache(bytes int64) error {
	err := fault.NotNegative("the size to keep", bytes)
	if err != nil {
		return err
	}
	s.hostCache.Store(&bytes)
	for d := range s.inUseOrOpening {
		err = errors.Join(err, (*core.Allocator)(d.Allocator).Host().SetKeep(bytes))
	}
	return err
}
