package gputest_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/gputest"
)

// recorder is a test whose failures are kept instead of reported.
type recorder struct {
	testing.TB
	failures strings.Builder
}

func (r *recorder) Errorf(format string, args ...any) { fmt.Fprintf(&r.failures, format+"\n", args...) }
func (r *recorder) Output() io.Writer                 { return io.Discard }

// user is code under test.
type user struct {
	*gputest.Device
	t *testing.T
}

func (u user) must(err error) {
	u.t.Helper()
	if err != nil {
		u.t.Fatal(err)
	}
}

const size = 4 << 20

func (u user) alloc(s alloc.Stream) (alloc.Buffer, cuda.DevicePtr) {
	b, err := s.Alloc(size)
	u.must(err)
	p, err := b.On(s)
	u.must(err)
	return b, p
}

func (u user) kernel(s alloc.Stream, accesses ...sim.Access) {
	u.must(s.Do(func(raw cuda.Stream) error { return u.Sim.Enqueue(raw, accesses...) }))
}

// handOver writes a buffer on one stream and reads it on another, which allocates
// in between, so that the allocator looks at the first one's progress.
func (u user) handOver(order func(from, to alloc.Stream)) {
	from, to := u.Lease(), u.Lease()
	x, p := u.alloc(from)
	scratch, q := u.alloc(from)
	u.kernel(from, sim.Write(p, size), sim.Write(q, size))
	u.must(scratch.Free())
	order(from, to)
	y, err := to.Alloc(16 * size)
	u.must(err)
	_, err = x.On(to)
	u.must(err)
	u.kernel(to, sim.Read(p, size))
	u.must(errors.Join(x.Free(), y.Free()))
}

func failures(t *testing.T, config alloc.Config, code func(user)) string {
	r := new(recorder)
	t.Run("code", func(t *testing.T) {
		r.TB = t
		code(user{gputest.Open(r, config), t})
	})
	return r.failures.String()
}

func TestVerdicts(t *testing.T) {
	for _, test := range []struct {
		name, want string // want is empty if the code is right
		code       func(user)
	}{
		{"ordered by an event", "", func(u user) {
			u.handOver(func(from, to alloc.Stream) {
				e, err := from.Record()
				u.must(errors.Join(err, to.Wait(e)))
			})
		}},
		{"ordered by a cancellable wait", "", func(u user) {
			u.handOver(func(from, _ alloc.Stream) { u.must(from.Sync(u.t.Context())) })
		}},
		{"held to the end and released early", "", func(u user) {
			s := u.Lease()
			u.Hold(s)
			x, p := u.alloc(s)
			u.kernel(s, sim.Write(p, size))
			u.must(errors.Join(x.Free(), s.Release()))
		}},
		{"missing event", "sim: race", func(u user) { u.handOver(func(_, _ alloc.Stream) {}) }},
		{"missing On", "sim: race", func(u user) {
			s, other := u.Lease(), u.Lease()
			x, p := u.alloc(s)
			u.kernel(other, sim.Read(p, size))
			u.must(x.Free())
			y, q := u.alloc(s)
			u.kernel(s, sim.Write(q, size))
			u.must(y.Free())
		}},
		{"use after trim", "sim: bad access", func(u user) {
			s := u.Lease()
			x, p := u.alloc(s)
			u.must(errors.Join(x.Free(), s.Sync(u.t.Context())))
			_, err := u.Trim(0)
			u.must(err)
			u.kernel(s, sim.Read(p, size))
		}},
		{"leaked buffer", "gputest_test.go", func(u user) { u.alloc(u.Lease()) }},
		{"leaked pinned buffer", "never freed", func(u user) {
			_, err := u.AllocPinned(size)
			u.must(err)
		}},
		{"leaked lease", "never released: 1", func(u user) {
			_, err := u.Stream(u.t.Context())
			u.must(err)
		}},
		{"leaked driver memory", "sim: leak", func(u user) {
			u.must(u.Lease().Do(func(cuda.Stream) error {
				_, err := u.Driver().MemAlloc(size)
				return err
			}))
		}},
	} {
		t.Run(test.name, func(t *testing.T) {
			got := failures(t, alloc.Config{}, test.code)
			if !strings.Contains(got, test.want) || test.want == "" && got != "" {
				t.Errorf("the failures are %q, want %q", got, test.want)
			}
		})
	}
}

func TestHoldKeepsWorkBack(t *testing.T) {
	u := user{gputest.Open(t, alloc.Config{Driver: sim.New(sim.Config{})}), t}
	s := u.Lease()
	resume := u.Hold(s)
	e, err := s.Record()
	u.must(err)
	before, err := e.Done()
	u.must(err)
	resume()
	if after, err := e.Done(); before || !after || err != nil {
		t.Errorf("done before resume: %v, after: %v, %v", before, after, err)
	}
}

func TestLeakOnADriverThatIsNotSimulated(t *testing.T) {
	opaque := struct{ cuda.Driver }{sim.New(sim.Config{})}
	got := failures(t, alloc.Config{Driver: opaque}, func(u user) { u.alloc(u.Lease()) })
	if !strings.Contains(got, "never freed") {
		t.Errorf("the failures are %q, want the leak", got)
	}
}

func TestWaitsEndOnAnyLazySimulator(t *testing.T) {
	lazy := func() *sim.Driver { return sim.New(sim.Config{Lazy: true}) }
	for name, driver := range map[string]cuda.Driver{"default": nil, "own": lazy(), "embedded": struct{ *sim.Driver }{lazy()}} {
		t.Run(name, func(t *testing.T) {
			u := user{gputest.Open(t, alloc.Config{Driver: driver}), t}
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			s := u.Lease()
			u.kernel(s)
			u.must(s.Sync(ctx))
			u.kernel(s)
			e, err := s.Record()
			for done := false; err == nil && !done; err = cmp.Or(err, ctx.Err()) {
				done, err = e.Done()
			}
			u.must(err)
		})
	}
}
