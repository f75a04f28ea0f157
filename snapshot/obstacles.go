package snapshot

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/pools"
)

// Reason says why a trim cannot release some memory.
type Reason uint8

// The reasons for an Obstacle.
const (
	// Neighbor buffers are live, and share a page or a segment with idle memory.
	Neighbor Reason = iota
	// Survivor buffers are live in a closed pool, which is kept only because of them.
	Survivor
	// PendingWork may still use buffers that were freed.
	PendingWork
	// HeldByGraph buffers were freed, but a graph uses them.
	HeldByGraph
	// GraphScratch stays until the graphs that work in it are closed.
	GraphScratch
)

// Obstacle is a group of blocks that keep memory from being released. They have the same pool, site and reason.
type Obstacle struct {
	Reason Reason
	Pool   pools.ID
	Site   SiteID
	// Graph is set only for GraphScratch. It is the graph in whose window the pages are counted.
	Graph GraphID
	// Addr is the address of the first buffer and Buffers their number. Scratch
	// has neither.
	Addr    uint64
	Buffers int
	// Bytes is the size of the buffers themselves, with all the pieces of a stitched one.
	Bytes int64
	// Idle is the idle bytes that share their pages or segments. Where several
	// blocks pin the same bytes, each gets an equal part.
	Idle int64
}

// Kept returns the bytes that are reserved only because of the obstacle. A
// Neighbor is in ordinary use, so its own bytes are not among them.
func (o Obstacle) Kept() int64 {
	if o.Reason == Neighbor {
		return o.Idle
	}
	return o.Idle + o.Bytes
}

// Obstacles returns what keeps the selected memory from being released, with
// the largest Kept first. Pools can share a page, so an obstacle may lie outside
// the selection. Idle bytes that no obstacle counts can be released by a trim.
func (s Selection) Obstacles() []Obstacle {
	found := slices.DeleteFunc(s.searchObstacles().found, func(o Obstacle) bool { return o.Kept() == 0 })
	slices.SortStableFunc(found, func(a, b Obstacle) int { return cmp.Compare(b.Kept(), a.Kept()) })
	return found
}

func (s Selection) searchObstacles() obstacleSearch {
	if len(s.segments) == 0 {
		return obstacleSearch{}
	}
	all := s.snap.Segments
	if s.host {
		all = s.snap.HostSegments
	}
	search := obstacleSearch{snap: s.snap, index: map[Obstacle]int{}, uncounted: map[uint64]int64{}, stranded: map[pools.ID]int64{}}
	for b := range s.snap.All().Buffers() {
		if b.Pieces > 1 {
			search.uncounted[b.Addr] = b.Size
		}
	}
	selected := s.segments
	for i := range all {
		isSelected := len(selected) > 0 && selected[0] == &all[i]
		if isSelected {
			selected = selected[1:]
		}
		search.addSegment(&all[i], isSelected)
	}
	search.endUnit()
	return search
}

// unit returns the bounds of what the driver must take back whole in order to
// release addr: its page, or its segment.
func (s *Segment) unit(addr uint64) (start, end uint64) {
	if len(s.PageBounds) > 0 {
		next, _ := slices.BinarySearch(s.PageBounds, addr+1)
		return s.PageBounds[next-1], s.PageBounds[next]
	}
	var size uint64
	switch s.Kind {
	case Mapped:
		size = uint64(cmp.Or(s.PageSize, 16<<20))
	case Window, Elastic:
		size = uint64(cmp.Or(s.PageSize, 2<<20))
	default:
		return s.Addr, s.Addr + uint64(s.Size)
	}
	start = addr - (addr-s.PageBase)%size
	return start, start + size
}

// obstacleSearch walks blocks in order of address, one unit of release at a time.
type obstacleSearch struct {
	snap      *Snapshot
	found     []Obstacle
	index     map[Obstacle]int // from an obstacle without its totals to its place in found
	uncounted map[uint64]int64 // by address, the size of each stitched buffer, or 0 once it is counted in found
	// stranded has the idle bytes that obstacles count, by the pool that owns them.
	stranded map[pools.ID]int64

	start uint64     // of the current unit
	idle  []idlePart // its selected idle bytes
	pins  []*pin     // its other blocks
}

type idlePart struct {
	pool  pools.ID
	bytes int64
}

type pin struct {
	segment *Segment
	block   Block
	reason  Reason
	listed  bool
}

func (o *obstacleSearch) addSegment(seg *Segment, selected bool) {
	if seg.Kind == Spare || seg.Reserved == 0 { // no page of its own is in use
		return
	}
	pool, described := o.snap.FindPool(seg.Pool)
	reasonFor := [...]Reason{Live: Neighbor, Pending: PendingWork, Held: HeldByGraph, Scratch: GraphScratch}
	if described && pool.Closed() {
		reasonFor[Live] = Survivor
	}
	var idleLeft int64
	if selected {
		idleLeft = seg.Bytes(Idle)
		if scratch := seg.Bytes(Scratch); scratch > 0 {
			o.obstacle(seg, Block{}, GraphScratch).Bytes += scratch
		}
	}
	for _, b := range seg.Blocks {
		var p *pin
		if b.State != Idle {
			p = &pin{segment: seg, block: b, reason: reasonFor[b.State]}
			if selected && p.reason != Neighbor {
				o.list(p)
			}
		}
		// A block can share only its first and last units with other blocks.
		blockEnd := b.Addr + uint64(b.Size)
		for _, addr := range [...]uint64{b.Addr, blockEnd - 1} {
			start, end := seg.unit(addr)
			if start != o.start {
				o.endUnit()
				o.start = start
			}
			if p != nil {
				o.pins = append(o.pins, p)
			} else if part := int64(min(end, blockEnd) - max(start, b.Addr)); part < int64(end-start) {
				part = min(part, idleLeft)
				o.idle = append(o.idle, idlePart{seg.Pool, part})
				idleLeft -= part
			}
			if end >= blockEnd {
				break
			}
		}
	}
}

// endUnit divides the unit's idle bytes among the blocks that keep it from being released.
func (o *obstacleSearch) endUnit() {
	var idle int64
	for _, part := range o.idle {
		if len(o.pins) > 0 {
			idle += part.bytes
			o.stranded[part.pool] += part.bytes
		}
	}
	for i := 0; i < len(o.pins) && idle > 0; i++ {
		share := idle / int64(len(o.pins)-i)
		o.list(o.pins[i]).Idle += share
		idle -= share
	}
	o.idle, o.pins = o.idle[:0], o.pins[:0]
}

// list returns the block's obstacle. The first call for a block also adds the block to the obstacle's totals.
func (o *obstacleSearch) list(p *pin) *Obstacle {
	found := o.obstacle(p.segment, p.block, p.reason)
	if p.listed || p.reason == GraphScratch {
		return found
	}
	p.listed = true
	size := p.block.Size
	if whole, stitched := o.uncounted[p.block.Stitched]; stitched { // the first piece to be listed counts for the whole buffer
		size, o.uncounted[p.block.Stitched] = whole, 0
	}
	if size > 0 {
		found.Addr, found.Buffers, found.Bytes = cmp.Or(found.Addr, p.block.bufferAddr()), found.Buffers+1, found.Bytes+size
	}
	return found
}

func (o *obstacleSearch) obstacle(seg *Segment, b Block, reason Reason) *Obstacle {
	key := Obstacle{Reason: reason, Pool: seg.Pool, Site: b.Site}
	if reason == GraphScratch {
		key.Site, key.Graph = 0, seg.Graph
	}
	i, ok := o.index[key]
	if !ok {
		i = len(o.found)
		o.index[key] = i
		o.found = append(o.found, key)
	}
	return &o.found[i]
}
