package arena

import (
	"iter"
	"math/rand/v2"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// watch is the optional bookkeeping of allocations and frees. A cache hit skips all of it unless
// Arena.watched is set.
type watch struct {
	events     history.Writer
	stackEvery int // record the call stack of one hit in this many, or of none if 0
	untilStack int
	stride     rand.PCG
	byAddress  *addresses // built by the first ByAddress
	readers    Readers
	meter      *pages.Meter
}

// Readers are graphs that may use any of an arena's buffers, without a use being recorded for the buffer.
type Readers interface {
	// Launches returns fences after the graphs' launches so far. It is called under the arena's lock.
	Launches() timeline.Fences
}

// SetReaders makes each buffer that is freed from now on wait for the work of r, which may be nil.
func (a *Arena) SetReaders(r Readers) { a.readers, a.watched = r, a.watched || r != nil }

// SetMeter makes m, which may be nil, count each buffer from its allocation until it is freed and
// no graph holds it.
func (a *Arena) SetMeter(m *pages.Meter) { a.meter, a.watched = m, a.watched || m != nil }

// Watch sets where events go, and how often a call stack is taken.
func (a *Arena) Watch(log *history.Log, stackEvery int) {
	a.events.Attach(log)
	a.stackEvery, a.untilStack = stackEvery, stackEvery
	a.watched = log != nil || stackEvery > 0 || a.byAddress != nil || a.readers != nil || a.Sparse != nil || a.meter != nil
}

func (a *Arena) sawAlloc(i blocks.Index, b *blocks.Block, r Request) {
	if a.meter != nil {
		a.meter.Add(0, b.Size)
	}
	if a.byAddress != nil {
		a.byAddress.add(b.Addr, i)
	}
	// Misses are what make the allocator grow, and are slow anyway.
	if a.untilStack--; a.stackEvery > 0 && (a.untilStack <= 0 || r.Missed) {
		// The stride is random, because a fixed one could sample the same call site of a loop every time.
		a.untilStack = 1 + int(a.stride.Uint64()%(2*uint64(a.stackEvery)-1))
		b.Site = uint32(a.shared.Sites.Here(a.stackEvery > 1 && !r.Missed))
	}
	if a.Sparse != nil {
		a.sawSparse(snapshot.Alloc, b, r.Tag)
		return
	}
	if !a.events.On() {
		return
	}
	a.log(snapshot.Alloc, b, r.Tag)
	if b.Note != 0 {
		for _, part := range a.parts(i) {
			piece := a.set.At(part)
			e := snapshot.Event{Action: snapshot.Piece, Addr: uint64(piece.Addr), Size: piece.Size}
			if piece.Class == blocks.Host {
				e.Stream = snapshot.NoStream
			}
			a.events.Add(e)
		}
	}
}

func (a *Arena) sawFree(i blocks.Index, b *blocks.Block, tag uint64) {
	if a.meter != nil && !a.Held(i) {
		a.meter.Add(0, -b.Size)
	}
	if b.Marks != 0 {
		a.tally(-1, b)
		b.Marks = 0
	}
	if a.byAddress != nil {
		a.byAddress.remove(b.Addr, i)
	}
	if a.readers != nil {
		for _, fence := range a.readers.Launches() {
			_ = fence.Seal() // so that later launches do not delay reuse; if this fails, a poll seals it
			a.note(i).fences.Add(fence)
		}
	}
	if a.Sparse != nil {
		a.sawSparse(snapshot.Free, b, tag)
	} else if a.events.On() {
		a.log(snapshot.Free, b, tag)
	}
}

func (a *Arena) log(action snapshot.Action, b *blocks.Block, tag uint64) {
	a.events.Put(action, uint64(b.Addr), b.Size-int64(b.Slack), a.line.ID, a.Account.Pool, snapshot.SiteID(b.Site), tag)
}

// Freeing says how to free a buffer by its address.
type Freeing struct {
	// OnlyExternal frees the buffer only if it is external. AtOnce gives up rather than wait for
	// the arena's lock. Counted calls [Arena.MarkFreeCounted] first.
	OnlyExternal, AtOnce, Counted bool
	Tag                           uint64
}

// FreeAddress frees the live buffer that starts at p, and reports whether it did.
func (a *Arena) FreeAddress(p cuda.DevicePtr, how Freeing) bool {
	if !how.AtOnce {
		a.mu.Lock()
	} else if !a.mu.TryLock() {
		return false
	}
	i := a.ByAddress(p)
	found := i != blocks.None && (!how.OnlyExternal || a.External(i))
	if found {
		if how.Counted {
			a.MarkFreeCounted(i)
		}
		a.End(i, how.Tag)
	}
	a.mu.Unlock()
	return found
}

// ByAddress returns the live buffer that starts at p, or None.
func (a *Arena) ByAddress(p cuda.DevicePtr) blocks.Index {
	if a.byAddress == nil {
		a.indexAddresses()
	}
	return a.byAddress.find(p, a.set.Records())
}

func (a *Arena) indexAddresses() {
	a.byAddress, a.watched = new(addresses), true
	a.byAddress.grow()
	for i := range a.LiveBlocks() {
		a.byAddress.add(a.set.At(i).Addr, i)
	}
}

// LiveBlocks yields the record of each live buffer. The caller may free buffers during the loop.
func (a *Arena) LiveBlocks() iter.Seq[blocks.Index] {
	return func(yield func(blocks.Index) bool) {
		for i := range blocks.Index(len(a.set.Records())) {
			if a.set.At(i).State == blocks.Live && !yield(i) {
				return
			}
		}
	}
}
