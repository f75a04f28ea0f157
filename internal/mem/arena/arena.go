// Package arena holds the memory that one pool has cached for one stream. It serves cache hits, and
// keeps freed blocks from being reused until that is safe.
//
// An arena owns segments, which are ranges of addresses, and cuts them into blocks. A freed block
// is stamped with the current epoch of the stream's timeline, which later tells whether the block's
// work has finished. A freed block that cannot be reused yet is parked. It is either pending, while
// another stream may still use it, or held, while a graph may.
//
// Alloc, AllocExternal, Free, FreeAddress and Check take the arena's lock themselves. Any other
// method must be called inside [Arena.Exclusive]. Only a caller that holds the heap's
// lock may be inside several arenas at once.
package arena

import (
	"cmp"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
	"github.com/gpumem/gpumem/snapshot"
)

// Ref names a buffer by its record and that record's generation, which changes
// when the buffer is freed. The zero Ref is no buffer.
type Ref uint64

// View is a bit of Ref that the arena ignores, so that callers can use it to mark a view of a buffer.
const View Ref = 1 << 31

func makeRef(i blocks.Index, gen uint32) Ref { return Ref(gen)<<32 | Ref(i) }

// Index returns the buffer's record.
func (r Ref) Index() blocks.Index { return blocks.Index(r &^ View) }

// Counters count an arena's buffers. Live and PeakLive are in bytes as requested, before rounding.
type Counters struct {
	Live, PeakLive int64
	Allocs, Frees  int64
}

// Add adds other's counts. The sum of two peaks is an upper bound on the joint one.
func (c *Counters) Add(other Counters) {
	c.Live += other.Live
	c.PeakLive += other.PeakLive
	c.Allocs += other.Allocs
	c.Frees += other.Frees
}

// Traits describe an arena's segments.
type Traits struct {
	// Kind names them in snapshots.
	Kind snapshot.SegmentKind
	// Grain is the granularity, in bytes, at which memory can leave the arena.
	Grain int64
	// OwnsPagesOf, if set, is the range that the segments lie in, and means that they
	// come and go only in whole pages.
	OwnsPagesOf *pages.Range
	// Whole means that a segment can leave only whole.
	Whole bool
	// SharesPages means that other segments map the same pages, so the pool pays for
	// the pages and not for these addresses.
	SharesPages bool
	// Sparse, if set, is the address range of the arena's elastic buffer: see sparse.go.
	Sparse *pages.Range
	// ExternalBytes, if set, is a counter to which the arena adds the block sizes of its external
	// buffers. Several arenas can share one counter.
	ExternalBytes *atomic.Int64
}

// Arena is one set of blocks, and the segments that they lie in.
type Arena struct {
	mu      sync.Mutex // guards all fields that can change
	watched bool       // whether any of watch's fields is on
	listed  bool       // whether the arena is listed as one that may have memory to give away
	epoch   *atomic.Uint64
	counts  Counters
	ages    ages
	set     blocks.Set

	// line is the stream whose later work may reuse a freed block at once. It is
	// nil for host memory. Only SetLine changes it, under the heap's lock too.
	line *timeline.Timeline
	// stamps is the timeline whose epochs the blocks' stamps refer to. It is line or, if the stream
	// has undeclared uses, the whole device's timeline.
	stamps *timeline.Timeline
	Traits
	Account *pages.Account
	// Serial numbers the arenas in the order of their creation.
	Serial uint64
	// size is the bytes in its segments on the device, and hostSize in those of class Host.
	size, hostSize int64
	spilled        int64 // the part of hostSize that is not free
	smallBytes     int64 // the part of size that is of class Small

	// beforeLane is set when line becomes a lane, which is a stream's part in a capture. It follows
	// the work of all earlier buffers in the memory of the buffers that were live at that moment.
	beforeLane timeline.Fence

	shared *Shared
	parking
	watch
	scratch   []blocks.Index
	landmarks map[cuda.DevicePtr]blocks.Index // see seek
}

// Shared is what all arenas of a heap have in common.
type Shared struct {
	// Index is guarded by the heap's lock.
	Index     *segments.Index[Owner]
	Sites     *history.Sites
	Externals *Externals
	made      atomic.Uint64
	anchors   anchors

	mu     sync.Mutex // a leaf
	donors []*Arena
}

// Init prepares a new arena for use. The caller has set Traits and Account, and nothing else.
func (a *Arena) Init(shared *Shared, line *timeline.Timeline) {
	a.shared, a.Serial = shared, shared.made.Inc()
	a.set.Reset()
	a.SetLine(line)
}

// Exclusive runs f under the arena's lock.
func (a *Arena) Exclusive(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
}

// TryExclusive is like Exclusive, but does nothing and returns false if the lock is taken.
func (a *Arena) TryExclusive(f func()) bool {
	if !a.mu.TryLock() {
		return false
	}
	defer a.mu.Unlock()
	f()
	return true
}

// Together runs f under the locks of all of arenas.
func Together(arenas []*Arena, f func()) {
	for _, a := range arenas {
		a.mu.Lock()
	}
	defer func() {
		for _, a := range arenas {
			a.mu.Unlock()
		}
	}()
	f()
}

// SetLine moves the arena to another timeline. It clears every stamp, so no block has earlier work
// to wait for.
func (a *Arena) SetLine(line *timeline.Timeline) {
	if a.line, a.stamps, a.epoch = line, line.ForMemory(), new(atomic.Uint64); line != nil {
		a.epoch = a.stamps.Counter()
	}
	a.ages = ages{}
	records := a.set.Records()
	for i := range records {
		records[i].Stamp = 0
	}
}

// Fence returns the fence that follows all work on memory with the given stamp.
func (a *Arena) Fence(stamp uint64) timeline.Fence {
	return timeline.Fence{Line: a.stamps, Epoch: stamp}
}

// Now returns the fence that memory would have if it were freed now.
func (a *Arena) Now() timeline.Fence { return a.Fence(a.epoch.Load()) }

// Line returns the stream whose later work may reuse a freed block at once, or nil for host memory.
func (a *Arena) Line() *timeline.Timeline { return a.line }

// Size returns the bytes in the arena's segments on the device.
func (a *Arena) Size() int64 { return a.size }

// Counts returns the arena's counters.
func (a *Arena) Counts() Counters { return a.counts }

// Stream returns the ID of the arena's stream.
func (a *Arena) Stream() snapshot.StreamID {
	if a.line == nil {
		return snapshot.NoStream
	}
	return a.line.ID
}

// Close forgets every block, so that each later call misses or fails.
func (a *Arena) Close() {
	a.set.Reset()
	a.parking, a.size, a.hostSize, a.spilled, a.smallBytes = parking{}, 0, 0, 0, 0
	a.Watch(nil, 0)
	a.byAddress, a.landmarks = nil, nil
}

// Alloc returns a cached block for n bytes, from 1 to blocks.MaxSize, or the
// zero Ref.
func (a *Arena) Alloc(n int64) (ref Ref, addr cuda.DevicePtr) {
	size := pages.RoundUp(n, blocks.Granule)
	a.mu.Lock()
	if i := a.set.Find(size, blocks.ClassOf(size)); i != blocks.None && a.Account.Awake() {
		i = a.set.Take(i, size)
		b := a.set.At(i)
		b.Note, b.Site, b.Slack = 0, 0, uint32(size-n)
		a.count(n)
		ref, addr = makeRef(i, b.Gen), b.Addr
		if a.watched {
			a.sawAlloc(i, b, Request{})
		}
	}
	a.mu.Unlock()
	return ref, addr
}

// AllocExternal is Alloc for an external buffer.
func (a *Arena) AllocExternal(n int64, tag uint64) (ref Ref, addr cuda.DevicePtr) {
	size := pages.RoundUp(n, ExternalStep)
	a.mu.Lock()
	if i := a.set.Find(size, blocks.ClassOf(size)); i != blocks.None && a.Account.Awake() {
		i = a.set.Take(i, size)
		a.set.At(i).Note = 0
		ref, addr = a.begin(i, Request{N: n, External: true, Tag: tag}), a.set.At(i).Addr
	}
	a.mu.Unlock()
	return ref, addr
}

func (a *Arena) count(n int64) {
	a.counts.Allocs++
	a.counts.Live += n
	a.counts.PeakLive = max(a.counts.PeakLive, a.counts.Live)
}

// ResetPeak makes the peak of live bytes the current value.
func (a *Arena) ResetPeak() { a.counts.PeakLive = a.counts.Live }

// Request is an allocation with all its options.
type Request struct {
	// N is the bytes asked for, and Align a power of two up to a unit, or 0.
	N, Align int64
	// Missed says that the cache could not serve it.
	Missed bool
	// Thorough asks for a look at every free block that might fit. Otherwise the
	// search takes constant time, and can overlook a block that only just fits.
	Thorough bool
	// External asks for an external buffer, and Tag goes into the history.
	External bool
	Tag      uint64
	// At, if set, is the address that the buffer must have. Only [Arena.ServeAddress] looks at it.
	At cuda.DevicePtr
	// Means limits what the heap may do to find the memory.
	Means Means
	// Spilling says whether the buffer may get host memory when the device has too little. OnHost
	// asks for a block that lies wholly in host memory.
	Spilling Spilling
	OnHost   bool
	// SpillSite, if set, is the call site to record for the buffer if it spills.
	SpillSite snapshot.SiteID
}

// Spilling says what becomes of a request that could be served only with host memory.
type Spilling uint8

// The choices.
const (
	MaySpill       Spilling = iota
	AskBeforeSpill          // fail without counting a failure: the caller may free something and ask again
	NoSpill
)

// Means limits the effort spent on a request, for a caller that has a cheaper way to get memory,
// such as freeing some of its own.
type Means uint8

// The means, from the most effort to the least.
const (
	AnyMeans   Means = iota
	Tentative        // as AnyMeans, but record no failure: the caller will lift a limit and ask again
	NoPressure       // fail if memory is short, rather than try to reclaim some
	HitOnly          // fail unless the cache has a block that fits
)

// Size returns the size of the block.
func (r Request) Size() int64 {
	if r.External {
		return pages.RoundUp(r.N, ExternalStep)
	}
	return pages.RoundUp(r.N, blocks.Granule)
}

// Padded returns how large a free block must be to fit the request at any alignment.
func (r Request) Padded() int64 { return r.Size() + max(r.Align-blocks.Granule, 0) }

// Class returns the class that serves the request.
func (r Request) Class() blocks.Class {
	if r.OnHost {
		return blocks.Host
	}
	return blocks.ClassOf(r.Padded())
}

// start returns the first address in a block that has the request's alignment.
func (r Request) start(b *blocks.Block) cuda.DevicePtr {
	return cuda.DevicePtr(pages.RoundUp(int64(b.Addr), max(r.Align, 1)))
}

// find returns a free block that can serve the request, or None.
func (a *Arena) find(r Request) blocks.Index {
	fits := func(i blocks.Index) bool { return r.start(a.set.At(i)).Add(r.Size()) <= a.set.At(i).End() }
	i := a.set.Find(r.Size(), r.Class())
	if i != blocks.None && !fits(i) {
		i = a.set.Find(r.Padded(), r.Class())
	}
	if i != blocks.None || !r.Thorough {
		return i
	}
	for i := range a.set.Largest(r.Size(), r.Class()) {
		if fits(i) {
			return i
		}
	}
	return blocks.None
}

// Serve is Alloc for a request with options. It does not take the lock.
func (a *Arena) Serve(r Request) Ref {
	i := a.find(r)
	if i == blocks.None || !a.Account.Awake() {
		return 0
	}
	i = a.set.TakeAt(i, r.start(a.set.At(i)), r.Size())
	a.set.At(i).Note = 0
	return a.begin(i, r)
}

func (a *Arena) begin(i blocks.Index, r Request) Ref {
	b := a.set.At(i)
	b.Site = 0
	a.setSlack(i, uint32(b.Size-r.N))
	a.count(r.N)
	if a.hostSize > 0 {
		a.countSpilled(i)
	}
	if a.watched {
		a.sawAlloc(i, b, r)
	}
	if r.External {
		a.MarkExternal(i)
	}
	return makeRef(i, b.Gen)
}

func (a *Arena) setSlack(i blocks.Index, slack uint32) {
	b := a.set.At(i)
	if b.Slack = slack; b.Note != 0 && a.note(i).alias != nil { // a snapshot shows the pieces
		a.set.At(a.note(i).pieces[len(a.note(i).pieces)-1]).Slack = slack
	}
}

// live returns the record of a live buffer, or nil.
func (a *Arena) live(ref Ref) *blocks.Block {
	records := a.set.Records()
	if i := ref.Index(); int(i) < len(records) {
		if b := &records[i]; b.Gen == uint32(ref>>32) && b.State == blocks.Live {
			return b
		}
	}
	return nil
}

// IsLive reports whether a buffer has not been freed.
func (a *Arena) IsLive(ref Ref) bool { return a.live(ref) != nil }

// At returns a copy of a record.
func (a *Arena) At(i blocks.Index) blocks.Block { return *a.set.At(i) }

// Restamp changes a live block's stamp. The block's first use on another stream then waits for the
// arena's stream to finish that epoch.
func (a *Arena) Restamp(i blocks.Index, epoch uint64) { a.set.At(i).Stamp = epoch }

// SetSite changes the call site that is recorded for a live block's allocation.
func (a *Arena) SetSite(i blocks.Index, site snapshot.SiteID) { a.set.At(i).Site = uint32(site) }

// RefOf returns the Ref of a live record.
func (a *Arena) RefOf(i blocks.Index) Ref { return makeRef(i, a.set.At(i).Gen) }

// Check reports whether a buffer is live and awake.
func (a *Arena) Check(ref Ref) bool {
	a.mu.Lock()
	live := a.live(ref) != nil && a.Account.Awake()
	a.mu.Unlock()
	return live
}

// Free frees a buffer in stream order.
func (a *Arena) Free(ref Ref) error {
	a.mu.Lock()
	b := a.live(ref)
	if b == nil {
		a.mu.Unlock()
		return fault.ErrFreed
	}
	a.end(ref.Index(), b, 0)
	a.mu.Unlock()
	return nil
}

// End is Free for a record that is known to be live.
func (a *Arena) End(i blocks.Index, tag uint64) { a.end(i, a.set.At(i), tag) }

func (a *Arena) end(i blocks.Index, b *blocks.Block, tag uint64) {
	b.Gen++
	a.counts.Frees++
	a.counts.Live -= b.Size - int64(b.Slack)
	if a.watched {
		a.sawFree(i, b, tag)
	}
	if !a.listed {
		a.List()
	}
	if b.Note != 0 {
		a.park(i, b)
		return
	}
	epoch := a.epoch.Load()
	a.ages.note(b.Addr, b.Size, epoch) // put, inlined by hand, since this is the hot path of every free
	a.set.Put(i, epoch)
}

// put makes a block free.
func (a *Arena) put(i blocks.Index, stamp uint64) {
	b := a.set.At(i)
	a.ages.note(b.Addr, b.Size, stamp)
	a.set.Put(i, stamp)
}

// List marks the arena as one that may have memory to give away, so that [Shared.Donors] returns it.
func (a *Arena) List() {
	if !a.listed {
		a.listed = true
		a.shared.mu.Lock()
		a.shared.donors = append(a.shared.donors, a)
		a.shared.mu.Unlock()
	}
}

// Unlist records that an arena which Donors returned has nothing left to give. The arena's next
// free lists it again.
func (a *Arena) Unlist() { a.listed = false }

// Donors appends the arenas that were listed since the last call. An arena lists itself at its
// first free after Unlist. A cache miss takes memory only from listed arenas, so its cost does not
// grow with the number of pools.
func (s *Shared) Donors(dst []*Arena) []*Arena {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Some arenas are listed while a map is iterated, and map order must not decide placement.
	slices.SortFunc(s.donors, func(x, y *Arena) int { return cmp.Compare(x.Serial, y.Serial) })
	dst = append(dst, s.donors...)
	clear(s.donors)
	s.donors = s.donors[:0]
	return dst
}
