// Package shelf lets C allocate and free small buffers without entering Go, because entering Go costs more than
// the allocation or the free itself.
//
// Go adds each new buffer to a table in C's memory. When the program frees a buffer that is in the table, C
// updates the statistics and puts the buffer on one of two kinds of list:
//
//   - A shelf holds small buffers of one size, and the next request of that size pops one. If a request's shelf
//     is empty, it takes a buffer that is up to a quarter larger, and the allocator later cuts the surplus off.
//     A rack is the set of shelves for one stream in one pool.
//   - The returns are the freed buffers that are large or have no rack. Go frees them at its next call.
//
// Shelves have no size limit. The user of this package takes their buffers back when other requests need the
// memory.
//
// The allocator, here called the core, regards the buffers on both kinds of list as live until it is told
// otherwise through [Core]. The table may forget a live buffer at any time, and that buffer's free then enters
// Go.
//
// The methods below differ in what they tell the core, whether live buffers stay in the table, and what C may
// do next:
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

// Core is told of C's frees and reuses, in order. Its methods run under the lock of [Shelves], so they must not
// wait.
type Core interface {
	// Release frees a buffer that C has freed. C has already counted the free in the statistics.
	Release(cuda.DevicePtr)
	// Reissue says that C has freed a buffer and handed it out again for a request of the given size. The buffer's
	// block must shrink to fit that size.
	Reissue(p cuda.DevicePtr, requested int64)
}

// Shelves is Go's side of one device's table. A nil *Shelves is valid, and shelves nothing.
type Shelves struct {
	room   *Room
	table  *table
	device uint8
	core   Core

	// These change under the table's lock.
	shuts  atomic.Uint64
	shut   atomic.Bool // set by Shut; the next change empties the table
	racks  uint32
	pauses int
	// filled has a bit for each bucket that has had a buffer since the table was last emptied, so that emptying
	// visits only those buckets. Searching the whole table would add 100 µs to each capture.
	filled [slots / ways / 64]uint64

	// mu guards the fields below. It is held until the core has been told of every slot that was taken from the
	// table.
	mu     sync.Mutex
	taken  []slot // slots taken from the table, of which the core has yet to be told
	closed bool
}

// New takes over a device's table. It returns nil if room is nil or has no table for the device.
func New(room *Room, device cuda.Device, core Core) *Shelves {
	if room == nil || device >= devices {
		return nil
	}
	if left := room.tables[device].known; left != 0 {
		panic(fmt.Sprintf("gpumem: a closed service has left %d buffers in the table of device %d", left, device))
	}
	return &Shelves{room: room, table: &room.tables[device], device: uint8(device), core: core}
}

// Counts returns the counters that C updates. The core must count the device's buffers in the same counters.
func (s *Shelves) Counts() *arena.Externals { return &s.table.counts }

// Bytes returns the total size of the buffers on the shelves. It takes no lock, so the result is only a hint.
func (s *Shelves) Bytes() int64 {
	if s == nil {
		return 0
	}
	bytes, _ := s.table.peek()
	return bytes
}

// change runs f under mu and the table's lock, and then tells the core of the slots that f has taken. It
// reports whether that freed a buffer.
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

// A Ticket lets Add detect that Shut has been called since the ticket was taken, in which case Add does
// nothing. Take the ticket before deciding whether a buffer may be added.
type Ticket uint64

// Ticket returns a new ticket.
func (s *Shelves) Ticket() Ticket {
	if s == nil {
		return 0
	}
	return Ticket(s.shuts.Load())
}

// Add puts a new buffer in the table, so that C can free it. If key is not nil, C may also reuse the freed
// buffer for requests that match key.
func (s *Shelves) Add(ticket Ticket, p cuda.DevicePtr, requested int64, key *Key) {
	if s == nil || requested > math.MaxUint32 {
		return
	}
	var done bool
	if s.table.counts.Exclusive(func() { done = s.tryAdd(ticket, p, uint32(requested), key) }); done {
		return
	}
	s.change(func(t *table) {
		// If no rack is left, start afresh. We are never told when a fleeting stream is destroyed, so this is how its
		// rack is reclaimed.
		if _, ok := s.rackOf(key); !ok {
			s.forgetAll()
		}
		// If the bucket is full, evict a live buffer. That costs little, since old buffers, such as weights, are
		// seldom freed soon.
		if bucket := t.bucket(p); !slices.ContainsFunc(bucket, slot.empty) {
			if i := slices.IndexFunc(bucket, slot.live); i >= 0 {
				s.remove(&bucket[i])
			}
		}
		s.tryAdd(ticket, p, uint32(requested), key)
	})
}

// tryAdd is the fast path of Add. It returns false if the bucket is full, no rack is left, or the table must be
// emptied first. The caller holds the table's lock.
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

// rackOf finds or makes the rack for a key. It returns false if all racks are taken.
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

// publish sets the fields that tell C whether it may free, and whether it may allocate.
func (s *Shelves) publish() {
	t := s.table
	t.open, t.openRacks = 0, 0
	if !s.shut.Load() {
		if t.open = 1; s.pauses == 0 {
			t.openRacks = s.racks
		}
	}
}

// remove empties a slot, and queues it for the core if C has freed or reused its buffer. It does not unlink a
// freed buffer, so the caller must remove that buffer's whole list.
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

// Withdraw takes a live buffer out of the table, so that its free will enter Go. It returns false if C has
// already freed the buffer.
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

// Tidy frees the buffers on the list of returns. It checks the list without the lock, and so may miss a buffer
// that another thread is adding.
func (s *Shelves) Tidy() {
	if s == nil {
		return
	}
	if _, anyReturn := s.table.peek(); anyReturn || s.shut.Load() {
		s.change(func(*table) { s.takeReturns() })
	}
}

// TakeBack tells the core of all that C has freed and reused, which empties the shelves. It reports whether
// that freed a buffer.
func (s *Shelves) TakeBack() bool {
	return s.change(func(*table) {
		s.takeReturns()
		s.takeAbove(0)
	})
}

// Thin is like TakeBack, but leaves the smallest buffers on their shelves, since they save the most calls per
// byte. If the shelves are very full it takes those too, because they might be spread over much memory, and
// take long to look through.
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

// takeReturns moves the list of returns to s.taken, in the order in which the buffers were freed.
func (s *Shelves) takeReturns() {
	t, before := s.table, len(s.taken)
	for t.returns != 0 {
		b := &t.slots[t.returns-1]
		t.returns = b.link
		s.remove(b)
	}
	slices.Reverse(s.taken[before:])
}

// takeAbove empties the shelves of buffers that are larger than size. It also queues for the core the live
// buffers above that size that C has reused.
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

// Shut makes all of C's calls enter Go, until a buffer is added with a later ticket. It is quick however full
// the table is, because it leaves the emptying to the next call.
func (s *Shelves) Shut() {
	if s != nil {
		s.table.counts.Exclusive(func() {
			s.shuts.Add(1)
			s.shut.Store(true)
			s.publish()
		})
	}
}

// Reset is like Shut, but empties the table at once.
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

// Pause adds delta to a count of pauses. While the count is above 0, C may free to the shelves but not allocate
// from them.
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
