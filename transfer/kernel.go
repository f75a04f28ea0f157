package transfer

import (
	_ "embed"
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
)

//go:embed kernel.ptx
var ptx []byte

const (
	kernelName  = "gpumem_copy_list"
	warpThreads = 32
	blockWarps  = 16
	// The kernel moves aligned vectors. Where a copy's two sides are aligned alike it
	// keeps several in flight for each thread, and otherwise one.
	vectorBytes     = 16
	vectorsInFlight = 4
)

// An entry is one piece of a copy, as the kernel reads it.
type entry struct {
	dst, src cuda.DevicePtr
	size     int64
}

// kernel is the copy kernel in one allocator's context. Its methods run on a
// thread that is set up for driver calls.
type kernel struct {
	owner *alloc.Allocator

	mu         sync.Mutex // guards the fields below until function is set
	module     cuda.Module
	function   cuda.Function
	processors int
	failure    error
}

// load compiles the kernel on first use. It tries again after a failure only if
// the caller insists or memory was short.
func (k *kernel) load(insist bool) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.function != 0 || k.failure != nil && !insist && !errors.Is(k.failure, cuda.ErrOutOfMemory) {
		return k.failure
	}
	err := k.compile()
	if err == nil {
		k.failure = nil
		return nil
	}
	if k.failure == nil && !insist {
		(*core.Allocator)(k.owner).Heap().Device.Log.Warn("gpumem: cannot load the copy kernel, so batches of small copies are slow", "error", err)
	}
	k.failure = fmt.Errorf("load the copy kernel: %w", err)
	return k.failure
}

func (k *kernel) compile() (err error) {
	d := k.owner.Driver()
	if k.processors, err = d.DeviceGetAttribute(cuda.AttrMultiprocessorCount, (*core.Allocator)(k.owner).Heap().Device.Ordinal); err != nil {
		return err
	}
	if k.module == 0 {
		if k.module, err = d.ModuleLoadData(ptx); err != nil {
			return err
		}
	}
	k.function, err = d.ModuleGetFunction(k.module, kernelName)
	return err
}

func (k *kernel) unload() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.module == 0 {
		return nil
	}
	return k.owner.Driver().ModuleUnload(k.module)
}

// launch runs moves of so many bytes in all, which share a route. Their list is a
// pinned buffer that is freed at once, and so lasts until the kernel has run or its
// graph is gone.
func (k *kernel) launch(s alloc.Stream, raw cuda.Stream, r route, moves []move, bytes int64) error {
	// A warp copies one piece at a time. Short ones share the work, and long ones shorten the list.
	piece := share(bytes, 1024, 4<<10, 64<<10)
	most := int64(len(moves)) + bytes/piece
	list, memory, err := allocPinned(s, most*int64(unsafe.Sizeof(entry{})))
	if err != nil {
		return err
	}
	entries := unsafe.Slice((*entry)(unsafe.Pointer(&memory[0])), most)
	var count int64
	var skews cuda.DevicePtr
	for _, m := range moves {
		skews |= m.dst ^ m.src
		for at := int64(0); at < m.size; at += piece {
			entries[count] = entry{m.dst.Add(at), m.src.Add(at), min(piece, m.size-at)}
			count++
		}
	}
	blocks := k.blocks(r)
	if skews%vectorBytes != 0 && r != withinDevice {
		blocks *= vectorsInFlight
	}
	shape := cuda.LaunchShape{
		Grid:  [3]uint32{uint32(min(blocks, (count+blockWarps-1)/blockWarps))},
		Block: [3]uint32{uint32(blockWarps * warpThreads)},
	}
	address, err := list.On(s)
	if err == nil {
		err = k.owner.Driver().LaunchKernel(k.function, shape, raw, uint64(address), uint64(count))
	}
	return errors.Join(err, list.Free())
}

// blocks returns the fewest that keep a route busy. More would only slow other
// kernels: writes to the host, above all, back up into their path to memory.
func (k *kernel) blocks(r route) int64 {
	switch r {
	case withinDevice:
		return 2 * int64(k.processors)
	case toHost:
		return 3
	}
	return 8
}

// share returns a power of two, between least and most, that cuts total into about
// that many parts.
func share(total, parts, least, most int64) int64 {
	return 1 << (bits.Len64(uint64(min(max(total/parts, least), most))) - 1)
}
