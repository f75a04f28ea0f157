package report

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/trace"
)

// program writes the history of a made-up run.
type program struct {
	snap  snapshot.Snapshot
	sites map[string]snapshot.SiteID
	live  map[uint64]snapshot.Event
	// stackless leaves the stacks out.
	stackless bool
}

func newProgram() *program {
	return &program{
		snap:  snapshot.Snapshot{Pools: []snapshot.Pool{{}}, Sites: []snapshot.Site{{}}},
		sites: map[string]snapshot.SiteID{"": 0}, live: map[uint64]snapshot.Event{},
	}
}

// alloc takes a stack as "file:line:function" for each frame, innermost first.
func (p *program) alloc(stack string, size int64) uint64 {
	if p.stackless {
		stack = ""
	}
	if _, known := p.sites[stack]; !known {
		var site snapshot.Site
		for _, frame := range strings.Fields(stack) {
			parts := strings.Split(frame, ":")
			line, _ := strconv.Atoi(parts[1])
			site.Frames = append(site.Frames, snapshot.Frame{File: parts[0], Line: line, Function: parts[2]})
		}
		p.sites[stack], p.snap.Sites = snapshot.SiteID(len(p.snap.Sites)), append(p.snap.Sites, site)
	}
	return p.allocAt(p.sites[stack], size)
}

func (p *program) allocAt(site snapshot.SiteID, size int64) uint64 {
	e := snapshot.Event{Action: snapshot.Alloc, Addr: uint64(len(p.snap.History)+1) << 36, Size: size, Site: site}
	p.snap.History, p.live[e.Addr] = append(p.snap.History, e), e
	return e.Addr
}

func (p *program) free(addrs ...uint64) {
	for _, addr := range addrs {
		p.snap.History = append(p.snap.History, snapshot.Event{Action: snapshot.Free, Addr: addr, Size: p.live[addr].Size})
		delete(p.live, addr)
	}
}

// snapshot is of the run so far, without its first events.
func (p *program) snapshot(lost int) *snapshot.Snapshot {
	s := p.snap
	s.History = s.History[lost:]
	for _, addr := range slices.Sorted(maps.Keys(p.live)) {
		e := p.live[addr]
		if addr>>36 <= uint64(lost) {
			e.Site = 0
		}
		block := snapshot.Block{Addr: addr, Size: e.Size, Requested: e.Size, Site: e.Site, State: snapshot.Live}
		s.Segments = append(s.Segments, snapshot.Segment{Addr: addr, Size: e.Size, Reserved: e.Size, Kind: snapshot.Plain, Blocks: []snapshot.Block{block}})
	}
	return &s
}

// rises returns what the report says keeps growing.
func rises(snap *snapshot.Snapshot) string {
	devices, _ := Options{}.devices([]*snapshot.Snapshot{snap})
	var all []string
	for _, g := range devices[0].growing() {
		all = append(all, g.rise+": "+g.name)
	}
	return strings.Join(all, "; ")
}

// model makes the allocations of a PyTorch model, whose layers have 16 MiB of weights each.
type model struct {
	*program
	layers       int
	grads, state []uint64
}

const (
	inModel     = " torch/nn/modules/module.py:1:_call_impl train.py:20:main"
	inOptimizer = " torch/optim/adam.py:200:step torch/optim/optimizer.py:500:wrapper train.py:23:main"
)

func newModel(layers int, stackless bool) *model {
	m := &model{program: newProgram(), layers: layers}
	m.stackless = stackless
	for range layers {
		m.alloc("torch/nn/modules/linear.py:9:__init__ train.py:5:main", 16*mib)
	}
	return m
}

// forward returns the output, and what each layer saves: all of its activations, or only its input.
func (m *model) forward(size int64, experts int, saveAll bool) (output uint64, saved []uint64) {
	saved = append(saved, m.alloc("model.py:50:forward"+inModel, size))
	for range m.layers {
		const inLayer = " model.py:52:forward" + inModel
		var made []uint64
		for range experts {
			m.free(m.alloc("model.py:30:forward"+inLayer, 4*size))
			made = append(made, m.alloc("model.py:31:forward"+inLayer, 2*size))
		}
		if saved = append(saved, m.alloc("model.py:32:forward"+inLayer, size)); saveAll {
			saved = append(saved, made...)
		} else {
			m.free(made...)
		}
	}
	return m.alloc("model.py:54:forward"+inModel, 5*mib), saved
}

// backward has no stacks, as on PyTorch's own thread.
func (m *model) backward(saved []uint64) {
	m.free(m.grads...)
	m.grads = nil
	for range m.layers {
		temporary := m.alloc("", 3*mib)
		m.grads = append(m.grads, m.alloc("", 16*mib))
		each := len(saved) / (m.layers - len(m.grads) + 1)
		m.free(append(saved[len(saved)-each:], temporary)...)
		saved = saved[:len(saved)-each]
	}
}

func (m *model) optimize() {
	for i := range m.layers {
		if len(m.state) <= 2*i {
			m.state = append(m.state, m.alloc("torch/optim/adam.py:90:_init_group"+inOptimizer, 16*mib), m.alloc("torch/optim/adam.py:91:_init_group"+inOptimizer, 16*mib))
		}
		for range 3 {
			m.free(m.alloc("torch/optim/adam.py:400:adam"+inOptimizer, 16*mib))
		}
	}
}

func (m *model) train(size int64) (output uint64) {
	output, saved := m.forward(size, 1, true)
	m.backward(saved)
	m.optimize()
	return output
}

func TestLayersAreNotSteps(t *testing.T) {
	for name, run := range map[string]func(*model){
		"a forward pass":            func(m *model) { m.forward(mib, 1, true) },
		"one with checkpoints":      func(m *model) { m.forward(mib, 1, false) },
		"one with experts":          func(m *model) { m.forward(mib, 8, false) },
		"a backward pass":           func(m *model) { _, saved := m.forward(mib, 1, true); m.backward(saved) },
		"an optimizer's first step": (*model).optimize,
		"a training step":           func(m *model) { m.train(mib) },
		"three steps":               func(m *model) { m.train(mib); m.train(mib); m.train(mib) },
	} {
		for _, layers := range []int{6, 32, 200} {
			for _, stackless := range []bool{false, true} {
				m := newModel(layers, stackless)
				run(m)
				for _, lost := range []int{0, layers, len(m.snap.History) / 2, len(m.snap.History) * 5 / 6} {
					if got := rises(m.snapshot(lost)); got != "" {
						t.Errorf("%s over %d layers, stackless %v, from event %d: %s", name, layers, stackless, lost, got)
					}
				}
			}
		}
	}
}

func TestALeakIsFoundInWholeSteps(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, step := range map[string]func(*model) (output uint64){
		"training":      func(m *model) uint64 { return m.train(mib) },
		"varied shapes": func(m *model) uint64 { return m.train(mib + random.Int64N(mib)) },
		"inference": func(m *model) uint64 {
			output, saved := m.forward(mib, 1, false)
			m.free(saved...)
			return output
		},
	} {
		for _, steps := range []int{6, 20, 400} {
			for keep, want := range map[int]string{1: "", 3: "", steps: "+5MiB a step, over %d steps: forward (model.py:54)"} {
				m := newModel(6, false)
				var outputs []uint64
				for range steps {
					if outputs = append(outputs, step(m)); len(outputs) > keep {
						m.free(outputs[0])
						outputs = outputs[1:]
					}
				}
				if want != "" {
					want = fmt.Sprintf(want, steps-2)
				}
				if got := rises(m.snapshot(0)); got != want {
					t.Errorf("%d steps of %s that keep %d outputs: got %q, want %q", steps, name, keep, got, want)
				}
			}
		}
	}
}

// playTrace writes the history of a trace's lines. At each step line it calls atStep.
func playTrace(lines []string, marked bool, atStep func(*program)) *snapshot.Snapshot {
	p, addrs := newProgram(), map[string]uint64{}
	for _, line := range lines {
		switch fields := strings.Split(line, " "); fields[0] {
		case "a":
			size, _ := strconv.ParseInt(fields[2], 10, 64)
			addrs[fields[1]] = p.alloc("", size)
		case "f":
			p.free(addrs[fields[1]])
		case "step":
			if atStep(p); marked {
				p.snap.Steps = append(p.snap.Steps, len(p.snap.History))
			}
		}
	}
	return p.snapshot(0)
}

func TestRecordedTracesLeakOnlyWhatIsInjected(t *testing.T) {
	// With no stacks and no marks, only a training step can be told from a layer.
	for name, trains := range map[string]bool{
		"gpt2-train": true, "llama-finetune": true, "resnet-multiscale": true, "long-finetune": true,
		"bert-streams": false, "llama-generate": false, "long-prefill": false, "vit-serve": false, "graphs-ascending": false,
	} {
		recording, err := trace.Open("../trace/testdata/" + name + ".trace.gz")
		var text strings.Builder
		if err != nil || recording.Write(&text) != nil {
			t.Fatal(err)
		}
		lines := strings.Split(text.String(), "\n")
		lines = lines[:min(len(lines), 40_000)]
		for _, marked := range []bool{true, false} {
			for _, cut := range []int{876, 3000, 8000, 20_000, len(lines)} { // as by a failure
				if got := rises(playTrace(lines[:min(cut, len(lines))], marked, func(*program) {})); got != "" {
					t.Errorf("%d lines of %s, marked %v: %s", cut, name, marked, got)
				}
			}
			if !trains {
				continue
			}
			got := rises(playTrace(lines, marked, func(p *program) { p.alloc("", 5*mib) }))
			if !strings.HasPrefix(got, "+5MiB a step") || !strings.HasSuffix(got, "steps: buffers of 5MiB in pool 0") {
				t.Errorf("%s with a leak, marked %v: %q", name, marked, got)
			}
		}
	}
}

func TestALeakOfVariedSizesIsItsPools(t *testing.T) {
	size := int64(0)
	snap := playTrace(slices.Repeat([]string{"a 0 100", "f 0", "step"}, 12), true, func(p *program) { size += 2; p.alloc("", size) })
	if got, want := rises(snap), "+13B a step, over 10 steps: buffers of varied sizes in pool 0"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	snap.History[0].Pool = 1 // the marks move with the events that a pool's report leaves out
	if only := snap.Only(0); only.Validate() != nil || only.Steps[11] != snap.Steps[11]-1 {
		t.Errorf("the pool's steps are %v: %v", only.Steps, only.Validate())
	}
}

// playEvents adds recorded events to a program, but no free that leaks says to leave out.
func (p *program) playEvents(events []snapshot.Event, addrs map[uint64]uint64, leaks func(snapshot.Event) bool) {
	for _, e := range events {
		if addr, live := addrs[e.Addr]; live && (e.Action == snapshot.Alloc || e.Action == snapshot.Free) {
			if delete(addrs, e.Addr); !leaks(p.live[addr]) {
				p.free(addr)
			}
		}
		if e.Action == snapshot.Alloc {
			addrs[e.Addr] = p.allocAt(e.Site, e.Size)
		}
	}
}

func TestARecordedStepLeaksOnlyWhatIsInjected(t *testing.T) {
	recorded := pyTorchRecording(t)
	const from, to, marker = 700, 1290, 7_777_001 // its second training step, and the size of a buffer that each step makes
	for leaked, want := range map[int64]string{0: "", marker: "+7.42MiB a step, over 10 steps: mark (record_traces.py:17)"} {
		p, addrs := newProgram(), map[uint64]uint64{}
		p.snap.Sites = recorded.Sites
		leaks := func(e snapshot.Event) bool { return e.Size == leaked && e.Site != 0 }
		p.playEvents(recorded.History[:to], addrs, leaks)
		for range 10 {
			p.playEvents(recorded.History[from:to], addrs, leaks)
		}
		snap := p.snapshot(0)
		if got := rises(snap); !strings.HasPrefix(got, want) || strings.Count(got, "a step") != min(len(want), 1) {
			t.Errorf("leaking buffers of %d bytes: got %q, want %q", leaked, got, want)
		}
		if leaked > 0 {
			wantText(t, render(t, Options{}.Verdict, snap), "What to try - Memory keeps growing", "a list of outputs")
		}
	}
	for end := 50; end < len(recorded.History); end += 50 {
		p := newProgram()
		p.snap.Sites = recorded.Sites
		p.playEvents(recorded.History[:end], map[uint64]uint64{}, func(snapshot.Event) bool { return false })
		for lost := 0; lost < len(p.snap.History); lost += 100 {
			if got := rises(p.snapshot(lost)); got != "" {
				t.Errorf("from event %d to %d: %s", lost, end, got)
			}
		}
	}
}
