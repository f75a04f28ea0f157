package shelf

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// This file has the memory that Go shares with C. capi/shelves.h declares the same structs.

const (
	step = arena.ExternalStep
	// Largest is the largest buffer that a shelf takes. Larger ones would keep holes from merging.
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
	listed             // the slot is in touched; this stays when the slot gets another buffer
)

// A slot has a buffer that C may free by itself, or none if its address is 0.
type slot struct {
	address cuda.DevicePtr
	// requested is what a live buffer was asked for. On a shelf, it is the size of the whole block.
	requested uint32
	// link is the next slot of a freed buffer's list, as its index plus 1, or 0. For a live buffer
	// it is the shelf of its block, which C may have given to a somewhat smaller request.
	link        uint16
	rack, flags uint8
}

func (s slot) empty() bool { return s.address == 0 }
func (s slot) live() bool  { return s.flags&freed == 0 }

// shelfFor returns the shelf of a small block that just holds so many bytes.
func shelfFor(requested uint32) uint16 { return uint16((requested - 1) / step) }

// A Key is the arguments of the requests that one rack serves.
type Key struct {
	Handle cuda.Stream
	Device cuda.Device
	Flags  uint32
	// StreamID is the driver's id of a fleeting stream, whose handle a later stream may get, or else 0.
	StreamID uint64
	Pool     uint64
}

// A table is one device's part of a Room. The lock of counts guards all of it.
type table struct {
	open      uint32 // C may free
	openRacks uint32 // C may allocate from so many racks
	lastRack  uint32
	returns   uint16 // the list of freed buffers that are large or have no rack
	// latest is the large buffer that Go gave last, unless Go has freed one since. If the program frees just that one
	// and asks for its size again, the core would choose the same place, so C may reuse it. Reusing others wastes memory.
	latest uint16
	bytes  int64 // on all shelves
	// touched[:touchedCount] has each slot that is on a shelf or reused, so Go never searches for those.
	touchedCount int64
	counts       arena.Externals
	known        int64     // the slots that have a buffer
	_            [6]uint64 // each bucket gets one cache line

	slots   [slots]slot
	keys    [racks]Key
	tops    [racks][Largest / step]uint16 // each shelf is a list
	touched [slots]uint16
}

// peek reads two words with no lock, as C does too. Each may be out of date at once, so they are only hints.
//
//go:norace
func (t *table) peek() (bytes int64, anyReturn bool) { return t.bytes, t.returns != 0 }

// bucket returns the few slots that an address may have.
func (t *table) bucket(p cuda.DevicePtr) []slot { return t.slots[firstSlot(p):][:ways] }

func firstSlot(p cuda.DevicePtr) int {
	const goldenRatio = 0x9e3779b97f4a7c15
	return int(uint64(p) * goldenRatio >> (64 - bucketBits) * ways)
}

// Room is the tables of the first devices. It lies in C's memory and outlasts each service, since
// C may be reading it at any time. Its pages cost nothing until they are used.
type Room struct {
	tables [devices]table
	// deviceOf says in which table to look for the buffers of each GiB of addresses. If it is wrong, a free enters Go.
	deviceOf [zones]uint8
}
