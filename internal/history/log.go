// Package history keeps an allocator's latest events and the call sites of its
// buffers.
package history

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	chunkLen = 256
	// tick is the clock's resolution. Reading the real clock costs more than a
	// cache hit.
	tick = time.Millisecond
)

// Log is a bounded history. Each writer fills a chunk of its own under a lock that
// it holds anyway. Events are ordered by turns: a writer takes a new one only if
// another writer, or the clock, has had one since its last event. So a stream that
// is busy alone writes to nothing shared.
type Log struct {
	capacity int
	stop     chan struct{}
	now      atomic.Int64
	_        [64]byte
	turn     atomic.Uint64
	_        [64]byte

	mu      sync.Mutex // a leaf; guards the fields below
	open    map[*Writer]struct{}
	full    []chunk // in the order that they were handed in
	handed  int     // the events ever handed in
	readers int     // the Views whose events are yet to be read; no chunk is reused meanwhile
}

type chunk struct {
	entries []entry
	runs    []run
	// expires is the value of handed at which all of the entries are too old.
	expires int
}

type entry struct {
	addr   uint64
	size   int64
	tag    uint64
	site   snapshot.SiteID
	action snapshot.Action
}

// A run is the entries of one turn, and what they have in common.
type run struct {
	turn   uint64
	time   int64
	stream snapshot.StreamID
	pool   pools.ID
	start  int
}

// Start returns a log of the latest capacity events. Stop it when done.
func Start(capacity int) *Log {
	l := &Log{capacity: capacity, stop: make(chan struct{}), open: map[*Writer]struct{}{}}
	l.now.Store(time.Now().UnixMicro())
	go func() {
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for {
			select {
			case now := <-ticker.C:
				l.now.Store(now.UnixMicro())
				l.turn.Inc()
			case <-l.stop:
				return
			}
		}
	}()
	return l
}

// Stop ends the log's clock. A nil log is already stopped.
func (l *Log) Stop() {
	if l != nil {
		close(l.stop)
	}
}

// Writer adds events to a log. Its owner's lock guards it.
type Writer struct {
	log    *Log
	latest run
	chunk
}

// Attach hands in the writer's events and directs it to l, which may be nil.
func (w *Writer) Attach(l *Log) {
	if old := w.log; old != nil {
		old.mu.Lock()
		delete(old.open, w)
		old.keep(chunk{entries: slices.Clone(w.entries), runs: w.runs})
		old.mu.Unlock()
	}
	*w = Writer{log: l}
}

// On reports whether the writer has a log.
func (w *Writer) On() bool { return w.log != nil }

// Add adds an event, at the log's own time, if the writer has a log.
func (w *Writer) Add(event snapshot.Event) {
	if w.On() {
		w.Put(event.Action, event.Addr, event.Size, event.Stream, event.Pool, event.Site, event.Tag)
	}
}

// Put is Add for a writer that is on. Its arguments stay in registers.
func (w *Writer) Put(action snapshot.Action, addr uint64, size int64, stream snapshot.StreamID, pool pools.ID, site snapshot.SiteID, tag uint64) {
	if len(w.entries) == cap(w.entries) || w.log.turn.Load() != w.latest.turn || stream != w.latest.stream || pool != w.latest.pool {
		w.takeTurn(stream, pool)
	}
	w.entries = w.entries[:len(w.entries)+1]
	e := &w.entries[len(w.entries)-1]
	e.addr, e.size, e.tag, e.site, e.action = addr, size, tag, site, action
}

func (w *Writer) takeTurn(stream snapshot.StreamID, pool pools.ID) {
	l := w.log
	if len(w.entries) == cap(w.entries) {
		l.mu.Lock()
		if w.entries == nil {
			l.open[w] = struct{}{}
		}
		w.chunk = l.keep(w.chunk)
		l.mu.Unlock()
		w.entries = slices.Grow(w.entries, chunkLen)[:0:chunkLen]
	}
	w.latest = run{l.turn.Inc(), l.now.Load(), stream, pool, len(w.entries)}
	w.runs = append(w.runs, w.latest)
}

// keep stores a chunk, and returns an empty one that may have room.
func (l *Log) keep(c chunk) (spare chunk) {
	if len(c.entries) == 0 {
		return spare
	}
	// Of the events handed in from now on, only those in open chunks can be older.
	l.handed += len(c.entries)
	c.expires = l.handed + len(l.open)*chunkLen + l.capacity
	for l.full = append(l.full, c); l.full[0].expires <= l.handed; l.full = l.full[1:] {
		spare, l.full[0] = l.full[0], chunk{}
	}
	if l.readers > 0 {
		return chunk{}
	}
	return chunk{entries: spare.entries[:0], runs: spare.runs[:0]}
}

// View is a log's events at one instant.
type View struct {
	log    *Log
	chunks []chunk
}

// View returns the events so far, whose Events must then be called once. The caller holds
// the lock of every writer, so this copies no event: entries never change once written.
func (l *Log) View() View {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.readers++
	chunks := append(make([]chunk, 0, len(l.full)+len(l.open)), l.full...)
	for w := range l.open {
		chunks = append(chunks, w.chunk)
	}
	return View{l, chunks}
}

// Events returns the latest events in order, with no gap, or none for the zero View. It
// needs no lock.
func (v View) Events() []snapshot.Event {
	l := v.log
	if l == nil {
		return nil
	}
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.readers--
	}()
	type stretch struct {
		*run
		entries []entry
	}
	var all []stretch
	total := 0
	for _, c := range v.chunks {
		total += len(c.entries)
		for i := range slices.Backward(c.runs) {
			r := &c.runs[i]
			all, c.entries = append(all, stretch{r, c.entries[r.start:]}), c.entries[:r.start]
		}
	}
	slices.SortFunc(all, func(a, b stretch) int { return cmp.Compare(a.turn, b.turn) })
	skip, now := max(0, total-l.capacity), int64(0)
	events := make([]snapshot.Event, 0, total-skip)
	for _, s := range all {
		now = max(now, s.time) // writers read the clock after taking their turn, so times may cross
		old := min(skip, len(s.entries))
		for _, e := range s.entries[old:] {
			events = append(events, snapshot.Event{Time: now, Addr: e.addr, Size: e.size, Stream: s.stream, Pool: s.pool, Site: e.site, Tag: e.tag, Action: e.action})
		}
		skip -= old
	}
	return events
}
