//go:build linux

package service

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/alloc"
)

// A backlog is what callers have left for a device's next call.
type backlog struct {
	// behind is set until all of jobs are done.
	behind atomic.Bool
	jobsMu sync.Mutex // a leaf, since the driver's own threads take it
	jobs   []func() error
	// catchingUp is held while they run, and comes before the device's lock.
	catchingUp sync.Mutex
}

func (b *backlog) later(job func() error) {
	b.jobsMu.Lock()
	defer b.jobsMu.Unlock()
	b.jobs = append(b.jobs, job)
	b.behind.Store(true)
}

// catchUp does all that callers have left for later, and reports whether there was anything.
func (d *device) catchUp() (did bool) {
	did = d.shelves.TakeBack()
	return d.runJobs() || did
}

// keepUp is catchUp for the frequent calls, which leave small buffers on their shelves.
func (d *device) keepUp() {
	d.shelves.Tidy()
	d.runJobs()
}

// runJobs works off the backlog, and reports whether there was one.
func (d *device) runJobs() (did bool) {
	if !d.behind.Load() {
		return false
	}
	d.catchingUp.Lock()
	defer d.catchingUp.Unlock()
	for {
		d.jobsMu.Lock()
		jobs := d.jobs
		d.jobs = nil
		d.behind.Store(len(jobs) > 0)
		d.jobsMu.Unlock()
		if len(jobs) == 0 {
			return true
		}
		for _, job := range jobs {
			report(job())
		}
	}
}

// catchUpWithPeers is catchUp for a call that wants memory, which a peer's finished graph may hold.
func (d *device) catchUpWithPeers() (did bool) {
	for other := range d.service.inUse {
		if other == d || other.heap.Device.Reaches(d.heap.Device) {
			did = other.catchUp() || did
		}
	}
	return did
}

// withRetry calls f, and again if it lacked memory that others have freed meanwhile.
func (d *device) withRetry(f func() error) error {
	err := f()
	if errors.Is(err, alloc.ErrOutOfMemory) && d.catchUpWithPeers() {
		return f()
	}
	return err
}
