package shelf

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// This file declares the memory that Go shares with C. capi/shelves.h declares the same structs, and the two
// must match.

const (
	step = arena.ExternalStep
	// Largest is the size of the largest buffer that goes on a shelf. Shelving larger buffers would keep free
	// blocks from merging.
	Largest = blocks.MaxSmall

	racks, devices   = 64, 32
	ways, bucketBits = 4, 13
	slots            = ways << bucketBits
	zones, zoneBits  = 1 << 16, 30

	noRack = 255
)

// The bits of a slot's flags.
const (
	freed  = 1 << iota // the buffer is on a shelf, or among the returns
	reused             // C has handed it out again, and the core has not been told
	listed             // the slot is listed in table.touched; this bit stays when the slot gets another buffer
)

// A slot records one buffer that C may free without entering Go. An empty slot has the address 0.
type slot struct {
	address cuda.DevicePtr
	// requested is the size that was asked for. While the buffer is on a shelf, it is the size of the whole block.
	requested uint32
	// link has two meanings. For a freed buffer, it is the index plus 1 of the next slot in the list, or 0 at the
	// end. For a live buffer, it is the shelf that the block belongs on. That cannot be worked out from requested,
	// since C may have given the block to a somewhat smaller request.
	link        uint16
	rack, flags uint8
}

func (s slot) empty() bool { return s.address == 0 }
func (s slot) live() bool  { return s.flags&freed == 0 }

// shelfFor returns the shelf of the smallest block that holds a request of this size.
func shelfFor(requested uint32) uint16 { return uint16((requested - 1) / step) }

// A Key identifies a rack. It is the stream and the pool of the requests that the rack serves.
type Key struct {
	Handle cuda.Stream
	Device cuda.Device
	Flags  uint32
	// StreamID is the driver's id of a fleeting stream, and 0 for other streams. The handle is not enough, since
	// the driver may give it to a later stream.
	StreamID uint64
	Pool     uint64
}

// A table is one device's part of a Room. The lock of counts guards all of it.
type table struct {
	open      uint32 // nonzero if C may free
	openRacks uint32 // how many racks C may allocate from
	lastRack  uint32
	returns   uint16 // the head of the list of freed buffers that are large or have no rack
	// latest is the index plus 1 of the large buffer that Go allocated last, or 0 if a large buffer has left the
	// table since. If the program frees only that buffer and asks for the same size again, the core would choose
	// the same place, so C may reuse it. Reusing any other large buffer would waste memory.
	latest uint16
	bytes  int64 // on all shelves
	// touched[:touchedCount] lists each slot that is on a shelf or has been reused, so Go need not search the
	// table for them.
	touchedCount int64
	counts       arena.Externals
	known        int64     // how many slots have a buffer
	_            [6]uint64 // padding, so that each bucket fills exactly one cache line

	slots   [slots]slot
	keys    [racks]Key
	tops    [racks][Largest / step]uint16 // the head of each shelf's list
	touched [slots]uint16
}

// peek reads two fields without the lock, as C does too. They may change at any moment, so they are only hints.
//
//go:norace
func (t *table) peek() (bytes int64, anyReturn bool) { return t.bytes, t.returns != 0 }

// bucket returns the few slots in which the buffer at p may be recorded.
func (t *table) bucket(p cuda.DevicePtr) []slot { return t.slots[firstSlot(p):][:ways] }

func firstSlot(p cuda.DevicePtr) int {
	const goldenRatio = 0x9e3779b97f4a7c15
	return int(uint64(p) * goldenRatio >> (64 - bucketBits) * ways)
}

// Room holds one table for each of the first 32 devices. It lies in C's memory and outlasts each service, since
// C may be reading it at any time. Its pages cost no memory until they are used.
type Room struct {
	tables [devices]table
	// deviceOf maps each GiB of addresses to the device whose table C searches on a free. A wrong entry is
	// harmless: the free then enters Go.
	deviceOf [zones]uint8
}
