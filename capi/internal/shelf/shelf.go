// Package shelf lets C allocate and free small buffers without entering Go, which costs more
// than either call.
//
// Go adds each new buffer to a table in C's memory. When the program frees one that is there,
// C counts it and pushes it on a shelf, from which the next request of that size pops it. A request whose
// shelf is empty takes a buffer that is up to a quarter larger, and the core later cuts the surplus off. A rack
// is the shelves of one stream in one pool. A freed buffer that is large, or has no rack,
// joins a list, the returns, which Go frees at its next call. Shelves have no bound of their own:
// the caller takes them back when other requests need the memory.
//
// The core takes all these buffers for live ones until it is told otherwise, through [Core].
// The table may forget a live buffer at any time. Its free then enters Go.
//
//	Call      The core hears of        Live buffers    Afterwards C may
//	Tidy      the returns              stay            go on
//	Thin      those, and most shelves  stay            go on
//	TakeBack  all that C has done      stay            go on
//	Pause     nothing                  stay            only free
//	Shut      nothing yet              go soon         do nothing, until an Add
//	Reset     all that C has done      go              do nothing, until an Add
//	Close     all that C has done      go              do nothing
package shelf

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/arena"
)

// Core is told what C has done, in order. The shelves' lock is held meanwhile, so it must not wait.
type Core interface {
	// Release frees a buffer whose free C has counted.
	Release(cuda.DevicePtr)
	// Reissue says that a live buffer has been freed and handed out again, for so many bytes. Its block must shrink to fit.
	Reissue(p cuda.DevicePtr, requested int64)
}

// Shelves is Go's side of one device's table. A nil one shelves nothing.
type Shelves struct {
	room   *Room
	table  *table
	device uint8
	core   Core

	// These change under the table's lock.
	shuts  atomic.Uint64
	shut   atomic.Bool // Shut has left the table for the next call to empty
	racks  uint32
	pauses int
	// filled has a bit for each bucket that has had a buffer since the table was last emptied. Looking
	// through the whole table instead would add 100 µs to each capture.
	filled [slots / ways / 64]uint64

	// mu guards the rest. It is held until the core has heard of all that was taken from the table.
	mu     sync.Mutex
	taken  []slot // what the core has yet to hear of
	closed bool
}

// New takes over a device's table, or returns nil if room is nil or has none for it.
func New(room *Room, device cuda.Device, core Core) *Shelves {
	if room == nil || device >= devices {
		return nil
	}
	if left := room.tables[device].known; left != 0 {
		panic(fmt.Sprintf("gpumem: a closed service has left %d buffers in the table of device %d", left, device))
	}
	return &Shelves{room: room, table: &room.tables[device], device: uint8(device), core: core}
}

// Counts returns where the core must count the device's buffers, since C counts there too.
func (s *Shelves) Counts() *arena.Externals { return &s.table.counts }

// Bytes returns how much is on the shelves.
func (s *Shelves) Bytes() int64 {
	if s == nil {
		return 0
	}
	bytes, _ := s.table.peek()
	return bytes
}

// change runs f under both locks, and then tells the core of what f has taken. It reports whether a buffer was freed.
func (s *Shelves) change(f func(*table)) (released bool) {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false
	}
	s.table.counts.Exclusive(func() {
		if s.shut.Load() {
			s.forgetAll()
		}
		f(s.table)
	})
	taken := s.taken
	s.taken = s.taken[:0]
	for _, b := range taken {
		if b.flags&freed != 0 {
			s.core.Release(b.address)
			released = true
		} else {
			s.core.Reissue(b.address, int64(b.requested))
		}
	}
	return released
}

// A Ticket lets Add tell whether Shut has been called since. Take it before deciding to add a buffer.
type Ticket uint64

// Ticket returns a new ticket.
func (s *Shelves) Ticket() Ticket {
	if s == nil {
		return 0
	}
	return Ticket(s.shuts.Load())
}

// Add lets C free a new buffer. If key is not nil, C may also give the buffer to such requests.
func (s *Shelves) Add(ticket Ticket, p cuda.DevicePtr, requested int64, key *Key) {
	if s == nil || requested > math.MaxUint32 {
		return
	}
	var done bool
	if s.table.counts.Exclusive(func() { done = s.tryAdd(ticket, p, uint32(requested), key) }); done {
		return
	}
	s.change(func(t *table) {
		// We never hear of a fleeting stream's end, so its rack goes only when none is left.
		if _, ok := s.rackOf(key); !ok {
			s.forgetAll()
		}
		// If the bucket is full, a live buffer leaves it. Old buffers, such as weights, are seldom freed soon.
		if bucket := t.bucket(p); !slices.ContainsFunc(bucket, slot.empty) {
			if i := slices.IndexFunc(bucket, slot.live); i >= 0 {
				s.remove(&bucket[i])
			}
		}
		s.tryAdd(ticket, p, uint32(requested), key)
	})
}

// tryAdd is Add, unless it must make room first. The caller holds the table's lock.
func (s *Shelves) tryAdd(ticket Ticket, p cuda.DevicePtr, requested uint32, key *Key) (done bool) {
	if ticket != s.Ticket() {
		return true
	}
	t := s.table
	first := firstSlot(p)
	bucket := t.slots[first:][:ways]
	i := slices.IndexFunc(bucket, slot.empty)
	if i < 0 || s.shut.Load() {
		return false
	}
	rack, ok := s.rackOf(key)
	if !ok {
		return false
	}
	bucket[i] = slot{address: p, requested: requested, link: shelfFor(requested), rack: rack, flags: bucket[i].flags}
	s.filled[first/ways/64] |= 1 << (first / ways % 64)
	if s.table.known++; requested > Largest {
		t.latest = uint16(first + i + 1)
	}
	if zone := &s.room.deviceOf[p>>zoneBits%zones]; *zone != s.device {
		*zone = s.device
	}
	s.publish()
	return true
}

// rackOf finds or makes a rack, unless none is left.
func (s *Shelves) rackOf(key *Key) (rack uint8, ok bool) {
	t := s.table
	switch {
	case key == nil:
		return noRack, true
	case t.lastRack < s.racks && t.keys[t.lastRack] == *key:
		return uint8(t.lastRack), true
	}
	if i := slices.Index(t.keys[:s.racks], *key); i >= 0 {
		return uint8(i), true
	} else if s.racks == racks {
		return 0, false
	}
	t.keys[s.racks] = *key
	s.racks++
	return uint8(s.racks - 1), true
}

// publish tells C what it may do.
func (s *Shelves) publish() {
	t := s.table
	t.open, t.openRacks = 0, 0
	if !s.shut.Load() {
		if t.open = 1; s.pauses == 0 {
			t.openRacks = s.racks
		}
	}
}

// remove empties a slot. If its buffer is freed, the caller removes its whole list.
func (s *Shelves) remove(b *slot) {
	if b.requested > Largest {
		s.table.latest = 0
	}
	if b.flags&(freed|reused) != 0 {
		s.taken = append(s.taken, *b)
	}
	*b = slot{flags: b.flags & listed}
	s.table.known--
}

// Withdraw takes a live buffer out of the table, so that the core alone decides what becomes of it.
// It reports false if C has freed the buffer.
func (s *Shelves) Withdraw(p cuda.DevicePtr) (live bool) {
	live = true
	s.change(func(t *table) {
		bucket := t.bucket(p)
		for i := range bucket {
			if b := &bucket[i]; b.address == p && p != 0 {
				if live = b.live(); live {
					s.remove(b)
				}
			}
		}
	})
	return live
}

// Tidy frees the returns. It looks for them with no lock, and so may miss one that another thread is adding.
func (s *Shelves) Tidy() {
	if s == nil {
		return
	}
	if _, anyReturn := s.table.peek(); anyReturn || s.shut.Load() {
		s.change(func(*table) { s.takeReturns() })
	}
}

// TakeBack brings the core up to date, and reports whether that freed a buffer.
func (s *Shelves) TakeBack() bool {
	return s.change(func(*table) {
		s.takeReturns()
		s.takeAbove(0)
	})
}

// Thin is TakeBack that leaves the smallest buffers, which save the most calls for their bytes. It takes those
// too if the shelves are very full: they might then be spread over much memory, and take long to look through.
func (s *Shelves) Thin() {
	const cheap, mostBytes, mostSlots = 64 << 10, 32 << 20, 2048
	s.change(func(t *table) {
		if s.takeReturns(); t.bytes > mostBytes || t.touchedCount > mostSlots {
			s.takeAbove(0)
		} else {
			s.takeAbove(cheap)
		}
	})
}

// takeReturns takes them in the order of their frees.
func (s *Shelves) takeReturns() {
	t, before := s.table, len(s.taken)
	for t.returns != 0 {
		b := &t.slots[t.returns-1]
		t.returns = b.link
		s.remove(b)
	}
	slices.Reverse(s.taken[before:])
}

// takeAbove empties the shelves of more than so many bytes, and takes note of such buffers that were reused.
func (s *Shelves) takeAbove(size uint32) {
	t, bytes := s.table, s.table.bytes
	kept := t.touched[:0]
	for _, i := range t.touched[:t.touchedCount] {
		b := &t.slots[i]
		switch {
		case b.address == 0 || b.rack == noRack:
		case b.requested <= size:
			kept = append(kept, i)
			continue
		case b.flags&freed != 0:
			t.tops[b.rack][shelfFor(b.requested)] = 0
			bytes -= int64(b.requested)
			s.remove(b)
		case b.flags&reused != 0:
			s.taken = append(s.taken, *b)
			b.link = shelfFor(b.requested)
		}
		b.flags &^= listed | reused
	}
	t.touchedCount = int64(len(kept))
	t.bytes = bytes
}

// Shut sends all of C's calls to Go, until a buffer is added with a later ticket. It takes a moment
// however full the table is, since it leaves the emptying to the next call.
func (s *Shelves) Shut() {
	if s != nil {
		s.table.counts.Exclusive(func() {
			s.shuts.Add(1)
			s.shut.Store(true)
			s.publish()
		})
	}
}

// Reset is Shut that also empties the table.
func (s *Shelves) Reset() {
	s.Shut()
	s.Tidy()
}

func (s *Shelves) forgetAll() {
	s.takeReturns()
	s.takeAbove(0)
	for w, word := range s.filled {
		for ; word != 0; word &= word - 1 {
			bucket := s.table.slots[(w*64+bits.TrailingZeros64(word))*ways:][:ways]
			for i := range bucket {
				if !bucket[i].empty() {
					s.remove(&bucket[i])
				}
			}
		}
	}
	clear(s.filled[:])
	s.racks = 0
	s.shut.Store(false)
	s.publish()
}

// Pause adds delta to the reasons why C must not allocate. It may still free.
func (s *Shelves) Pause(delta int) {
	if s != nil {
		s.table.counts.Exclusive(func() {
			s.pauses += delta
			s.publish()
		})
	}
}

// Close empties the table, and leaves it to the next service.
func (s *Shelves) Close() {
	s.change(func(*table) {
		s.forgetAll()
		s.closed = true
		s.shut.Store(true) // for good
		s.publish()
	})
}
