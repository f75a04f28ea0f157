package trace

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
)

// ErrTooLarge is the error for a trace past one of the limits in docs/traces.md.
var ErrTooLarge = errors.New("the trace is past a limit")

const (
	maxLines     = 1 << 25
	maxBytes     = 1 << 30
	maxLineBytes = 1 << 12
	maxStreams   = 1 << 12
	maxPools     = 1 << 16
	maxGraphs    = 1 << 16
	maxLive      = 1 << 62
	maxBuffer    = 1 << 40 // the allocator refuses a larger request as invalid
)

func tooLarge(most int64, of string) error {
	return fmt.Errorf("%w: it has more than %s %s", ErrTooLarge, humanize.Comma(most), of)
}

// builder checks lines in order and turns them into a Trace.
type builder struct {
	trace Trace

	buffers         map[uint64]liveBuffer
	freeSlots       []uint32
	live, graphLive int64

	streams, pools numbering
	// closedAt and destroyedAt hold the line that ended a pool or a graph.
	closedAt, destroyedAt map[uint32]int
	// firstCapture holds the index of the op of each pool's first capture.
	firstCapture map[uint32]int
	graphPools   []uint32 // by graph
	open         int      // the index of the op of the open capture or lent work, or -1
}

type liveBuffer struct {
	size     int64
	line     uint32
	slot     uint32
	stream   uint16
	captured bool
}

func newBuilder() *builder {
	return &builder{
		buffers: map[uint64]liveBuffer{}, closedAt: map[uint32]int{}, destroyedAt: map[uint32]int{}, firstCapture: map[uint32]int{}, open: -1,
	}
}

// add appends the line with the given number.
func (b *builder) add(number int, l line) error {
	o, err := b.resolve(number, l)
	if err != nil {
		return &LineError{Line: number, Err: err}
	}
	t := &b.trace
	t.ops, t.lines = append(t.ops, o), append(t.lines, uint32(number))
	if b.live > t.peakLive {
		t.peakLive, t.peakAt = b.live, len(t.ops)
	}
	t.graphPeakLive = max(t.graphPeakLive, b.graphLive)
	return nil
}

func (b *builder) finish() (*Trace, error) {
	if b.open >= 0 {
		return nil, &LineError{Line: b.openLine(), Err: fmt.Errorf("this %s has no end: is the file cut short?", b.openWhat())}
	}
	t := b.trace // a copy, which lets the builder's maps go
	t.streams, t.pools = b.streams.names, b.pools.names
	for calls := 0; calls < t.calls/2; t.halfAt++ {
		if t.ops[t.halfAt].kind.isCall() {
			calls++
		}
	}
	return &t, nil
}

func (b *builder) openLine() int { return int(b.trace.lines[b.open]) }

func (b *builder) lending() bool { return b.open >= 0 && b.trace.ops[b.open].kind == opLend }

func (b *builder) openWhat() string {
	if b.lending() {
		return "lent work"
	}
	return "capture"
}

// inGraphPool reports whether a stream's allocations come from a graph pool.
func (b *builder) inGraphPool(stream uint16) bool {
	return b.open >= 0 && b.trace.ops[b.open].stream == stream
}

func (b *builder) capturing(stream uint16) bool { return b.inGraphPool(stream) && !b.lending() }

func (b *builder) resolve(number int, l line) (o op, err error) {
	if l.size > maxLive {
		return o, tooLarge(maxLive, "bytes in one size")
	}
	o = op{kind: l.kind, size: int64(l.size)}
	if l.kind.hasStream() {
		if o.stream, err = b.stream(l.stream); err != nil {
			return o, err
		}
	}
	switch l.kind {
	case opAlloc:
		err = b.alloc(number, l.object, &o)
	case opWait:
		err = b.wait(l.object, &o)
	case opFree, opUse, opDone:
		err = b.touch(l.object, &o)
	case opCapture, opAnnounce, opLend, opClose:
		err = b.pool(number, l.object, &o)
	case opEnd:
		err = b.end()
	case opLaunch, opDestroy:
		err = b.graph(number, l.object, &o)
	}
	if (l.kind == opSync && b.open >= 0 && !b.lending()) || ((l.kind == opSyncStream || l.kind == opLaunch) && b.capturing(o.stream)) {
		err = b.breaksCapture(l.kind)
	}
	return o, err
}

func (b *builder) breaksCapture(k kind) error {
	return fmt.Errorf("%s would break the capture that began on line %d", forms[k].word, b.openLine())
}

func (b *builder) stream(name uint64) (uint16, error) {
	index := b.streams.index(name)
	if index >= maxStreams {
		return 0, tooLarge(maxStreams, "streams")
	}
	return uint16(index), nil
}

// wait resolves the stream that is waited for. To wait for a capturing stream is
// to join its capture, and a trace's captures have one stream each.
func (b *builder) wait(name uint64, o *op) error {
	other, err := b.stream(name)
	if err != nil {
		return err
	}
	if b.capturing(other) {
		return b.breaksCapture(opWait)
	}
	o.object = uint32(other)
	return nil
}

// numbering gives names dense indexes, in the order of their first use.
type numbering struct {
	names   []uint64
	indexes map[uint64]int
}

func (n *numbering) index(name uint64) int {
	index, known := n.indexes[name]
	if !known {
		if n.indexes == nil {
			n.indexes = map[uint64]int{}
		}
		index, n.names = len(n.names), append(n.names, name)
		n.indexes[name] = index
	}
	return index
}

func (b *builder) alloc(number int, id uint64, o *op) error {
	if old, taken := b.buffers[id]; taken {
		return fmt.Errorf("buffer %d is already allocated, since line %d", id, old.line)
	}
	if o.size > maxLive-b.live {
		return tooLarge(maxLive, "bytes live at once")
	}
	if last := len(b.freeSlots) - 1; last >= 0 {
		o.object, b.freeSlots = b.freeSlots[last], b.freeSlots[:last]
	} else {
		o.object = uint32(b.trace.slots)
		b.trace.slots++
	}
	buffer := liveBuffer{size: o.size, line: uint32(number), slot: o.object, stream: o.stream, captured: b.inGraphPool(o.stream)}
	b.buffers[id] = buffer
	b.count(buffer, buffer.size)
	return nil
}

func (b *builder) count(buffer liveBuffer, change int64) {
	b.trace.calls++
	b.live += change
	if buffer.captured {
		b.graphLive += change
	}
}

// touch resolves a use, the end of one, or a free.
func (b *builder) touch(id uint64, o *op) error {
	buffer, live := b.buffers[id]
	if !live {
		return fmt.Errorf("buffer %d is not live: it was never allocated, or is already freed", id)
	}
	o.object = buffer.slot
	if o.kind == opFree {
		o.stream = buffer.stream
		delete(b.buffers, id)
		b.freeSlots = append(b.freeSlots, buffer.slot)
		b.count(buffer, -buffer.size)
	}
	return nil
}

// pool resolves a capture of either kind, lent work or a close.
func (b *builder) pool(number int, name uint64, o *op) error {
	o.object = uint32(b.pools.index(name))
	first, captured := b.firstCapture[o.object]
	switch at, closed := b.closedAt[o.object]; {
	case o.object >= maxPools:
		return tooLarge(maxPools, "pools")
	case closed:
		return fmt.Errorf("pool %d was closed on line %d", name, at)
	case o.kind == opClose:
		b.closedAt[o.object] = number
	case b.open >= 0:
		return fmt.Errorf("the %s that began on line %d has not ended", b.openWhat(), b.openLine())
	case b.trace.graphs == maxGraphs && o.kind != opLend:
		return tooLarge(maxGraphs, "captures")
	case captured && (b.trace.ops[first].kind == opAnnounce) != (o.kind == opAnnounce):
		return fmt.Errorf("pool %d has had %s since line %d, and a pool takes only one of capture and announce, and lend goes with capture", name, forms[b.trace.ops[first].kind].word, b.trace.lines[first])
	default:
		b.open = len(b.trace.ops)
		if !captured {
			b.firstCapture[o.object] = b.open
		}
	}
	return nil
}

func (b *builder) end() error {
	if b.open < 0 {
		return errors.New("there is no capture to end")
	}
	if !b.lending() {
		b.graphPools = append(b.graphPools, b.trace.ops[b.open].object)
		b.trace.graphs++
	}
	b.trace.ops[b.open].size, b.open = int64(len(b.trace.ops)), -1
	return nil
}

// graph resolves a launch or a destroy.
func (b *builder) graph(number int, name uint64, o *op) error {
	if name >= uint64(b.trace.graphs) {
		return fmt.Errorf("graph %d has not been captured: graphs are numbered from 0, and there are %d so far", name, b.trace.graphs)
	}
	o.object = uint32(name)
	if at, destroyed := b.destroyedAt[o.object]; destroyed {
		return fmt.Errorf("graph %d was destroyed on line %d", name, at)
	}
	if o.kind == opLaunch && b.lending() && b.graphPools[name] == b.trace.ops[b.open].object {
		return fmt.Errorf("graph %d cannot be launched in the work that its pool was lent to on line %d", name, b.openLine())
	}
	if o.kind == opDestroy {
		b.destroyedAt[o.object] = number
	}
	return nil
}
