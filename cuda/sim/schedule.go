package sim

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// task is a kernel, copy or fill. A graph runs the same one at every launch.
type task struct {
	name     string
	function string // of a kernel
	kind     cuda.NodeType
	params   []byte
	accesses []Access // those known before it runs; a copy's destination is first
	run      func(*Kernel)
}

// step is one run of a task.
type step struct {
	*task
	by *actor
}

// entry is a place in a stream's queue: a wait, a gate, or work.
type entry struct {
	waitsFor position
	gate     *gate
	steps    []step
}

// position is the place in a stream that follows its first count entries.
type position struct {
	stream *stream
	count  int
}

func (p position) reached() bool { return p.stream == nil || p.stream.finished >= p.count }

// point is what an event records: where a stream was, and all that precedes that.
type point struct {
	position
	clock clock
}

type gate struct {
	handle cuda.Stream
	open   bool
}

func (s *stream) end() position { return position{s, s.finished + len(s.queue)} }

func (s *stream) point() point { return point{s.end(), s.lane.seal(s.clock)} }

// await orders the stream's later work after p.
func (s *stream) await(p point) {
	s.clock = s.clock.join(p.clock)
	if !p.reached() && p.stream != s {
		s.queue = append(s.queue, entry{waitsFor: p.position})
	}
}

// newActor places a task next in a lane of s, after the work in a clock.
func (s *stream) newActor(t *task, l *lane, after clock, now moment) *actor {
	return &actor{
		name: t.name, copies: t.kind == cuda.NodeMemcpy, stream: s.handle, device: s.device, priority: s.priority,
		enqueued: now, epoch: l.extend(), after: after,
	}
}

// push queues work, and runs it if it can and should.
func (d *Driver) push(s *stream, steps []step) {
	s.queue = append(s.queue, entry{steps: steps})
	if d.reach(s.end(), !d.config.Lazy) {
		return
	}
	for _, st := range steps {
		d.noteQueued(st.by, st.accesses)
	}
}

// reach takes a stream as far towards p as it can go, along with the streams
// that it waits for. Unless force is set, it stops at the first real work.
func (d *Driver) reach(p position, force bool) bool {
	for s := p.stream; !p.reached(); {
		e := s.queue[0]
		if e.gate != nil && !e.gate.open || len(e.steps) > 0 && !force || !d.reach(e.waitsFor, force) {
			return false
		}
		s.queue[0] = entry{}
		s.queue = s.queue[1:]
		s.finished++
		for _, st := range e.steps {
			st.run(&Kernel{driver: d, actor: st.by})
		}
	}
	return true
}

// poll reports whether p has been reached, and if so the host now knows it.
// polls counts the times in a row that it has not.
func (d *Driver) poll(p point, polls *int) bool {
	if d.reach(p.position, false) {
		d.observe(p.clock)
		*polls = 0
		return true
	}
	if *polls++; d.patience > 0 && *polls >= d.patience {
		d.runAll()
	}
	return false
}

// wait blocks the host until p is reached. It releases the lock meanwhile.
func (d *Driver) wait(p point) error {
	for !d.reach(p.position, true) {
		d.progress.Wait()
		if d.sticky != nil {
			return d.sticky
		}
	}
	d.observe(p.clock)
	return nil
}

// points returns where each of the device's streams is now.
func (dev *device) points() (points []point) {
	dev.forgetDestroyed()
	for _, s := range dev.streams {
		points = append(points, s.point())
	}
	return points
}

// drain waits for all the work that is now on devs.
func (d *Driver) drain(devs ...*device) error {
	var points []point
	for _, dev := range devs {
		points = append(points, dev.points()...)
	}
	for _, p := range points {
		if err := d.wait(p); err != nil {
			return err
		}
	}
	return nil
}

func (d *Driver) runAll() {
	for _, dev := range d.devices {
		for _, s := range dev.streams {
			d.reach(s.end(), true)
		}
	}
}

func (d *Driver) mustFindStream(handle cuda.Stream) *stream {
	s, err := d.stream(handle)
	if err != nil {
		panic(fmt.Sprintf("sim: cannot use stream %#x: %v", uintptr(handle), err))
	}
	return s
}

// Hold acts as a long kernel on s: what is enqueued after it does not run,
// queries report unfinished work and host waits block, until resume or
// [Driver.Resume] is called. It panics if there is no such stream.
func (d *Driver) Hold(s cuda.Stream) (resume func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	held, g := d.mustFindStream(s), &gate{handle: s}
	held.queue = append(held.queue, entry{gate: g})
	d.gates = append(d.gates, g)
	return func() { d.openGates(func(other *gate) bool { return other == g }) }
}

// Resume ends every hold on s, even if s has been destroyed since.
func (d *Driver) Resume(s cuda.Stream) { d.openGates(func(g *gate) bool { return g.handle == s }) }

func (d *Driver) openGates(chosen func(*gate) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.gates = slices.DeleteFunc(d.gates, func(g *gate) bool {
		g.open = chosen(g)
		return g.open
	})
	if !d.config.Lazy {
		d.runAll()
	}
	d.progress.Broadcast()
}

// Advance runs up to n of the kernels, copies, fills and graph launches queued
// on s, with whatever they wait for, and returns how many it ran. It stops at
// a hold, and panics if there is no such stream.
func (d *Driver) Advance(s cuda.Stream, n int) (ran int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for st := d.mustFindStream(s); ran < n && len(st.queue) > 0; {
		work := len(st.queue[0].steps) > 0
		if !d.reach(position{st, st.finished + 1}, true) {
			break
		}
		if work {
			ran++
		}
	}
	return ran
}

// Finish runs all queued work that is not held. Like [Driver.Advance], it does
// not count as the host having seen that work finish.
func (d *Driver) Finish() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.runAll()
}

// FinishWhenPolled makes a lazy simulator call [Driver.Finish] once so many
// queries in a row have found one stream or event unfinished, so that a program
// which waits by polling gets on. 0 turns that off.
func (d *Driver) FinishWhenPolled(queries int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.patience = queries
}

// Simulator returns d. It lets code find the simulator in a driver that embeds it.
func (d *Driver) Simulator() *Driver { return d }
