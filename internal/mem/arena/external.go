package arena

import (
	"runtime"
	"sync/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// An external buffer is one that the caller knows only by its address, as a C program does. Such
// callers expect what cudaMalloc and PyTorch give: a coarser step of size, and exact peaks.

// ExternalStep divides the size of an external buffer's block.
const ExternalStep = 512

// The bits of Block.Marks, which is 0 unless the block is live.
const (
	external    = 1 << iota
	freeCounted // an external buffer whose free its caller has counted
)

// A Tally counts some buffers, the bytes of their blocks and the bytes that were asked for.
type Tally struct{ Buffers, Bytes, Requested pages.Counter }

func (t *Tally) change(sign int64, b *blocks.Block) {
	t.Buffers.Change(sign)
	t.Bytes.Change(sign * b.Size)
	t.Requested.Change(sign * (b.Size - int64(b.Slack)))
}

// Tallies count all of a heap's external buffers, then the small ones and then the large ones. PyTorch's
// statistics divide the two at the same size as the classes of blocks do.
type Tallies [3]Tally

// Externals are the books of a heap's external buffers. They may lie in C's memory, where C counts too.
type Externals struct {
	locked  uint64 // a leaf, and a lock that C can take
	tallies Tallies
}

func (e *Externals) lock() {
	const spins = 1000
	for tries := 0; atomic.LoadUint64(&e.locked) != 0 || !atomic.CompareAndSwapUint64(&e.locked, 0, 1); tries++ {
		if tries > spins {
			runtime.Gosched()
		}
	}
}

// Exclusive runs f, which must not wait, under the lock of the books.
func (e *Externals) Exclusive(f func()) {
	e.lock()
	defer e.unlock()
	f()
}

// Tallies calls reset, if set, on each counter, and returns them all.
func (e *Externals) Tallies(reset func(*pages.Counter)) Tallies {
	e.lock()
	defer e.unlock()
	for i := 0; i < len(e.tallies) && reset != nil; i++ {
		reset(&e.tallies[i].Buffers)
		reset(&e.tallies[i].Bytes)
		reset(&e.tallies[i].Requested)
	}
	return e.tallies
}

// MarkExternal makes a live block external. The size of an elastic one says nothing of its memory,
// so that is not counted.
func (a *Arena) MarkExternal(i blocks.Index) {
	if a.byAddress == nil {
		a.indexAddresses()
	}
	a.set.At(i).Marks = external
	a.tally(1, a.set.At(i))
}

// External reports whether a block is live and external.
func (a *Arena) External(i blocks.Index) bool { return a.set.At(i).Marks != 0 }

// MarkFreeCounted says that the caller has counted the coming free of an external buffer.
func (a *Arena) MarkFreeCounted(i blocks.Index) { a.set.At(i).Marks |= freeCounted }

// Reissue notes that the caller has freed a live external buffer, handed it out again on its stream for n bytes,
// and counted both. It frees the part of the block that n does not need. The work of the earlier life may be any that is queued so far.
func (a *Arena) Reissue(p cuda.DevicePtr, n int64) (found bool) {
	i := a.ByAddress(p)
	if i == blocks.None {
		return false
	}
	b := a.set.At(i)
	a.counts.Frees++
	a.counts.Live -= b.Size - int64(b.Slack)
	a.count(n)
	b.Stamp = a.epoch.Load()
	size := pages.RoundUp(n, ExternalStep)
	if surplus := b.Size - size; surplus > 0 {
		a.addExternalBytes(-surplus)
		a.List()
		a.put(a.set.Split(i, size), a.epoch.Load())
	}
	a.setSlack(i, uint32(size-n))
	return true
}

func (a *Arena) addExternalBytes(delta int64) {
	if a.ExternalBytes != nil {
		a.ExternalBytes.Add(delta)
	}
}

func (a *Arena) tally(sign int64, b *blocks.Block) {
	if a.Sparse != nil {
		a.addExternalBytes(sign * a.Sparse.Owned().Size())
		return
	}
	a.addExternalBytes(sign * b.Size)
	if b.Marks&freeCounted != 0 {
		return
	}
	e := a.shared.Externals
	e.lock()
	e.tallies[0].change(sign, b)
	e.tallies[1+uint64(blocks.MaxSmall-b.Size)>>63].change(sign, b) // mixed sizes would mispredict a branch
	e.unlock()
}
