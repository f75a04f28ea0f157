package transfer

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
)

// seedBytes is about how much of a wide pattern the host writes for the device to double.
const seedBytes = 16 << 10

// Fill queues work that sets every element of dst to value. T holds no pointers,
// and its size divides dst's. An untyped constant is an int or a float64, so write
// byte(0) or float32(1).
func Fill[M Memory, T any](s alloc.Stream, dst M, value T) (alloc.Event, error) {
	pattern, typeErr := bytesOf([]T{value})
	_, sizeErr := elementsIn[T](dst.Size())
	if err := cmp.Or(typeErr, sizeErr, writable(dst)); err != nil {
		return alloc.Event{}, err
	}
	target, _ := memoryOf(dst)
	p, err := target.On(heap.Stream(s))
	if err != nil {
		return alloc.Event{}, err
	}
	switch width := memsetWidth(p, pattern); {
	case dst.Size() == 0:
	case width == 0:
		err = fillByDoubling(s, dst, pattern)
	default:
		err = memset(s, p, dst.Size(), pattern[:width])
	}
	if err != nil {
		return alloc.Event{}, fmt.Errorf("gpumem: fill: %w", err)
	}
	return s.Record()
}

// memsetWidth returns the size of the driver's fill that repeats pattern at p, or 0.
func memsetWidth(p cuda.DevicePtr, pattern []byte) int {
	for width := 1; width <= 4 && len(pattern)%width == 0 && int(p%4)%width == 0; width *= 2 {
		if bytes.Equal(pattern[width:], pattern[:len(pattern)-width]) {
			return width
		}
	}
	return 0
}

func memset(s alloc.Stream, p cuda.DevicePtr, size int64, unit []byte) error {
	d := s.Allocator().Driver()
	return s.Do(func(raw cuda.Stream) error {
		switch len(unit) {
		case 1:
			return d.MemsetD8Async(p, unit[0], size, raw)
		case 2:
			return d.MemsetD16Async(p, binary.LittleEndian.Uint16(unit), size/2, raw)
		}
		return d.MemsetD32Async(p, binary.LittleEndian.Uint32(unit), size/4, raw)
	})
}

// fillByDoubling copies a few repeats of pattern to the start of dst, and then
// what is filled to what is not. A graph keeps the seed, as it does any buffer.
func fillByDoubling[M Memory](s alloc.Stream, dst M, pattern []byte) error {
	width := int64(len(pattern))
	filled := min(dst.Size(), (seedBytes/width+1)*width)
	seed, memory, err := allocPinned(s, filled)
	if err != nil {
		return err
	}
	for len(memory) > 0 {
		memory = memory[copy(memory, pattern):]
	}
	err = errors.Join(Auto.queue(s, Parts(dst, seed, []Span{{Size: filled}})), seed.Free())
	for ; err == nil && filled < dst.Size(); filled *= 2 {
		err = Auto.queue(s, Parts(dst, dst, []Span{{Dst: filled, Size: min(filled, dst.Size()-filled)}}))
	}
	return err
}
