package sleep

import (
	"cmp"
	_ "embed"
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/pinned"
)

//go:embed checksum.ptx
var ptx []byte

// kernel is the checksum kernel in one allocator's context.
type kernel struct {
	mu       sync.Mutex // a leaf, since two pools can fall asleep at once
	module   cuda.Module
	function cuda.Function
}

func (k *kernel) load(d cuda.Driver) (_ cuda.Function, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.module == 0 {
		k.module, err = d.ModuleLoadData(ptx)
	}
	if k.function == 0 && err == nil {
		k.function, err = d.ModuleGetFunction(k.module, "gpumem_checksum")
	}
	return k.function, err
}

// checksums returns a checksum of each block's bytes, which the device computes far faster than it
// could copy the bytes to the host. It drops the heap's lock.
func (s *Sleeper) checksums(st *heap.State, all []arena.Content) (sums []uint64, err error) {
	// One warp reads each piece. Pieces are small enough that 1 GiB keeps a whole device busy.
	const piece, warp = 128 << 10, 32
	var entries [][2]uint64
	for _, c := range all {
		for at := int64(0); at < c.Size; at += piece {
			entries = append(entries, [2]uint64{uint64(c.Addr.Add(at)), uint64(min(piece, c.Size-at))})
		}
	}
	var list pinned.Buffer
	st.Unlocked(func() { list, err = s.host.Alloc(int64(len(entries)) * int64(unsafe.Sizeof(entries[0]))) })
	if err != nil {
		return nil, err
	}
	defer list.Memory().Discard()
	shared := unsafe.Slice((*[2]uint64)(unsafe.Pointer(&list.Bytes()[0])), len(entries))
	copy(shared, entries)
	work := copier{st: st}
	err = work.run(func(d cuda.Driver) error {
		function, err := s.kernel.load(d)
		if err != nil {
			return err
		}
		shape := cuda.LaunchShape{Grid: [3]uint32{uint32(len(entries))}, Block: [3]uint32{warp}}
		return d.LaunchKernel(function, shape, work.stream, uint64(list.Memory().Addr()), uint64(len(entries)))
	})
	if err = cmp.Or(err, work.finish()); err != nil {
		return nil, err
	}
	sums = make([]uint64, len(all))
	for i, c := range all {
		for at := int64(0); at < c.Size; at += piece {
			sums[i], shared = sums[i]+shared[0][1], shared[1:]
		}
	}
	return sums, nil
}
