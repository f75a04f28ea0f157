package place

import (
	"bytes"
	"log/slog"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/segments"
)

const kib, mib, gib = int64(1 << 10), int64(1 << 20), int64(1 << 30)

// A rig is a region and one arena, far from any limit, on a simulated device that runs
// work only when told to. A leak or a race fails the test. It is its jobs' Source and Exchanger.
type rig struct {
	Region
	t      *testing.T
	device *testdevice.Device
	store  pages.Store
	arena  arena.Arena
	full   bool // what NearlyFull says
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, device: testdevice.Sim(t, sim.Config{Lazy: true})}
	d := timeline.NewDevice(r.device.Driver, 0, r.device.Enter(), slog.New(slog.DiscardHandler))
	d.Total = 100 * gib
	d.AddAccess(0)
	r.store = pages.Store{Device: d, Paged: true, Events: new(history.Common)}
	space := pages.NewSpace(d, 4*d.Total)
	r.Init(pages.NewRange(d, space, d.Total), space, segments.NewIndex[arena.Owner]())
	raw, err := d.Driver.StreamCreateWithPriority(cuda.StreamNonBlocking, 0)
	r.must(err)
	line := d.NewTimeline(1, raw, timeline.Traits{})
	r.arena.Account = new(pages.Account)
	r.arena.Init(&arena.Shared{Index: r.index, Sites: new(history.Sites)}, line)
	t.Cleanup(func() {
		r.device.Sim.Finish()
		r.Close()
		r.Evict(r.Range.Bindings(r.Range.Backed()))
		r.Range.Close()
		r.store.Close()
		d.Close()
		r.must(d.Driver.StreamDestroy(raw))
	})
	return r
}

func (r *rig) Take(lengths []int64, largest int64) ([]*pages.Page, error) {
	return r.store.Take(lengths, largest, nil)
}

func (r *rig) Put(batch ...*pages.Page) { r.store.Put(batch...) }
func (r *rig) NearlyFull(int64) bool    { return r.full }

func (r *rig) Evict(bindings []pages.Binding) {
	r.Forget(bindings)
	r.Range.Unbind(bindings)
	r.Put(pages.Pages(bindings)...)
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (r *rig) job(size int64) Job {
	return Job{Request: arena.Request{N: size}, Arena: &r.arena, Source: r, Exchanger: r}
}

// serve is what the heap does: a hit if it can be, and otherwise Place.
func (r *rig) serve(j Job) arena.Ref {
	r.t.Helper()
	if ref := r.arena.Serve(j.Request); ref != 0 {
		return ref
	}
	ref, err := r.Place(j)
	r.must(err)
	return ref
}

// alloc makes a buffer of each size. Tests lay pages out with it, so a pile of buffers does not round its growth up.
func (r *rig) alloc(sizes ...int64) (refs []arena.Ref) {
	r.t.Helper()
	for _, size := range sizes {
		r.sizer.piled = 0
		refs = append(refs, r.serve(r.job(size)))
	}
	return refs
}

func (r *rig) release(refs ...arena.Ref) {
	r.t.Helper()
	for _, ref := range refs {
		r.must(r.arena.Free(ref))
	}
}

// gaps leaves a hole of each size, with a live buffer after each.
func (r *rig) gaps(sizes ...int64) {
	var freed []arena.Ref
	for _, size := range sizes {
		freed = append(freed, r.alloc(size, unit)[0])
	}
	r.release(freed...)
}

// disown takes the arena's whole free units from it.
func (r *rig) disown() {
	for _, hole := range r.arena.Holes(nil, unit) {
		r.arena.Cut(hole)
		r.Range.Disown(r.Range.Run(hole.Span))
	}
}

func (r *rig) addr(ref arena.Ref) cuda.DevicePtr { return r.arena.At(ref.Index()).Addr }

// pageSizes returns the MiB in each page, from a unit on.
func (r *rig) pageSizes(from int) (sizes []int64) {
	for _, b := range r.Range.Bindings(r.Range.Backed()) {
		if b.Unit >= from {
			sizes = append(sizes, b.Page.Size/mib)
		}
	}
	return sizes
}

// checkBacking checks that a buffer's address shows the memory that the arena has set
// aside for it, by writing to both ends of each piece.
func (r *rig) checkBacking(ref arena.Ref) {
	r.t.Helper()
	const size = 64
	at := r.addr(ref)
	r.arena.Backing(ref.Index(), func(piece segments.Span) {
		for _, offset := range []int64{0, piece.Size - size} {
			seed := uint32(at.Add(offset) >> 6)
			r.must(r.device.Fill(cuda.StreamLegacy, at.Add(offset), size, seed))
			got, err := r.device.Read(cuda.StreamLegacy, piece.Addr.Add(offset), size)
			r.must(err)
			if !bytes.Equal(got, testdevice.Pattern(size, seed)) {
				r.t.Fatalf("%#x is not the memory at %#x", at.Add(offset), piece.Addr.Add(offset))
			}
		}
		at = at.Add(piece.Size)
	})
	equal(r, "bytes set aside", int64(at-r.addr(ref)), r.arena.At(ref.Index()).Size)
}
