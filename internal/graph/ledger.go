package graph

import (
	"slices"

	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A hold lets a buffer be freed, but parks its block until the hold is let go.

// LetGo undoes a hold on each block, all of whose work is before last. It takes their
// caches' locks.
func LetGo(held []heap.Block, last timeline.Fences) {
	for _, b := range held {
		b.Cache.LetGo(b.Index, last)
	}
}

// A doubt is a block that was freed during a capture, and that nodes which have not been
// read yet may name.
type doubt struct {
	heap.Block
	Span segments.Span
}

// A ledger is one graph's holds. A firm hold lasts as long as the graph. A provisional one
// lasts until the nodes show that the graph does not use the block.
//
// Its owner guards it with a lock. Methods that take a block need its cache's lock too,
// and those that return blocks leave it to the caller to [LetGo] of them.
type ledger struct {
	firm map[heap.Block]bool // has a key for each hold of either kind
	held []heap.Block        // the firm holds, in order
	// doubts are the provisional holds that no reading of the nodes has judged, oldest first. Some
	// may have become firm. The elements never change, so a copy stays valid without the lock.
	doubts  []doubt
	named   []heap.Block // the provisional holds that a node may name
	doubted bool         // it has had a provisional hold, which its owner may still be letting go of

	// young are the buffers that were allocated while the capture stood at frontier. No
	// node can name them as long as it stays there.
	young    map[heap.Buffer]bool
	frontier nodes.Frontier
}

func (l *ledger) add(b heap.Block, firm bool) {
	if l.firm == nil {
		l.firm = map[heap.Block]bool{}
	}
	if _, held := l.firm[b]; !held {
		b.Cache.Hold(b.Index)
	}
	l.firm[b] = firm
}

// hold holds a block firmly, and reports whether that is new.
func (l *ledger) hold(b heap.Block) bool {
	if l.firm[b] {
		return false
	}
	l.add(b, true)
	l.held = append(l.held, b)
	return true
}

// observe notes where the capture stands now.
func (l *ledger) observe(now nodes.Frontier) {
	if !now.Same(l.frontier) {
		l.young, l.frontier = nil, now
	}
}

// allocated notes a buffer that nobody had the address of when the capture stood at now.
func (l *ledger) allocated(b heap.Buffer, now nodes.Frontier) {
	l.observe(now)
	if !now.Open() {
		return
	}
	if l.young == nil {
		l.young = map[heap.Buffer]bool{}
	}
	l.young[b] = true
}

// freeing holds a buffer's block provisionally, unless it is held already or young.
func (l *ledger) freeing(buffer heap.Buffer, b heap.Block) {
	if l.young[buffer] {
		delete(l.young, buffer)
	} else if _, held := l.firm[b]; !held {
		l.add(b, false)
		l.doubted = true
		record := b.Cache.At(b.Index)
		l.doubts = append(l.doubts, doubt{b, segments.Span{Addr: record.Addr, Size: record.Size}})
	}
}

// judge settles the first of the doubts, by whether a node may name each. It returns those
// that are no longer held.
func (l *ledger) judge(named []bool) (dropped []heap.Block) {
	for i, d := range l.doubts[:len(named)] {
		if named[i] {
			l.named = append(l.named, d.Block)
		} else {
			dropped = l.drop(dropped, d.Block)
		}
	}
	l.doubts = l.doubts[len(named):]
	return dropped
}

func (l *ledger) drop(dropped []heap.Block, b heap.Block) []heap.Block {
	if l.firm[b] {
		return dropped
	}
	delete(l.firm, b)
	return append(dropped, b)
}

// provisional returns the blocks that are held provisionally, and some that once were.
func (l *ledger) provisional() []heap.Block {
	all := slices.Clone(l.named)
	for _, d := range l.doubts {
		all = append(all, d.Block)
	}
	return all
}

// endPiece ends the provisional holds, once all of a piece's nodes have been read.
func (l *ledger) endPiece() (dropped []heap.Block) {
	for _, b := range l.provisional() {
		dropped = l.drop(dropped, b)
	}
	l.doubts, l.named, l.young, l.frontier = nil, nil, nil, nodes.Frontier{}
	return dropped
}

// close ends the firm holds. There must be no provisional one.
func (l *ledger) close() (dropped []heap.Block) {
	dropped, *l = l.held, ledger{}
	return dropped
}
