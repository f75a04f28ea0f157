package graph

import (
	"slices"

	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A hold on a block lets the user free the buffer, but keeps its memory from being reused
// until the hold is let go.

// LetGo undoes a hold on each block. The blocks can be reused once the fences in last have
// passed. It takes their caches' locks.
func LetGo(held []heap.Block, last timeline.Fences) {
	for _, b := range held {
		b.Cache.LetGo(b.Index, last)
	}
}

// A doubt is a block that was freed during a capture. The graph may still use it, since its
// address may be in nodes that have not been read yet.
type doubt struct {
	heap.Block
	Span segments.Span
}

// A ledger is one graph's holds. A firm hold lasts as long as the graph. A provisional one
// lasts until the nodes show that the graph does not use the block.
//
// The ledger's owner guards it with a lock. Methods that take a block need the lock of the block's
// cache too. When a method returns dropped blocks, the caller must pass them to [LetGo].
type ledger struct {
	firm map[heap.Block]bool // has a key for each hold of either kind
	held []heap.Block        // the firm holds, in order
	// doubts are the provisional holds that have not been checked against the nodes yet,
	// oldest first. Some may have become firm since. The elements never change, so a copy of
	// the slice stays valid without the lock.
	doubts  []doubt
	named   []heap.Block // the provisional holds that were checked, and that a node may use
	doubted bool         // there has been a provisional hold, which the owner may still be letting go of

	// young are the buffers that were allocated since the capture reached frontier. No node
	// can use them until the capture adds another node.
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

// observe notes the capture's current frontier. If that has moved, no buffer is young any more.
func (l *ledger) observe(now nodes.Frontier) {
	if !now.Same(l.frontier) {
		l.young, l.frontier = nil, now
	}
}

// allocated notes a new buffer. now is the capture's frontier from before anyone had the buffer's address.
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

// judge settles the first len(named) doubts. named[i] says whether a node may use doubt i. It
// returns the blocks that are no longer held.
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

// provisional returns the blocks that are held provisionally. It may include some whose holds
// have since become firm.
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
