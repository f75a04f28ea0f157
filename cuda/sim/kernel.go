package sim

import (
	"bytes"
	"encoding/binary"

	"github.com/gpumem/gpumem/cuda"
)

// Kernel is a running kernel's view of its arguments and of memory. Every
// access is checked. A bad one is reported, reads garbage and writes nothing.
type Kernel struct {
	driver *Driver
	actor  *actor
	args   []uint64
}

// Arg returns argument i, cut to the size of its parameter.
func (k *Kernel) Arg(i int) uint64 { return k.args[i] }

// Ptr returns argument i as an address.
func (k *Kernel) Ptr(i int) cuda.DevicePtr { return cuda.DevicePtr(k.args[i]) }

// Priority returns the stream priority that the kernel runs at.
func (k *Kernel) Priority() int { return k.actor.priority }

// Declare checks accesses as if they were made, and changes no byte.
func (k *Kernel) Declare(accesses ...Access) {
	var few [4]piece
	for _, access := range accesses {
		k.driver.perform(few[:0], k.actor, access)
	}
}

// Runs reads size bytes at p, without expanding those that repeat.
func (k *Kernel) Runs(p cuda.DevicePtr, size int64) (runs []Run) {
	var few [4]piece
	pieces, ok := k.driver.perform(few[:0], k.actor, Read(p, size))
	if !ok && size > 0 {
		return []Run{{Size: size, pattern: garbage}}
	}
	for _, piece := range pieces {
		runs = piece.memory.load(runs, piece.start, piece.end)
	}
	return runs
}

// store writes runs, whose sizes add up to that of the access.
func (k *Kernel) store(access Access, runs []Run) {
	var few [4]piece
	pieces, _ := k.driver.perform(few[:0], k.actor, access)
	var offset int64 // in runs[0]
	for _, p := range pieces {
		for p.start < p.end {
			n := min(p.end-p.start, runs[0].Size-offset)
			p.memory.store(p.start, p.start+n, runs[0], offset)
			p.start += n
			if offset += n; offset == runs[0].Size {
				runs, offset = runs[1:], 0
			}
		}
	}
}

// Read returns a copy of size bytes at p.
func (k *Kernel) Read(p cuda.DevicePtr, size int64) []byte {
	data := make([]byte, size)
	flatten(data, k.Runs(p, size))
	return data
}

// Uint64 reads the little-endian word at p.
func (k *Kernel) Uint64(p cuda.DevicePtr) uint64 { return binary.LittleEndian.Uint64(k.Read(p, 8)) }

// Write stores data at p.
func (k *Kernel) Write(p cuda.DevicePtr, data []byte) {
	k.store(Write(p, int64(len(data))), appendLiteral(nil, data))
}

// Fill repeats pattern, which must not be empty, over size bytes at p. In
// device memory its cost does not depend on size.
func (k *Kernel) Fill(p cuda.DevicePtr, size int64, pattern []byte) {
	if len(pattern) == 0 {
		panic("sim: Fill needs a pattern")
	}
	k.store(Write(p, size), []Run{{Size: size, pattern: bytes.Clone(pattern)}})
}

// Copy copies size bytes from src to dst.
func (k *Kernel) Copy(dst, src cuda.DevicePtr, size int64) {
	k.store(Write(dst, size), k.Runs(src, size))
}
