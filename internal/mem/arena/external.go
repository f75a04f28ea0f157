package arena

import (
	"runtime"
	"sync/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// An external buffer is one that the caller knows only by its address, as a C program does. Such
// callers expect what cudaMalloc and PyTorch give them: sizes that are rounded to 512 bytes, and
// exact peaks in the statistics.

// ExternalStep divides the size of an external buffer's block.
const ExternalStep = 512

// The bits of Block.Marks, which is 0 unless the block is live.
const (
	external    = 1 << iota
	freeCounted // the caller has already counted this external buffer's free
)

// A Tally counts some buffers, the bytes of their blocks and the bytes that were asked for.
type Tally struct{ Buffers, Bytes, Requested pages.Counter }

func (t *Tally) change(sign int64, b *blocks.Block) {
	t.Buffers.Change(sign)
	t.Bytes.Change(sign * b.Size)
	t.Requested.Change(sign * (b.Size - int64(b.Slack)))
}

// Tallies holds three counts of a heap's external buffers: all, small and large. PyTorch's
// statistics divide small from large at the same size as [blocks.ClassOf] does.
type Tallies [3]Tally

// Externals holds the statistics of a heap's external buffers. It may lie in C's memory, because C
// code updates it too when it reuses a buffer without calling Go.
type Externals struct {
	locked  uint64 // a spin lock, so that C can take it; a leaf in the lock order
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

// Exclusive runs f under the spin lock. f must not block.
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

// MarkExternal makes a live block external, and counts it. An elastic buffer is left out of the
// tallies, because its size says nothing about how much memory it has.
func (a *Arena) MarkExternal(i blocks.Index) {
	if a.byAddress == nil {
		a.indexAddresses()
	}
	a.set.At(i).Marks = external
	a.tally(1, a.set.At(i))
}

// External reports whether a block is live and external.
func (a *Arena) External(i blocks.Index) bool { return a.set.At(i).Marks != 0 }

// MarkFreeCounted records that the caller has already counted an external buffer's free, so that
// the arena does not count it again in the tallies.
func (a *Arena) MarkFreeCounted(i blocks.Index) { a.set.At(i).Marks |= freeCounted }

// Reissue catches up with a caller that has reused an external buffer by itself. The caller has
// freed the buffer at p, handed it out again on the same stream for n bytes, and counted both steps
// in the tallies.
//
// Reissue frees the part of the block that n does not need. It also stamps the block with the
// current epoch, because any work queued so far may belong to the old buffer.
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
