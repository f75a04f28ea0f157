package pages

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/streams"
	"github.com/gpumem/gpumem/segments"
)

// Page is physical memory, of PageSize or UnitSize.
type Page struct {
	Size   int64
	handle cuda.MemHandle // 0 while its pool sleeps
}

func (p *Page) suspended() bool { return p.handle == 0 }

// Store is all the physical memory held from the driver, and the limits on it.
// Pages that nobody maps are spare: they count as reserved, and are used before
// new ones are made.
type Store struct {
	Device *streams.Device
	// Paged is false on a device with no virtual memory.
	Paged bool
	// Limit is the most to reserve, or 0. Headroom is what to leave free.
	Limit, Headroom int64
	// Reserved is the bytes held now, and Peak the most since it was last set.
	Reserved, Peak int64
	// Changed is called with each change to Reserved.
	Changed func(delta int64)

	spare      map[int64][]*Page // by size
	spareBytes int64
	floors     []*Account // the accounts that have reserved ahead
}

func (s *Store) count(delta int64) {
	s.Reserved += delta
	s.Peak = max(s.Peak, s.Reserved)
	s.Changed(delta)
}

// Room returns how much more the limit allows, and how much the device has
// left beyond the headroom.
func (s *Store) Room() (underLimit, onDevice int64, err error) {
	underLimit = math.MaxInt64
	if s.Limit > 0 {
		underLimit = s.Limit - s.Reserved
	}
	err = s.Device.Do(func() (err error) {
		onDevice, _, err = s.Device.Driver.MemGetInfo()
		return err
	})
	return underLimit, onDevice - s.Headroom, err
}

// Spare returns the spare bytes that are not set aside for accounts other than
// payer, which may be nil. It is negative if those are owed more than there is.
func (s *Store) Spare(payer *Account) int64 {
	spare := s.spareBytes
	for _, a := range s.floors {
		if a != payer {
			spare -= a.Owed()
		}
	}
	return spare
}

// SpareBytes returns all spare bytes, set aside or not.
func (s *Store) SpareBytes() int64 { return s.spareBytes }

// Admit checks that payer can have size bytes, so that a hopeless request does
// not first fill the device.
func (s *Store) Admit(size int64, payer *Account) error {
	growth := size - s.Spare(payer)
	if growth <= 0 {
		return nil
	}
	if s.Limit > 0 && s.Reserved+growth > s.Limit {
		return OverLimit
	}
	_, onDevice, err := s.Room()
	if err == nil && growth > onDevice {
		return DeviceFull
	}
	return err
}

// Take returns a page of each size, or none.
func (s *Store) Take(sizes []int64, payer *Account) ([]*Page, error) {
	var total int64
	for _, size := range sizes {
		total += size
	}
	if err := s.Admit(total, payer); err != nil {
		return nil, err
	}
	pages, usable := make([]*Page, len(sizes)), s.Spare(payer)
	for i, size := range sizes {
		if usable >= size && len(s.spare[size]) > 0 {
			pages[i], usable, total = s.popSpare(size), usable-size, total-size
		}
	}
	s.dropSpare(min(total, usable)) // these are of the wrong size
	for i, size := range sizes {
		if pages[i] != nil {
			continue
		}
		page, err := s.create(size)
		if err != nil {
			s.Put(slices.DeleteFunc(pages, func(p *Page) bool { return p == nil })...)
			return nil, err
		}
		pages[i] = page
	}
	return pages, nil
}

// Put makes unmapped pages spare.
func (s *Store) Put(pages ...*Page) {
	if s.spare == nil {
		s.spare = map[int64][]*Page{}
	}
	for _, p := range pages {
		if !p.suspended() {
			s.spare[p.Size] = append(s.spare[p.Size], p)
			s.spareBytes += p.Size
		}
	}
}

func (s *Store) popSpare(size int64) *Page {
	list := s.spare[size]
	s.spare[size], s.spareBytes = list[:len(list)-1], s.spareBytes-size
	return list[len(list)-1]
}

func (s *Store) dropSpare(bytes int64) {
	for _, size := range []int64{UnitSize, PageSize} {
		for ; bytes > 0 && len(s.spare[size]) > 0; bytes -= size {
			s.Suspend(s.popSpare(size))
		}
	}
}

// Trim releases spare pages that are not set aside, until at most keep bytes
// are reserved.
func (s *Store) Trim(keep int64) {
	if excess := min(s.Reserved-keep, s.Spare(nil)); excess > 0 {
		s.dropSpare(excess)
		s.KeepFloors() // a full page may have gone where a part of it was set aside
	}
}

// Close releases the spare pages and forgets the rest, which the caller frees.
func (s *Store) Close() {
	s.dropSpare(s.spareBytes)
	s.Reserved, s.floors = 0, nil
}

func (s *Store) create(size int64) (*Page, error) {
	page := &Page{Size: size}
	err := s.acquire("create a page", size, func() (err error) {
		page.handle, err = s.Device.Driver.MemCreate(size, s.Device.Ordinal)
		return err
	})
	return page, err
}

func (s *Store) acquire(what string, size int64, call func() error) error {
	err := s.Device.Do(call)
	if err == nil {
		s.count(size)
	}
	return driverError(what, err)
}

// driverError makes the driver's lack of memory a Shortage, like our own.
func driverError(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, cuda.ErrOutOfMemory):
		return DeviceFull
	}
	return fmt.Errorf("%s: %w", what, err)
}

// Suspend releases an unmapped page's memory.
func (s *Store) Suspend(p *Page) {
	if !p.suspended() {
		s.Device.Undo(func() error { return s.Device.Driver.MemRelease(p.handle) })
		p.handle = 0
		s.count(-p.Size)
	}
}

// Resume gives memory to every suspended page, or to none.
func (s *Store) Resume(pages []*Page, payer *Account) error {
	sizes := make([]int64, len(pages))
	for i, p := range pages {
		sizes[i] = p.Size
	}
	fresh, err := s.Take(sizes, payer)
	for i, p := range fresh {
		pages[i].handle = p.handle
	}
	return err
}

// AllocPlain returns memory that has its own addresses.
func (s *Store) AllocPlain(size int64, payer *Account) (segments.Span, error) {
	if err := s.Admit(size, payer); err != nil {
		return segments.Span{}, err
	}
	s.dropSpare(min(size, s.Spare(payer)))
	span := segments.Span{Size: size}
	err := s.acquire("allocate a plain segment", size, func() (err error) {
		span.Addr, err = s.Device.Driver.MemAlloc(size)
		return err
	})
	return span, err
}

// FreePlain frees plain memory. That waits for the device, so it happens inside
// unlocked, which must drop the caller's locks around the call that it is given.
func (s *Store) FreePlain(span segments.Span, unlocked func(func())) {
	unlocked(func() { s.Device.Undo(func() error { return s.Device.Driver.MemFree(span.Addr) }) })
	s.count(-span.Size)
}
