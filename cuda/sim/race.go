package sim

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// The kinds of report in the error of [Driver.Err].
var (
	// ErrRace is two unordered accesses to the same bytes, one a write.
	ErrRace = errors.New("sim: race")
	// ErrBadAccess is an access to memory that is unmapped or closed to the device.
	ErrBadAccess = errors.New("sim: bad access")
	// ErrInUse is memory taken away from work not known to have finished.
	ErrInUse = errors.New("sim: memory released while in use")
	// ErrDestroyedStream is a call on a destroyed stream: see [Config.ReportDestroyedStreams].
	ErrDestroyedStream = errors.New("sim: stream used after it was destroyed")
)

const maxReports = 10

// Err returns the mistakes found so far, or nil. A race is found when the later
// of its two accesses runs, so call [Driver.Finish] first if work is queued.
func (d *Driver) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := errors.Join(d.reports...)
	if d.unlisted > 0 {
		return fmt.Errorf("%w\nand %d more", err, d.unlisted)
	}
	return err
}

// ClearErr forgets the mistakes found so far, for tests that expect one.
func (d *Driver) ClearErr() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.reports, d.unlisted = nil, 0
}

func (d *Driver) report(kind error, format string, args ...any) {
	if len(d.reports) == maxReports {
		d.unlisted++
		return
	}
	d.reports = append(d.reports, fmt.Errorf("%w: %s", kind, fmt.Sprintf(format, args...)))
}

// Access is a read or a write of a range of addresses.
type Access struct {
	address cuda.DevicePtr
	size    int64
	write   bool
}

// Read describes a read of size bytes at p.
func Read(p cuda.DevicePtr, size int64) Access { return Access{p, size, false} }

// Write describes a write of size bytes at p.
func Write(p cuda.DevicePtr, size int64) Access { return Access{p, size, true} }

func (a Access) String() string {
	verb := "read"
	if a.write {
		verb = "write"
	}
	return fmt.Sprintf("%s of %d bytes at %#x", verb, a.size, uint64(a.address))
}

// touch is an access that has happened.
type touch struct {
	Access
	by *actor
}

func (t *touch) String() string { return fmt.Sprintf("%v by %v", t.Access, t.by) }

// history is the last write to some bytes, and the reads since then that no
// later read follows. The slice is shared between spans and never modified.
type history struct {
	write *touch
	reads []*touch
}

// conflict returns an earlier access that races with t, or nil.
func (h history) conflict(t *touch) *touch {
	if h.write != nil && !t.by.follows(h.write.by) {
		return h.write
	}
	if t.write {
		for _, read := range h.reads {
			if !t.by.follows(read.by) {
				return read
			}
		}
	}
	return nil
}

func (h history) withRead(t *touch) history {
	reads := []*touch{t}
	for _, read := range h.reads {
		if read.by.epoch.lane != t.by.epoch.lane && !t.by.follows(read.by) {
			reads = append(reads, read)
		}
	}
	return history{h.write, reads}
}

// record notes that t touched [start, end), and returns an access that it races with.
func (p *physical) record(t *touch, start, end int64) (rival *touch) {
	var few [4]span[history]
	for _, s := range p.history.cover(few[:0], start, end, history{}) {
		if rival == nil {
			rival = s.value.conflict(t)
		}
		if !t.write {
			p.history.set(s.start, s.end, s.value.withRead(t))
		}
	}
	if t.write {
		p.history.set(start, end, history{write: t})
	}
	return rival
}

// piece is the part of an access that falls in one mapping, as offsets in it.
type piece struct {
	*mapping
	start, end int64
}

// translate appends to dst the pieces of t. If any byte is out of its reach, it
// reports that and returns false.
func (d *Driver) translate(dst []piece, t *touch) ([]piece, bool) {
	start := int64(t.address)
	end := start + t.size
	if t.size < 0 || end < start {
		d.report(ErrBadAccess, "%v: no such range", t)
		return nil, false
	}
	var few [4]span[*mapping]
	for _, s := range d.mappings.cover(few[:0], start, end, nil) {
		why := d.refusal(s.value, t.by)
		if why == "" && t.write && s.value.readOnly {
			why = "is registered as read-only"
		}
		if why != "" {
			d.report(ErrBadAccess, "%v: %#x %s", t, s.start, why)
			return nil, false
		}
		dst = append(dst, piece{s.value, s.start - s.value.base, s.end - s.value.base})
	}
	return dst, true
}

// refusal says why a cannot use m, or returns "".
func (d *Driver) refusal(m *mapping, a *actor) string {
	if m == nil {
		return "is not mapped"
	}
	owner, since := m.memory.device, m.made
	switch {
	case a.device == nil:
		if owner != nil {
			return "is not host memory"
		}
	case m.kind == registered && !a.copies && !d.config.HostPointerForRegisteredMem:
		return "is registered memory, which kernels cannot use at its host address"
	case m.kind == plain && !a.copies && a.device != owner && !slices.Contains(a.device.peers, owner):
		return "is on another device, and peer access is off"
	case m.kind == virtual:
		since = m.opened[a.device.id]
		if since == 0 && a.copies {
			since = m.opened[owner.id]
		}
		if since == 0 {
			return "is mapped, but MemSetAccess has not opened it to this device"
		}
	}
	if since > a.enqueued {
		return "was mapped or opened only after this work was enqueued"
	}
	return ""
}

// perform checks and records an access, and appends its pieces to dst.
func (d *Driver) perform(dst []piece, by *actor, access Access) ([]piece, bool) {
	if access.size == 0 {
		return dst, true
	}
	t := &touch{access, by}
	pieces, ok := d.translate(dst, t)
	var rival *touch
	for _, p := range pieces {
		p.noteUser(t)
		if found := p.memory.record(t, p.start, p.end); rival == nil {
			rival = found
		}
	}
	if rival != nil {
		d.report(ErrRace, "%v is not ordered with %v, which touches the same physical bytes", t, rival)
	}
	return pieces, ok
}

// noteUser remembers t until the host sees it finish.
func (m *mapping) noteUser(t *touch) {
	e := t.by.epoch
	for i, user := range m.users {
		if old := user.by.epoch; old.lane == e.lane {
			if old.number < e.number {
				m.users[i] = t
			}
			return
		}
	}
	m.users = append(slices.DeleteFunc(m.users, (*touch).seen), t)
}

func (t *touch) seen() bool { return t.by.epoch.seen != 0 }

// noteQueued marks the mappings that queued work is known to need, so that
// unmapping one is reported at once and not only when the work runs.
func (d *Driver) noteQueued(by *actor, accesses []Access) {
	for _, access := range accesses {
		if access.size <= 0 {
			continue
		}
		start := int64(access.address)
		for _, s := range d.mappings.overlapping(nil, start, start+access.size) {
			s.value.noteUser(&touch{access, by})
		}
	}
}

// Host declares that the host reads or writes pinned memory now, so that the
// race detector can check it against the device's work.
func (d *Driver) Host(accesses ...Access) {
	d.mu.Lock()
	defer d.mu.Unlock()
	host := Kernel{driver: d, actor: &actor{name: "the host", enqueued: d.tick(), epoch: &epoch{seen: d.tick()}}}
	host.Declare(accesses...)
}
