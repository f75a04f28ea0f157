package arena

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
)

// An external buffer is one that the caller knows only by its address, as a C program does. Such
// callers expect what cudaMalloc and PyTorch give: a coarser step of size, and exact peaks.
const (
	// ExternalStep divides the size of its block.
	ExternalStep = 512
	// smallExternal is where PyTorch's statistics divide small buffers from large ones.
	smallExternal = 1 << 20
)

// The bits of Block.Marks, which is 0 unless the block is live.
const (
	external    = 1 << iota
	multiStream // an external buffer that was given to another stream
)

// A Tally counts some buffers, the bytes of their blocks and the bytes that were asked for.
type Tally struct{ Buffers, Bytes, Requested pages.Counter }

func (t *Tally) change(sign int64, b *blocks.Block) {
	t.Buffers.Change(sign)
	t.Bytes.Change(sign * b.Size)
	t.Requested.Change(sign * (b.Size - int64(b.Slack)))
}

// Tallies count all of a heap's external buffers, then the small ones and then the large ones.
type Tallies [3]Tally

// Externals are the books of a heap's external buffers.
type Externals struct {
	mu          sync.Mutex // a leaf
	tallies     Tallies
	multiStream atomic.Int64
}

// Tallies calls reset, if set, on each counter, and returns them all.
func (e *Externals) Tallies(reset func(*pages.Counter)) Tallies {
	e.mu.Lock()
	defer e.mu.Unlock()
	for i := 0; i < len(e.tallies) && reset != nil; i++ {
		reset(&e.tallies[i].Buffers)
		reset(&e.tallies[i].Bytes)
		reset(&e.tallies[i].Requested)
	}
	return e.tallies
}

// AnyMultiStream reports whether a live buffer has been given to MarkMultiStream.
func (e *Externals) AnyMultiStream() bool { return e.multiStream.Load() > 0 }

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

// MarkMultiStream notes that another stream may use a block, if it is external.
func (a *Arena) MarkMultiStream(i blocks.Index) {
	if b := a.set.At(i); b.Marks == external {
		b.Marks |= multiStream
		a.shared.Externals.multiStream.Inc()
	}
}

func (a *Arena) unmark(b *blocks.Block) {
	if b.Marks&multiStream != 0 {
		a.shared.Externals.multiStream.Dec()
	}
	b.Marks = 0
	a.tally(-1, b)
}

func (a *Arena) tally(sign int64, b *blocks.Block) {
	if a.Sparse != nil {
		return
	}
	if a.ExternalBytes != nil {
		a.ExternalBytes.Add(sign * b.Size)
	}
	e := a.shared.Externals
	e.mu.Lock()
	e.tallies[0].change(sign, b)
	e.tallies[1+uint64(smallExternal-b.Size)>>63].change(sign, b) // mixed sizes would mispredict a branch
	e.mu.Unlock()
}
