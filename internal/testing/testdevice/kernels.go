package testdevice

import (
	"encoding/binary"
	"fmt"

	"github.com/gpumem/gpumem/cuda"
)

// The kernels in kernels.ptx.
const (
	fillKernel        = "fill"
	checkKernel       = "check"
	addKernel         = "add_direct"
	addIndirectKernel = "add_indirect"
	copyKernel        = "copy_vectors"
	spinKernel        = "spin"
)

const (
	wordSize   = 4
	vectorSize = 16
	// The period is prime, so that a shift by a power of two shows.
	patternWords = 251
	patternStep  = 0x9e3779b1
)

func patternWord(seed uint32, i int64) uint32 { return seed + uint32(i%patternWords)*patternStep }

// Pattern returns the bytes that Fill writes.
func Pattern(size int64, seed uint32) []byte {
	data := make([]byte, 0, size+wordSize)
	for i := int64(0); i*wordSize < size; i++ {
		data = binary.LittleEndian.AppendUint32(data, patternWord(seed, i))
	}
	return data[:size]
}

// launch runs a kernel over size bytes at each of ptrs, in items of unit bytes.
// Its parameters are ptrs, the number of items, and then rest.
func (d *Device) launch(raw cuda.Stream, kernel string, ptrs []cuda.DevicePtr, size, unit int64, rest ...uint64) error {
	var args []uint64
	for _, p := range ptrs {
		// A misaligned address would fault a GPU for the rest of the process.
		if size < 0 || (int64(p)|size)%unit != 0 {
			return fmt.Errorf("testdevice: %s needs multiples of %d, not %d bytes at %#x", kernel, unit, size, p)
		}
		args = append(args, uint64(p))
	}
	args = append(append(args, uint64(size/unit)), rest...)
	if d.Sim != nil {
		return d.Sim.Launch(raw, kernel, args...)
	}
	return d.gpu.launch(raw, kernel, size/unit, args...)
}

// Fill writes a seed's pattern over size bytes at p. Patterns of different
// seeds differ in every word. Like the other kernels it can be captured, needs
// a current context, and takes addresses and sizes that are multiples of 4.
func (d *Device) Fill(raw cuda.Stream, p cuda.DevicePtr, size int64, seed uint32) error {
	return d.launch(raw, fillKernel, []cuda.DevicePtr{p}, size, wordSize, uint64(seed))
}

// Check adds to WrongWords the number of words that differ from a seed's pattern.
func (d *Device) Check(raw cuda.Stream, p cuda.DevicePtr, size int64, seed uint32) error {
	var counter uint64
	if d.gpu != nil {
		counter = address(d.wrong)
	}
	return d.launch(raw, checkKernel, []cuda.DevicePtr{p}, size, wordSize, counter, uint64(seed))
}

// Add sets each word of dst to that of src plus addend, which turns the pattern
// of a seed into that of seed+addend. dst may equal src.
func (d *Device) Add(raw cuda.Stream, dst, src cuda.DevicePtr, size int64, addend uint32) error {
	return d.launch(raw, addKernel, []cuda.DevicePtr{dst, src}, size, wordSize, uint64(addend))
}

// AddIndirect is Add with the source's address read from table when the kernel
// runs, so that it does not appear among the kernel's parameters.
func (d *Device) AddIndirect(raw cuda.Stream, dst, table cuda.DevicePtr, size int64, addend uint32) error {
	if table%8 != 0 {
		return fmt.Errorf("testdevice: the table at %#x is not aligned to 8 bytes", table)
	}
	return d.launch(raw, addIndirectKernel, []cuda.DevicePtr{dst, table}, size, wordSize, uint64(addend))
}

// StorePointer writes p at table, for AddIndirect. It makes an ordinary driver
// call, and cannot be captured.
func (d *Device) StorePointer(raw cuda.Stream, table, p cuda.DevicePtr) error {
	return d.Driver.MemcpyHtoDAsync(table, binary.LittleEndian.AppendUint64(nil, uint64(p)), raw)
}

// Bandwidth copies src to dst with a kernel that is bound by the memory's
// speed, for benchmarks. It takes multiples of 16.
func (d *Device) Bandwidth(raw cuda.Stream, dst, src cuda.DevicePtr, size int64) error {
	return d.launch(raw, copyKernel, []cuda.DevicePtr{dst, src}, size, vectorSize)
}
