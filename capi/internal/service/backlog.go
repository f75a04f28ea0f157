//go:build linux

package service

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/alloc"
)

// A backlog is a list of jobs that the next call about a device will run. A caller that must not wait or call
// the driver, such as a graph's destructor, leaves its work here.
type backlog struct {
	// behind is set from when a job is added until all jobs have finished.
	behind atomic.Bool
	jobsMu sync.Mutex // guards jobs; no other lock is taken under it, since the driver's own threads take it
	jobs   []func() error
	// catchingUp is held while the jobs run. It is taken before the device's lock.
	catchingUp sync.Mutex
}

func (b *backlog) later(job func() error) {
	b.jobsMu.Lock()
	defer b.jobsMu.Unlock()
	b.jobs = append(b.jobs, job)
	b.behind.Store(true)
}

// catchUp takes back the buffers on C's shelves and runs the backlog. It reports whether it freed a buffer or
// found a backlog.
func (d *device) catchUp() (did bool) {
	did = d.shelves.TakeBack()
	return d.runJobs() || did
}

// keepUp is a cheaper catchUp for frequent calls. It leaves small buffers on their shelves.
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

// catchUpWithPeers calls catchUp on d and on each device that can use d's memory. It is for calls that need
// memory, since a finished graph on a peer may still hold some of d's buffers.
func (d *device) catchUpWithPeers() (did bool) {
	for other := range d.service.inUse {
		if other == d || other.heap.Device.Reaches(d.heap.Device) {
			did = other.catchUp() || did
		}
	}
	return did
}

// withRetry calls f. If f runs out of memory, and catching up finds deferred frees or jobs, it calls f once
// more.
func (d *device) withRetry(f func() error) error {
	err := f()
	if errors.Is(err, alloc.ErrOutOfMemory) && d.catchUpWithPeers() {
		return f()
	}
	return err
}
