package pages

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Page is physical memory: a whole number of units, up to MaxPageSize.
type Page struct {
	Size   int64
	handle cuda.MemHandle // 0 while the page is suspended, which means that it has no memory
	serial uint64         // identifies the memory behind handle: see [Page.Serial]
	onHost bool
}

func (p *Page) suspended() bool { return p.handle == 0 }

// Store is all the physical memory held from the driver, and the limits on it.
// Pages that nobody maps are spare: they count as reserved, and are used before
// new ones are made.
type Store struct {
	Device *timeline.Device
	// Paged is false on a device with no virtual memory.
	Paged bool
	// Headroom is what to leave free on the device.
	Headroom int64
	// Events records each change to the reserved bytes in the history.
	Events *history.Common

	limit int64 // the most to reserve, or 0
	// main and apart sum the bytes of the pools on each side: see [Store.Open]. Only main has a limit.
	main, apart Account
	// allocations counts the driver's allocations, each of which is a page or a whole segment.
	// bytes counts their sizes.
	allocations, bytes Counter
	managed            int64 // the part of bytes that is managed memory
	roomScale          int64 // see ScaleRoom

	spare      [MaxPageSize/UnitSize + 1][]*Page // by their number of units
	spareBytes int64
	outside    int64      // roughly what others held of the device at the last growth
	others     int64      // what others held at the last call of Room, for its next estimate
	floors     []*Account // the accounts that have a floor: see SetFloor
	host       hostPages
}

// A Counter is an amount that rises and falls.
type Counter struct{ Current, Peak, Added, Removed int64 }

// Change moves the amount by n.
func (c *Counter) Change(n int64) {
	c.Current, c.Added, c.Removed = c.Current+n, c.Added+max(n, 0), c.Removed+max(-n, 0)
	c.Peak = max(c.Peak, c.Current)
}

// count notes that the driver has made or released one allocation.
func (s *Store) count(delta int64) {
	action := snapshot.Reserve
	if delta < 0 {
		action = snapshot.Release
	}
	s.allocations.Change(int64(cmp.Compare(delta, 0)))
	s.bytes.Change(delta)
	s.Events.Add(snapshot.Event{Action: action, Size: max(delta, -delta), Stream: snapshot.NoStream})
}

// Reserved returns the bytes that are held from the driver.
func (s *Store) Reserved() int64 { return s.bytes.Current }

// Peak returns the most that has been reserved since [Store.ResetPeaks].
func (s *Store) Peak() int64 { return s.bytes.Peak }

// ResetPeaks makes each peak the current value.
func (s *Store) ResetPeaks() {
	s.allocations.Peak, s.bytes.Peak, s.host.bytes.Peak = s.allocations.Current, s.bytes.Current, s.host.bytes.Current
}

// Counters returns the counters of the driver's allocations and of their bytes. Each allocation is
// a page or a whole segment.
func (s *Store) Counters() (allocations, bytes Counter) { return s.allocations, s.bytes }

// ResetCounters calls reset on each of [Store.Counters].
func (s *Store) ResetCounters(reset func(*Counter)) {
	reset(&s.allocations)
	reset(&s.bytes)
}

// SetLimit changes the most to reserve. 0 means no limit.
func (s *Store) SetLimit(bytes int64) { s.limit = bytes }

// SetDefaultLimit sets the store's second limit, which stands for PyTorch's memory fraction. It
// applies only to the pools on the main side: see [Store.Open]. 0 means no limit.
func (s *Store) SetDefaultLimit(bytes int64) { s.main.limit = bytes }

// Limit returns the limit that all pools share, or 0.
func (s *Store) Limit() int64 { return s.limit }

// LeastLimit returns the smaller of the store's two limits, or 0 if there is neither.
func (s *Store) LeastLimit() int64 {
	return min(cmp.Or(s.limit, s.main.limit), cmp.Or(s.main.limit, s.limit))
}

// DefaultBytes returns the bytes that count towards the limit of [Store.SetDefaultLimit]. While the
// exempt pools hold nothing, all reserved bytes count. Otherwise only the bytes that the main
// side's pools own count, because the exempt pools may be the cause of any idle or stranded memory.
func (s *Store) DefaultBytes() int64 {
	if s.apart.bytes > 0 {
		return s.main.bytes
	}
	return s.Reserved()
}

// LimitFor returns the limit on reserved bytes that applies when payer grows, or 0 if there is
// none. payer is the account of the pool that wants the memory, and may be nil.
func (s *Store) LimitFor(payer *Account) int64 {
	if s.apart.bytes > 0 || payer != nil && payer.side == &s.apart {
		return s.limit
	}
	return s.LeastLimit()
}

// underLimit returns how many more bytes may be reserved under LimitFor(payer).
func (s *Store) underLimit(payer *Account) int64 {
	return cmp.Or(s.LimitFor(payer), math.MaxInt64) - s.Reserved()
}

// Room returns how much more the limits allow payer, which may be nil, and how much the device has
// left beyond the headroom.
func (s *Store) Room(payer *Account) (underLimit, onDevice int64, err error) {
	var total int64
	err = s.Device.Do(func() (err error) {
		onDevice, total, err = cuda.FreeMemory(s.Device.Driver, s.Device.Integrated)
		return err
	})
	if err == nil {
		// The driver reports managed memory as free until it has moved to the device, and does not
		// say how much has moved. So assume that others hold as much as they did last time, within
		// the bounds that the driver's figure allows.
		least := total - onDevice - s.Reserved()
		s.others = min(max(s.others, least), least+s.managed)
		onDevice = total - s.Reserved() - s.others
	}
	return s.underLimit(payer), onDevice - s.Headroom, err
}

// Capacity returns the most that could be reserved, as of the last call of [Store.Room]. It makes no driver call.
func (s *Store) Capacity() int64 {
	return min(s.Device.Total-s.Headroom-s.others, cmp.Or(s.LeastLimit(), math.MaxInt64))
}

// Spare returns the spare bytes that payer, which may be nil, can use: those that are not set aside
// for other accounts' floors. It is negative if those accounts are owed more than all spare bytes.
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
	if growth > s.underLimit(payer) {
		return OverLimit
	}
	_, onDevice, err := s.Room(nil)
	if err != nil {
		return err
	}
	s.noteOutside(onDevice + s.Headroom)
	if growth > onDevice {
		return DeviceFull
	}
	return nil
}

// Take returns pages that add up to each length in turn, or no pages on an error. A new page is at
// most largest bytes, and smaller if little room is left.
func (s *Store) Take(lengths []int64, largest int64, payer *Account) ([]*Page, error) {
	if err := s.Admit(Sum(lengths), payer); err != nil {
		return nil, err
	}
	return s.obtain(s.cut(lengths, largest, payer), payer)
}

// TakeSizes returns a page of each size, or none.
func (s *Store) TakeSizes(sizes []int64, payer *Account) ([]*Page, error) {
	if err := s.Admit(Sum(sizes), payer); err != nil {
		return nil, err
	}
	return s.obtain(sizes, payer)
}

// Sum adds sizes up.
func Sum(sizes []int64) (total int64) {
	for _, size := range sizes {
		total += size
	}
	return total
}

// SizeOf adds the sizes of pages up.
func SizeOf(pages []*Page) (total int64) {
	for _, p := range pages {
		total += p.Size
	}
	return total
}

func (s *Store) obtain(sizes []int64, payer *Account) ([]*Page, error) {
	total := Sum(sizes)
	pages, usable := make([]*Page, len(sizes)), s.Spare(payer)
	for i, size := range sizes {
		if usable >= size && len(s.spare[size/UnitSize]) > 0 {
			pages[i], usable, total = s.popSpare(size), usable-size, total-size
		}
	}
	s.dropSpare(min(total, usable)) // release spare pages of the wrong sizes, to make room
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

// Put makes unmapped pages spare, and releases those that are on the host.
func (s *Store) Put(pages ...*Page) {
	for _, p := range pages {
		if p.onHost {
			s.Suspend(p)
		} else if !p.suspended() {
			s.spare[p.Size/UnitSize] = append(s.spare[p.Size/UnitSize], p)
			s.spareBytes += p.Size
		}
	}
}

func (s *Store) popSpare(size int64) *Page {
	list := s.spare[size/UnitSize]
	s.spare[size/UnitSize], s.spareBytes = list[:len(list)-1], s.spareBytes-size
	return list[len(list)-1]
}

func (s *Store) dropSpare(bytes int64) {
	for size := int64(UnitSize); size <= MaxPageSize; size += UnitSize {
		for ; bytes > 0 && len(s.spare[size/UnitSize]) > 0; bytes -= size {
			s.Suspend(s.popSpare(size))
		}
	}
}

// Trim releases spare pages that are not set aside, until at most keep bytes
// are reserved.
func (s *Store) Trim(keep int64) {
	if excess := min(s.Reserved()-keep, s.Spare(nil)); excess > 0 {
		s.dropSpare(excess)
		s.KeepFloors() // a released page may have been partly set aside for a floor
	}
}

// Close releases the spare pages and forgets the rest, which the caller frees.
func (s *Store) Close() {
	s.dropSpare(s.spareBytes)
	s.bytes.Current, s.managed, s.floors = 0, 0, nil
}

func (s *Store) create(size int64) (*Page, error) {
	page := &Page{Size: size, serial: lastSerial.Add(1)}
	err := s.acquire("create a page", size, func() (err error) {
		page.handle, err = s.Device.Driver.MemCreateWithOptions(size, s.Device.Ordinal, s.Device.PageOptions)
		return err
	})
	return page, err
}

func (s *Store) acquire(what string, size int64, call func() error) error {
	if s.managed > 0 { // the driver counts managed memory that has not moved to the device as free
		if err := s.checkRoom(size); err != nil {
			return err
		}
	}
	err := s.Device.Do(call)
	if err == nil {
		s.count(size)
	}
	return driverError(what, err)
}

func (s *Store) checkRoom(size int64) error {
	_, onDevice, err := s.Room(nil)
	if err == nil && size > onDevice {
		return DeviceFull
	}
	return err
}

// driverError makes the driver's lack of memory a Shortage, like our own.
func driverError(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case cuda.IsOutOfMemory(err):
		return DeviceFull
	}
	return fmt.Errorf("%s: %w", what, err)
}

// Suspend releases an unmapped page's memory. The Page keeps its size, so that Resume can give it
// new memory.
func (s *Store) Suspend(p *Page) {
	if p.suspended() {
		return
	}
	s.Device.Undo(func() error { return s.Device.Driver.MemRelease(p.handle) })
	if p.handle = 0; p.onHost {
		s.host.bytes.Change(-p.Size)
	} else {
		s.count(-p.Size)
	}
}

// Resume gives device memory to every suspended page, or to none.
func (s *Store) Resume(pages []*Page, payer *Account) error {
	sizes := make([]int64, len(pages))
	for i, p := range pages {
		sizes[i] = p.Size
	}
	fresh, err := s.TakeSizes(sizes, payer)
	for i, p := range fresh {
		*pages[i] = *p
	}
	return err
}

// AllocWhole allocates a plain (cuMemAlloc) or managed segment, which comes with its own addresses.
// It refuses managed memory beyond what the device has free. The driver would grant that, but it
// can hang the device.
func (s *Store) AllocWhole(kind snapshot.SegmentKind, size int64, payer *Account) (segments.Span, error) {
	if err := s.Admit(size, payer); err != nil {
		return segments.Span{}, err
	}
	s.dropSpare(min(size, s.Spare(payer)))
	what, allocate := "allocate a plain segment", s.Device.Driver.MemAlloc
	if kind == snapshot.Managed {
		if err := s.checkRoom(size); err != nil {
			return segments.Span{}, err
		}
		what, allocate = "allocate managed memory", s.Device.Driver.MemAllocManaged
	}
	span := segments.Span{Size: size}
	err := s.acquire(what, size, func() (err error) {
		span.Addr, err = allocate(size)
		return err
	})
	if err == nil && kind == snapshot.Managed {
		s.managed += size
	}
	return span, err
}

// FreeWhole undoes AllocWhole. The driver call waits for the device, so FreeWhole passes the call
// to unlocked, which must drop the caller's locks while it runs.
func (s *Store) FreeWhole(kind snapshot.SegmentKind, span segments.Span, unlocked func(func())) {
	unlocked(func() { s.Device.Undo(func() error { return s.Device.Driver.MemFree(span.Addr) }) })
	s.count(-span.Size)
	if kind == snapshot.Managed {
		s.managed -= span.Size
	}
}
