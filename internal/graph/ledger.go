package graph

import (
	"slices"

	"github.com/gpumem/gpumem/internal/graph/nodes"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// A hold lets a buffer be freed, but parks its block until the hold is let go.

// Block is what a graph holds.
type Block = heap.Block

// LetGo undoes a hold on each block, all of whose work is before last. It takes their
// caches' locks.
func LetGo(held []Block, last timeline.Fences) {
	for _, b := range held {
		b.Cache.LetGo(b.Index, last)
	}
}

// A Doubt is a block that was freed during a capture, and that nodes which have not been
// read yet may name.
type Doubt struct {
	Block
	Span segments.Span
}

// Ledger is one graph's holds. A firm hold lasts as long as the graph. A provisional one
// lasts until the nodes show that the graph does not use the block.
//
// Its owner guards it with a lock. Methods that take a Block need its cache's lock too,
// and those that return blocks leave it to the caller to [LetGo] of them.
type Ledger struct {
	firm    map[Block]bool // has a key for each hold of either kind
	held    []Block        // the firm holds, in order
	doubt   []Doubt        // provisional holds, oldest first; some may have become firm
	named   []Doubt        // likewise, those that a node may name
	doubted bool

	// young are the buffers that were allocated while the capture stood at frontier. No
	// node can name them as long as it stays there.
	young    map[heap.Buffer]struct{}
	frontier nodes.Frontier
}

func (l *Ledger) add(b Block, firm bool) {
	if l.firm == nil {
		l.firm = map[Block]bool{}
	}
	if _, held := l.firm[b]; !held {
		b.Cache.Hold(b.Index)
	}
	l.firm[b] = firm
}

// Hold holds a block firmly, and reports whether that is new.
func (l *Ledger) Hold(b Block) bool {
	if l.firm[b] {
		return false
	}
	l.add(b, true)
	l.held = append(l.held, b)
	return true
}

// Holds reports whether it holds a block firmly.
func (l *Ledger) Holds(b Block) bool { return l.firm[b] }

// HoldsElastic reports whether it holds an elastic buffer firmly.
func (l *Ledger) HoldsElastic() bool {
	return slices.ContainsFunc(l.held, func(b Block) bool { return b.Cache.Role == heap.Elastic })
}

// Len returns the number of firm holds.
func (l *Ledger) Len() int { return len(l.held) }

// Observe notes where the capture stands now.
func (l *Ledger) Observe(now nodes.Frontier) {
	if !now.Same(l.frontier) {
		l.young, l.frontier = nil, now
	}
}

// Allocated notes a buffer that nobody had the address of when the capture stood at now.
func (l *Ledger) Allocated(b heap.Buffer, now nodes.Frontier) {
	l.Observe(now)
	if !now.Open() {
		return
	}
	if l.young == nil {
		l.young = map[heap.Buffer]struct{}{}
	}
	l.young[b] = struct{}{}
}

// Young reports whether the capture had added no node in b's life at the last Observe.
func (l *Ledger) Young(b heap.Buffer) bool {
	_, young := l.young[b]
	return young
}

// Freeing holds a buffer's block provisionally, unless it is held already or young.
func (l *Ledger) Freeing(buffer heap.Buffer, b Block) {
	if l.Young(buffer) {
		delete(l.young, buffer)
	} else if _, held := l.firm[b]; !held {
		l.add(b, false)
		l.doubted = true
		record := b.Cache.At(b.Index)
		l.doubt = append(l.doubt, Doubt{b, segments.Span{Addr: record.Addr, Size: record.Size}})
	}
}

// HasDoubted reports whether it has ever had a provisional hold. Unlike Doubts, it stays
// true while the caller lets go of them.
func (l *Ledger) HasDoubted() bool { return l.doubted }

// Doubts returns the provisional holds that no reading of the nodes has judged. The
// result stays valid without the lock.
func (l *Ledger) Doubts() []Doubt { return l.doubt }

// Judge settles the first of Doubts, by whether a node may name each. It returns those
// that are no longer held.
func (l *Ledger) Judge(named []bool) (dropped []Block) {
	for i, d := range l.doubt[:len(named)] {
		if named[i] {
			l.named = append(l.named, d)
		} else {
			dropped = l.drop(dropped, d.Block)
		}
	}
	l.doubt = l.doubt[len(named):]
	return dropped
}

func (l *Ledger) drop(dropped []Block, b Block) []Block {
	if l.firm[b] {
		return dropped
	}
	delete(l.firm, b)
	return append(dropped, b)
}

// Provisional returns the blocks that are held provisionally, and some that once were.
func (l *Ledger) Provisional() (all []Block) {
	for _, list := range [...][]Doubt{l.named, l.doubt} {
		for _, d := range list {
			all = append(all, d.Block)
		}
	}
	return all
}

// EndPiece ends the provisional holds, once all of a piece's nodes have been read.
func (l *Ledger) EndPiece() (dropped []Block) {
	for _, b := range l.Provisional() {
		dropped = l.drop(dropped, b)
	}
	l.doubt, l.named, l.young, l.frontier = nil, nil, nil, nodes.Frontier{}
	return dropped
}

// Close ends the firm holds. There must be no provisional one.
func (l *Ledger) Close() (dropped []Block) {
	dropped, *l = l.held, Ledger{}
	return dropped
}
