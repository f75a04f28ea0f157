package timeline

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// program writes a history, and knows what was live after each event.
type program struct {
	history []snapshot.Event
	buffers []snapshot.Event // the live ones
	live    []int64
	bytes   int64
}

func (p *program) add(e snapshot.Event) {
	added, _ := e.Change()
	p.bytes += added
	p.history, p.live = append(p.history, e), append(p.live, p.bytes)
}

// alloc takes the lowest free address, so that addresses are reused.
func (p *program) alloc(site snapshot.SiteID, size int64) (addr uint64) {
	for addr = 1 << 20; slices.ContainsFunc(p.buffers, func(b snapshot.Event) bool { return b.Addr == addr }); {
		addr += 1 << 20
	}
	e := snapshot.Event{Action: snapshot.Alloc, Addr: addr, Size: size, Site: site}
	p.buffers = append(p.buffers, e)
	p.add(e)
	return addr
}

func (p *program) free(addr uint64) {
	i := slices.IndexFunc(p.buffers, func(b snapshot.Event) bool { return b.Addr == addr })
	p.add(snapshot.Event{Action: snapshot.Free, Addr: addr, Size: p.buffers[i].Size})
	p.buffers = slices.Delete(p.buffers, i, i+1)
}

// timeline leaves out the first events, as a full history does.
func (p *program) timeline(lost int) *Timeline {
	snap := &snapshot.Snapshot{History: p.history[lost:]}
	for _, b := range p.buffers {
		snap.Segments = append(snap.Segments, snapshot.Segment{Blocks: []snapshot.Block{{Addr: b.Addr, Requested: b.Size, Site: b.Site, State: snapshot.Live}}})
	}
	return Of(snap)
}

func (p *program) churn(random *rand.Rand, lasting []uint64) []uint64 {
	if random.IntN(40) < len(lasting) {
		i := random.IntN(len(lasting))
		p.free(lasting[i])
		return slices.Delete(lasting, i, i+1)
	}
	return append(lasting, p.alloc(snapshot.SiteID(1+random.IntN(3)), 1+random.Int64N(1000)))
}

func TestEveryMomentAgreesWithTheProgram(t *testing.T) {
	var p program
	var lasting []uint64
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		lasting = p.churn(random, lasting)
	}
	for _, lost := range []int{1, 250, 500} {
		line := p.timeline(lost)
		for moment, want := range p.live[lost-1:] {
			var listed int64
			for b := range line.At(moment) {
				listed += b.Size
			}
			if listed != want || line.Live[moment] != want {
				t.Fatalf("with %d events lost, moment %d lists %d bytes and sums %d, want %d", lost, moment, listed, line.Live[moment], want)
			}
		}
	}
}

func TestTrend(t *testing.T) {
	const activations, gradients, leak = 1, 2, 9
	// train leaks in one step out of so many, or never.
	train := func(steps, leakEvery int) func(*program) {
		return func(p *program) {
			var saved, grads []uint64
			for step := range steps {
				for _, addr := range grads {
					p.free(addr)
				}
				for grads = nil; len(saved) < 24; {
					saved = append(saved, p.alloc(activations, 100))
				}
				for ; len(saved) > 0; saved = saved[1:] {
					grads = append(grads, p.alloc(gradients, 100))
					p.free(saved[0])
				}
				if leakEvery > 0 && step%leakEvery == 0 {
					p.alloc(leak, 10)
				}
			}
		}
	}
	serve := func(leaks bool) func(*program) {
		return func(p *program) {
			var lasting []uint64
			for random := rand.New(rand.NewPCG(3, 4)); len(p.history) < 4000; lasting = p.churn(random, lasting) {
				if leaks && random.IntN(50) == 0 {
					p.alloc(leak, 10)
				}
			}
		}
	}
	// Among so many sites, some look regular by chance.
	manySites := func(p *program) {
		for random := rand.New(rand.NewPCG(5, 6)); len(p.history) < 20_000; {
			if len(p.buffers) > 400 {
				p.free(p.buffers[random.IntN(400)].Addr)
			}
			p.add(snapshot.Event{Action: snapshot.Alloc, Addr: uint64(len(p.history)), Size: 1 + random.Int64N(1000), Site: snapshot.SiteID(1 + random.IntN(300))})
			p.buffers = append(p.buffers, p.history[len(p.history)-1])
		}
	}
	origins := make(Origins, 301)
	for site := range origins {
		origins[site].Place = naming.ID(site)
	}
	for name, c := range map[string]struct {
		run  func(*program)
		want string
	}{
		"one step": {train(1, 0), "[]"}, "steady steps": {train(20, 0), "[]"}, "steady traffic": {serve(false), "[]"}, "many sites": {manySites, "[]"},
		"a leak in five steps": {train(5, 1), "[9]"}, "a leak in every tenth step": {train(100, 10), "[9]"}, "a leak under traffic": {serve(true), "[9]"},
	} {
		var p program
		c.run(&p)
		var groups []int
		for _, g := range p.timeline(0).Trend(nil, origins).Growing {
			groups = append(groups, int(g.Place))
		}
		if got := fmt.Sprint(groups); got != c.want {
			t.Errorf("%s: sites %s grow, want %s", name, got, c.want)
		}
	}
}
