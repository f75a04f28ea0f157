package arena

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/snapshot"
)

// A note holds the facts about a buffer that do not fit in its block's record. Most buffers need no note.
type note struct {
	block  blocks.Index
	uses   []*timeline.Timeline // other streams that have used it
	fences timeline.Fences      // what must pass before it is reused
	holds  int                  // graphs and open captures that keep it
	pieces []blocks.Index       // if stitched
	alias  *Alias               // if stitched
	guard  Guard
	queued bool // whether it is on a waitlist
	shared bool // whether another process may have imported its pages
}

type parking struct {
	notes      []note // Block.Note is an index plus 1
	spareNotes []uint32
	pending    Waitlist[blocks.Index]
	// The bytes of the parked blocks that no graph holds, and of those that a graph holds.
	pendingBytes, heldBytes int64
}

func (a *Arena) note(i blocks.Index) *note {
	b := a.set.At(i)
	if b.Note == 0 {
		if n := len(a.spareNotes); n > 0 {
			b.Note, a.spareNotes = a.spareNotes[n-1], a.spareNotes[:n-1]
		} else {
			a.notes = append(a.notes, note{})
			b.Note = uint32(len(a.notes))
		}
		a.notes[b.Note-1].block = i
	}
	return &a.notes[b.Note-1]
}

// noNote is the empty note that peek returns for a buffer that has none. Nothing writes to it.
var noNote note

// peek returns a block's note for reading only. Unlike [Arena.note], it never creates one.
func (a *Arena) peek(i blocks.Index) *note {
	if n := a.set.At(i).Note; n != 0 {
		return &a.notes[n-1]
	}
	return &noNote
}

// Past returns the fence after the work of the earlier buffers in a block's memory.
func (a *Arena) Past(i blocks.Index) timeline.Fence { return a.Fence(a.set.At(i).Stamp) }

// Use records that line's stream uses a live block. At its first use, the stream is made to wait
// for the work of the earlier buffers in the same memory.
func (a *Arena) Use(i blocks.Index, line *timeline.Timeline) error {
	return a.UseAfter(i, line, a.BeforeFirstUse(i, line.IsLane()))
}

// UseAfter is Use with the fence that the first use must wait for.
func (a *Arena) UseAfter(i blocks.Index, line *timeline.Timeline, past timeline.Fence) error {
	line.NoteWork()
	if line == a.line || slices.Contains(a.Users(i), line) {
		return nil
	}
	if !past.Precedes(line) {
		if err := past.Order(line); err != nil {
			return err
		}
	}
	n := a.note(i)
	n.uses = append(forgetRetired(n.uses), line)
	if a.line == nil || a.line.Device() == line.Device() { // the history has no ID for another device's stream
		a.events.Add(snapshot.Event{Action: snapshot.Use, Addr: uint64(a.set.At(i).Addr), Stream: line.ID, Pool: a.Account.Pool})
	}
	return nil
}

// forgetRetired drops the streams that are gone from a buffer's list of users, or a long-lived
// buffer would remember every stream that ever used it. We never learn that a retired fleeting
// stream has finished, so the whole device's timeline takes its place in the list.
func forgetRetired(uses []*timeline.Timeline) []*timeline.Timeline {
	for k, t := range uses {
		if whole := t.Device().Whole(); t.Fleeting && t.Retired() && !slices.Contains(uses, whole) {
			uses[k] = whole
		}
	}
	return slices.DeleteFunc(uses, func(t *timeline.Timeline) bool {
		return t.Gone() || t.Fleeting && t.Retired() && slices.Contains(uses, t.Device().Whole())
	})
}

// EndUse notes that line's later work does not touch a live block.
func (a *Arena) EndUse(i blocks.Index, line *timeline.Timeline) {
	if at := slices.Index(a.Users(i), line); at >= 0 {
		n := a.note(i)
		n.uses = slices.Delete(n.uses, at, at+1)
		n.endUse(line)
		a.events.Add(snapshot.Event{Action: snapshot.Done, Addr: uint64(a.set.At(i).Addr), Stream: line.ID, Pool: a.Account.Pool})
	}
}

func (n *note) endUse(line *timeline.Timeline) {
	fence := line.Now()
	// Sealing now keeps the stream's later work from delaying reuse. Should
	// it fail, whoever polls the fence seals it.
	_ = fence.Seal()
	n.fences.Add(fence)
}

// Users returns the other streams that have used a live block.
func (a *Arena) Users(i blocks.Index) []*timeline.Timeline { return a.peek(i).uses }

// A Guard is asked before each use of a buffer whose memory others may overwrite, such as a graph's
// transient output.
type Guard interface {
	// Admit notes that a running stream is about to use the buffer, or refuses.
	Admit(user *timeline.Timeline) error
}

// SetGuard gives a live block a guard until it is released.
func (a *Arena) SetGuard(i blocks.Index, guard Guard) { a.note(i).guard = guard }

// Guard returns the guard of a live or parked block, or nil.
func (a *Arena) Guard(i blocks.Index) Guard { return a.peek(i).guard }

// MarkShared records that another process may import a live block's pages. The mark lasts until the
// block is released.
func (a *Arena) MarkShared(i blocks.Index) { a.note(i).shared = true }

// Shared reports whether MarkShared has been called on a live or parked block.
func (a *Arena) Shared(i blocks.Index) bool { return a.peek(i).shared }

// Kept reports whether anything but its Users could delay a block's reuse after a free: a graph
// that holds it, the arena's [Readers], or the fences of earlier uses.
func (a *Arena) Kept(i blocks.Index) bool {
	return a.readers != nil || a.Held(i) || len(a.peek(i).fences) > 0
}

// Held reports whether a graph or a capture holds a block.
func (a *Arena) Held(i blocks.Index) bool { return a.peek(i).holds > 0 }

// Hold keeps a live or parked block from reuse until Unhold.
func (a *Arena) Hold(i blocks.Index) { a.addHolds(i, 1) }

func (a *Arena) addHolds(i blocks.Index, delta int) *note {
	n := a.note(i)
	a.countParked(n, -1)
	n.holds += delta
	a.countParked(n, 1)
	return n
}

// countParked adds a parked block's size to heldBytes or pendingBytes if sign is 1, and subtracts
// it if sign is -1.
func (a *Arena) countParked(n *note, sign int64) {
	switch b := a.set.At(n.block); {
	case b.State != blocks.Parked:
	case n.holds > 0:
		a.heldBytes += sign * b.Size
	default:
		a.pendingBytes += sign * b.Size
	}
}

// Unhold undoes a Hold. last follows all of the holder's work, and the block is not reused until
// those fences have passed.
func (a *Arena) Unhold(i blocks.Index, last timeline.Fences) {
	if a.notes == nil { // the graph is a peer's, and has outlived the arena
		return
	}
	n := a.addHolds(i, -1)
	n.fences.Merge(last)
	if b := a.set.At(i); b.State == blocks.Parked {
		if n.holds == 0 {
			a.meter.Add(0, -b.Size)
		}
		a.List()
		a.settle(i, n)
	}
}

func (a *Arena) park(i blocks.Index, b *blocks.Block) {
	b.State, b.Stamp = blocks.Parked, a.epoch.Load()
	n := a.note(i)
	a.countParked(n, 1)
	for _, line := range n.uses {
		n.endUse(line)
	}
	clear(n.uses)
	n.uses = n.uses[:0]
	a.settle(i, n)
}

// settle releases or queues a parked block, unless it is held.
func (a *Arena) settle(i blocks.Index, n *note) {
	if n.holds > 0 || n.queued {
		return
	}
	if n.queued = a.pending.Add(i, n.fences); !n.queued {
		a.release(i, n)
	}
}

func (a *Arena) release(i blocks.Index, n *note) {
	b := a.set.At(i)
	a.countParked(n, -1)
	if a.spilled > 0 {
		a.spilled -= a.SpilledOf(i)
	}
	a.spareNotes = append(a.spareNotes, b.Note)
	if n.alias == nil {
		a.put(i, b.Stamp)
	} else {
		for _, piece := range n.pieces {
			a.put(piece, b.Stamp)
		}
		a.leave(n.alias, b.Stamp)
		a.set.Discard(i)
	}
	*n = note{uses: n.uses, fences: n.fences[:0], pieces: n.pieces[:0]}
}

// AllWork adds fences after all queued work that may touch the arena's memory,
// other than that of live graphs.
func (a *Arena) AllWork(fences *timeline.Fences) {
	fences.Add(a.Now())
	a.OtherWork(fences, nil)
}

// WorkOn adds fences after the queued work that may touch a live block, other than that of
// live graphs.
func (a *Arena) WorkOn(i blocks.Index, fences *timeline.Fences) {
	fences.Add(a.Now())
	a.peek(i).addWork(fences)
}

func (n *note) addWork(fences *timeline.Fences) {
	fences.Merge(n.fences)
	for _, line := range n.uses {
		fences.Add(line.Now())
	}
}

// OtherWork is like AllWork, but leaves out the arena's own stream and the blocks in except.
func (a *Arena) OtherWork(fences *timeline.Fences, except map[blocks.Index]bool) {
	for i := range a.notes {
		if !except[a.notes[i].block] {
			a.notes[i].addWork(fences)
		}
	}
}

// ForgetWork says that the other streams' work on a live block has finished.
func (a *Arena) ForgetWork(i blocks.Index) {
	if a.set.At(i).Note != 0 {
		n := a.note(i)
		n.uses, n.fences = nil, nil
	}
}

// Parked returns the freed bytes that wait for other streams, and for graphs.
func (a *Arena) Parked() (pending, held int64) {
	if a.Sparse != nil {
		return a.sparseParked()
	}
	return a.pendingBytes, a.heldBytes
}
