//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

var errUnseenStream = fmt.Errorf("%w: an elastic buffer with %s", alloc.ErrUnsupported, unseen)

// AllocElastic returns the address of a new elastic buffer.
func (s *Service) AllocElastic(on Stream, size int64, from ID) (cuda.DevicePtr, error) {
	d, err := s.open(on.Device)
	if err != nil {
		return 0, err
	}
	lease, err := d.lasting(on, errUnseenStream)
	if err != nil {
		return 0, err
	}
	var e alloc.Elastic
	if from == 0 {
		e, err = alloc.Stream(lease).AllocElastic(size)
	} else if p, missing := d.pool(from); missing != nil {
		err = missing
	} else if p.graphs != nil {
		err = fmt.Errorf("%w: an elastic buffer in graph pool %q", alloc.ErrUnsupported, p.name)
	} else {
		e, err = (*alloc.Pool)(p.handle).AllocElastic(alloc.Stream(lease), size)
	}
	if err != nil {
		return 0, err
	}
	d.hadElastic.Store(true)
	b := heap.Buffer(e.Buffer())
	err = b.With(func(c *heap.Cache, i blocks.Index) error {
		c.MarkExternal(i)
		return nil
	})
	if err != nil {
		return 0, errors.Join(err, e.Free())
	}
	return s.handOut(b)
}

func (s *Service) findElastic(p cuda.DevicePtr) (e alloc.Elastic, d *device, err error) {
	b, d, err := s.find(p)
	if err == nil {
		e, err = alloc.Buffer(b).Elastic()
	}
	return e, d, err
}

// Back gives memory to a range of an elastic buffer.
func (s *Service) Back(p cuda.DevicePtr, on Stream, offset, size int64) error {
	e, d, err := s.findElastic(p)
	if err != nil {
		return err
	}
	lease, err := d.lasting(on, errUnseenStream)
	if err != nil {
		return err
	}
	d.catchUp()
	return d.withRetry(func() error { return e.Back(alloc.Stream(lease), offset, size) })
}

// GiveBack frees the memory of a range of an elastic buffer.
func (s *Service) GiveBack(p cuda.DevicePtr, offset, size int64) error {
	e, _, err := s.findElastic(p)
	if err != nil {
		return err
	}
	return e.GiveBack(offset, size)
}

// BeginBudget begins to measure a warm-up.
func (s *Service) BeginBudget(ordinal cuda.Device) error {
	d, err := s.open(ordinal)
	if err != nil {
		return err
	}
	d.budgetMu.Lock()
	defer d.budgetMu.Unlock()
	if d.budgeting.Swap(true) {
		return fmt.Errorf("%w: another budget is being made", alloc.ErrBusy)
	}
	d.shelves.Reset() // the budget must see each free, so C may not shelve any
	d.catchUpWithPeers()
	err = d.heap.BeginBudget(context.Background())
	d.budgeting.Store(err == nil)
	return err
}

// EndBudget ends the warm-up, sets aside the memory that it needed, and stores in bytes what is left for
// elastic buffers. If bytes is nil, it only cancels the budget.
func (s *Service) EndBudget(ordinal cuda.Device, bytes *int64) error {
	d, err := s.device(ordinal)
	if err != nil {
		return err
	}
	d.budgetMu.Lock()
	defer d.budgetMu.Unlock()
	if !d.budgeting.Load() {
		return fmt.Errorf("%w: no budget has begun", alloc.ErrInvalid)
	}
	defer d.budgeting.Store(false)
	if d.catchUpWithPeers(); bytes == nil {
		d.heap.CancelBudget()
		return nil
	}
	*bytes, err = d.heap.EndBudget(context.Background())
	return err
}
