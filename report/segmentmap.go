package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// The map's bounds, which keep the page small however many blocks there are.
const (
	mappedPools = 24
	mapRows     = 10  // shared among the pools, each of which gets at least one
	cellsInRow  = 250 // neighboring blocks that are smaller than a cell are merged
)

// shownStates is the order in which states are listed and drawn.
var shownStates = [...]snapshot.State{snapshot.Live, snapshot.Pending, snapshot.Held, snapshot.Scratch, snapshot.Idle}

// poolMap draws a pool's reserved bytes in order of address, wrapped into rows.
type poolMap struct {
	Title, Caption string
	Rows           [][]cell

	rowBytes, filled int64
	merged           [len(shownStates)]int64 // by state, not yet drawn
	mergedBytes      int64
}

type cell struct {
	State string
	// Left and Width are percentages of the row.
	Left, Width string
	// Starts marks the first cell of a segment.
	Starts bool
	Text   string
	// Stack indexes the page's stacks.
	Stack  int
	offset int64 // in the pool's bytes
}

// segmentMaps draws the largest pools, and sums up any others that have memory.
func (d *device) segmentMaps(stacks *stackTable) (drawn []*poolMap, others string) {
	byPool := d.memory.ByPool()
	largest := slices.DeleteFunc(d.poolsBySize(), func(p snapshot.Pool) bool { return d.reservedBy(p) == 0 })
	stitched := map[uint64]snapshot.Buffer{}
	for b := range d.memory.Buffers() {
		if b.Pieces > 1 {
			stitched[b.Addr] = b
		}
	}
	describe := func(seg *snapshot.Segment, b snapshot.Block) cell {
		return cell{Text: d.describeBlock(seg, b, stitched[b.Stitched]), Stack: stacks.Add(d.whole.Site(b.Site))}
	}
	var rest table
	for _, pool := range first(&rest, largest, mappedPools, "pool", d.reservedBy) {
		size := d.reservedBy(pool)
		rows := max(1, mapRows*size/d.usage.Reserved)
		m := &poolMap{Title: poolTitle(pool), rowBytes: (size + rows - 1) / rows}
		segments := 0
		for seg := range byPool[pool.ID].Segments() {
			m.addSegment(seg, describe)
			segments++
		}
		m.drawMerged()
		m.Caption = fmt.Sprintf("%s in %s, %s a row", Size(size), plural(segments, "segment"), Size(m.rowBytes))
		drawn = append(drawn, m)
	}
	return drawn, strings.Join(rest.Notes, "")
}

// describeBlock describes a block, and gives its buffer's size as the tables do. If the block is a piece of a
// stitched buffer, whole is that buffer.
func (d *device) describeBlock(seg *snapshot.Segment, b snapshot.Block, whole snapshot.Buffer) string {
	state := stateWords[b.State].Name
	text := fmt.Sprintf("%s %s at %#x", Size(cmp.Or(b.Requested, b.Size)), state, b.Addr)
	if whole.Pieces > 1 {
		text = fmt.Sprintf("%s %s at %#x\nstitched from %d pieces: this one has %s at %#x", Size(whole.Requested), state, whole.Addr, whole.Pieces, Size(b.Size), b.Addr)
	}
	text += fmt.Sprintf("\nin a %v segment of %s, stream %v", seg.Kind, Size(seg.Size), seg.Stream)
	if site := d.whole.Site(b.Site); site.Estimated {
		text += "\nprobably " + d.siteName(site)
	} else if b.Site != 0 {
		text += "\n" + d.siteName(site)
	}
	return text
}

func (m *poolMap) addSegment(seg *snapshot.Segment, describe func(*snapshot.Segment, snapshot.Block) cell) {
	smallest := max(1, m.rowBytes/cellsInRow)
	starts := seg.Reserved >= smallest
	if starts {
		m.drawMerged()
	}
	start := m.filled
	for b := range seg.Backed() {
		if b.Size < smallest {
			m.merged[b.State] += b.Size
			if m.mergedBytes += b.Size; m.mergedBytes >= smallest {
				m.drawMerged()
			}
			continue
		}
		m.drawMerged()
		m.draw(b.State, b.Size, describe(seg, b))
	}
	if starts {
		m.drawMerged()
		row := m.Rows[start/m.rowBytes]
		row[slices.IndexFunc(row, func(c cell) bool { return c.offset == start })].Starts = true
	}
}

func (m *poolMap) drawMerged() {
	for _, state := range shownStates {
		if size := m.merged[state]; size > 0 {
			m.draw(state, size, cell{Text: fmt.Sprintf("%s %s in small blocks", Size(size), stateWords[state].Name)})
		}
	}
	clear(m.merged[:])
	m.mergedBytes = 0
}

func (m *poolMap) draw(state snapshot.State, size int64, c cell) {
	percent := func(bytes int64) string { return fmt.Sprintf("%.3f", 100*float64(bytes)/float64(m.rowBytes)) }
	for size > 0 {
		left := m.filled % m.rowBytes
		if left == 0 {
			m.Rows = append(m.Rows, nil)
		}
		part, row := min(size, m.rowBytes-left), &m.Rows[len(m.Rows)-1]
		c.State, c.Left, c.Width, c.offset = stateWords[state].Name, percent(left), percent(part), m.filled
		*row = append(*row, c)
		m.filled, size = m.filled+part, size-part
	}
}
