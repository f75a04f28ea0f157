package arena

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
)

// addresses finds live blocks by their first address. It is a hash table with
// linear probing: Go's map would double the time of a free and an allocation.
type addresses struct {
	slots []addressSlot // a power of two, at most half full
	count int
}

type addressSlot struct {
	hash  uint32
	block blocks.Index // None if the slot is empty
}

func hashAddress(p cuda.DevicePtr) uint32 {
	const goldenRatio = 0x9e3779b97f4a7c15
	h := uint64(p) / blocks.Granule * goldenRatio
	return uint32((h ^ h>>32) * goldenRatio >> 32)
}

// sparseBelow is the number of slots below which a table is kept at most a 16th full. In a small
// table that costs little memory, and it saves probes.
const sparseBelow = 4096

func (t *addresses) add(p cuda.DevicePtr, i blocks.Index) {
	if t.count++; 2*t.count > len(t.slots) || len(t.slots) < sparseBelow && 16*t.count > len(t.slots) {
		t.grow()
	}
	t.place(addressSlot{hashAddress(p), i})
}

func (t *addresses) grow() {
	old := t.slots
	t.slots = blocks.MakeTable[addressSlot](max(2*len(old), 256))
	for _, s := range old {
		if s.block != blocks.None {
			t.place(s)
		}
	}
}

func (t *addresses) place(s addressSlot) {
	mask := uint32(len(t.slots) - 1)
	at := s.hash & mask
	for t.slots[at].block != blocks.None {
		at = (at + 1) & mask
	}
	t.slots[at] = s
}

// find returns the block among records that starts at p, or None.
func (t *addresses) find(p cuda.DevicePtr, records []blocks.Block) blocks.Index {
	hash, mask := hashAddress(p), uint32(len(t.slots)-1)
	for at := hash & mask; ; at = (at + 1) & mask {
		if s := t.slots[at]; s.block == blocks.None || s.hash == hash && records[s.block].Addr == p {
			return s.block
		}
	}
}

// remove deletes a block that is in the table, and moves later entries back to close the gap.
func (t *addresses) remove(p cuda.DevicePtr, i blocks.Index) {
	mask := uint32(len(t.slots) - 1)
	gap := hashAddress(p) & mask
	for t.slots[gap].block != i {
		gap = (gap + 1) & mask
	}
	for at := (gap + 1) & mask; t.slots[at].block != blocks.None; at = (at + 1) & mask {
		if s := t.slots[at]; (at-s.hash)&mask >= (at-gap)&mask {
			t.slots[gap], gap = s, at
		}
	}
	t.slots[gap] = addressSlot{}
	t.count--
}
